"""`bbda.label`: a person labels the images that teach most, and a new run learns from them."""

import logging
import os
import shlex
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bbda.errors import InputError
from bbda.files.label_log import LabelLog
from bbda.files.storage import refuse_overwrite, user_path
from bbda.files.tables import path_cell, write_table
from bbda.images.labels import NONE_OF_THESE
from bbda.names import some_of
from bbda.runs import Run, open_run
from bbda.workflows.labelling_backend import LabellingBackend
from bbda.workflows.relabelling import LabellingSession
from bbda.workflows.saved_labels import SavedLabels

logger = logging.getLogger(__name__)

LABEL_FILE = "bbda-labels.csv"
MAX_COUNT = 5_000

_USUAL_COUNT = 60
_MAX_PORT = 65_535


@dataclass(frozen=True)
class Labelling:
    run: Run | None
    """The new run; None with `out`, or if the user left without finishing."""
    labels: Path
    """The file with the answers or, with `out`, the one to fill in."""
    paths: list[str]
    """The images that have a new label or, with `out`, those to label."""
    next_steps: dict[str, str]
    """Commands, by their purpose."""


def label(
    run: Run | str | Path | None = None,
    out: str | Path | None = None,
    *,
    count: int = _USUAL_COUNT,
    labels: str | Path | None = None,
    port: int = 0,
    browser: bool = True,
    force: bool = False,
    on_ready: Callable[[str], None] | None = None,
) -> Labelling:
    """Ask about the images that teach most on a local page, and return when the user ends it.

    Args:
        run: By default the latest run. It stays as it is.
        out: Open no page, but list the images in this CSV file, the most useful first.
        count: How many images to ask about.
        labels: The CSV file that keeps the answers. Default: the one that taught `run`, or else
            `bbda-labels.csv` in the current folder.
        port: The page's port on 127.0.0.1; 0 picks a free one.
        browser: Open the page in the default browser, if there is a desktop.
        force: Replace `out` if it exists.
        on_ready: Called with the page's address. Without it, the address is logged as a warning,
            so that it shows where logging is not set up.
    """
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"--count must be from 1 to {MAX_COUNT:,}, not {count}.")
    if not 0 <= port <= _MAX_PORT:
        raise InputError(f"--port must be from 0 to {_MAX_PORT}, not {port}.")
    run = open_run(run)
    file = _usual_file(run) if labels is None else user_path(labels)
    if out is not None:
        return _write_list(run, file, user_path(out), count, force)

    refuse_overwrite(file, force=True)  # only checks that it can be written
    if run.record["backbone"] is None:
        raise InputError(
            f"{run.folder} was made from embeddings, so the page has no pictures to show. Pass "
            "--out FILE for a list of the images to label with another tool."
        )
    backend = LabellingBackend(_saved_labels(run, file), count)
    first_rows = [question["row"] for question in backend.next_batch()["batch"]]
    if first_rows and not any(backend.pictures([row], "large") for row in first_rows):
        raise InputError(
            f"The page shows the run's image files, and they are not in {run.target_dir}. Put them "
            "back, or pass --out FILE for a list of the images to label."
        )
    from bbda.pages.labelling_server import LabellingServer  # `out` need not wait for aiohttp

    server = LabellingServer(run.folder, file, backend.responder_for)
    with server.serving(port) as (address, single_use_address):
        if on_ready is None:
            logger.warning(f"Label the images at {address}")
        else:
            on_ready(address)
        if browser and _has_desktop():  # some browsers return only when their window closes
            threading.Thread(target=webbrowser.open, args=[single_use_address], daemon=True).start()
        server.work()
    paths = [backend.session.paths[row] for row in backend.saved.new()]
    return Labelling(backend.new_run, file, paths, backend.next_steps())


def _write_list(run: Run, file: Path, out: Path, count: int, force: bool) -> Labelling:
    if out.resolve() == file.resolve():
        raise InputError(f"{out} is where your labels are kept. Name another file as --out.")
    if out.resolve() == _teaching_file(run):
        raise InputError(f"{out} holds the labels that taught the run. Name another file as --out.")
    refuse_overwrite(out, force)
    saved = _saved_labels(run, file)
    session = saved.session
    rows = session.choose(session.learn(saved.new_by_digest()), count)
    paths = [session.paths[row] for row in rows]
    write_table(out, ("path", "label"), ((path_cell(path), "") for path in paths))
    step = f"repeat the run's `bbda adapt` command with --labels {shlex.quote(str(out))}"
    if earlier := saved.with_given():  # `adapt` starts afresh, and the list leaves these out
        step = f"add your {len(earlier):,} earlier label(s) to it, and {step}"
    return Labelling(None, out, paths, {"Once it is filled in": step})


def _saved_labels(run: Run, file: Path) -> SavedLabels:
    saved = SavedLabels(LabellingSession(run), file)
    if new := saved.new():
        logger.info(f"{file} has {len(new):,} label(s) that this run has not learnt yet.")
        if added := sorted({*new.values()} - {*run.classes, NONE_OF_THESE}):
            logger.warning(
                f"{file} adds classes to the run's: {some_of(added)}. If those labels are for "
                "another task, name another file as --labels."
            )
    return saved


def _teaching_file(run: Run) -> Path | None:
    """The label file that the run was taught from, if there was one."""
    file = (run.record.get("labels") or {}).get("file")
    return Path(file).resolve() if file else None


def _usual_file(run: Run) -> Path:
    """It outlives every run, and it stays out of the image folder, which may be shared."""
    if taught_by := _teaching_file(run):
        with suppress(InputError, OSError):  # a file of another kind, which is not added to
            if any(row.digest for row in LabelLog(taught_by).rows()):
                return taught_by
    folder = Path.cwd().resolve()
    for avoided in (run.folder.resolve(), run.target_dir.resolve()):
        if folder.is_relative_to(avoided):
            folder = avoided.parent
    return Path(LABEL_FILE) if folder == Path.cwd().resolve() else folder / LABEL_FILE


def _has_desktop() -> bool:
    """Without one, `webbrowser` would start a text browser in the user's terminal."""
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return sys.platform in ("win32", "darwin") or bool(has_display)
