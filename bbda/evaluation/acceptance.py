"""The confidence from which a run's predictions need no check, kept in its folder."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path

from bbda.errors import InputError
from bbda.files.storage import check_format_version, replacing
from bbda.runs import read_record

logger = logging.getLogger(__name__)

ACCEPTANCE_FILE = "acceptance.json"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """A promise about one model, on images like those that it was checked on."""

    confidence: float
    """Predictions with at least this confidence are accepted."""
    precision: float
    """At least this share of the accepted predictions is right..."""
    assurance: float
    """...with this probability, over the draw of the images that were labelled."""
    coverage: float
    """The share of the images that is accepted."""
    labelled: int
    """How many labels the promise rests on."""
    unknown_threshold: float | None
    """The promise is about the decisions at this threshold, and no other."""

    def __post_init__(self) -> None:
        shares = self.confidence, self.precision, self.assurance, self.coverage
        if not all(0 <= share <= 1 for share in shares):
            raise ValueError(f"Shares must be from 0 to 1: {self}")


@dataclass(frozen=True, kw_only=True)
class LabelOrigin:
    """The options of `eval` that found an acceptance, with which `shrink` finds its own."""

    labels: str | None = None
    data: str | None = None
    assume_random: bool = False


def write_acceptance(
    run_folder: Path, acceptance: Acceptance, origin: LabelOrigin | None = None
) -> None:
    """Keep `acceptance` for the run that is now in the folder, in place of any earlier one."""
    stored = {
        "format_version": FORMAT_VERSION,
        "run_finished_at": _finished_at(run_folder),
        **asdict(acceptance),
        "found_with": origin and asdict(origin),
    }
    with replacing(run_folder / ACCEPTANCE_FILE) as scratch:
        scratch.write_text(json.dumps(stored, indent=2))


def read_acceptance(run_folder: Path) -> Acceptance | None:
    """What `eval --precision` found; None if nothing, or if the run has since been replaced."""
    return read_acceptance_and_origin(run_folder)[0]


def read_acceptance_and_origin(run_folder: Path) -> tuple[Acceptance | None, LabelOrigin | None]:
    file = run_folder / ACCEPTANCE_FILE
    if not file.is_file():
        return None, None
    try:
        stored = json.loads(file.read_bytes())
        check_format_version(stored.pop("format_version"), FORMAT_VERSION, file)
        finished_at, found_with = stored.pop("run_finished_at"), stored.pop("found_with", None)
        acceptance, origin = Acceptance(**stored), found_with and LabelOrigin(**found_with)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"{file} is damaged. Delete it, or repeat `bbda eval --precision`."
        ) from error
    if finished_at != _finished_at(run_folder):
        logger.warning(f"{file} is about an earlier run in that folder, so it is not used.")
        return None, None
    return acceptance, origin


def _finished_at(run_folder: Path) -> str | None:
    return (read_record(run_folder) or {}).get("finished_at")
