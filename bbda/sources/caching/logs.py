"""The answer cache: for each model that has answered a question, one log that is only appended to.

    CACHE/answers/KEY/source.json   the format version, the source's name, the question's key, and
                                    under which circumstances this model is the one that answers
    CACHE/answers/KEY/answers.log   checksum, image digest, notes, labels, scores; tab-separated

A question's first model has the question's key, and later ones have KEY-2, KEY-3 and so on.

Every line stands alone and has a checksum. So a crash, a full disk or damage costs the lines that
it touched and no others, and nothing ever has to be rewritten or deleted to recover.
"""

import binascii
import hashlib
import json
import logging
import os
import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from bbda.errors import InputError
from bbda.files.storage import check_format_version, default_cache_dir, replacing
from bbda.sources.caching.identity import Identity
from bbda.sources.reading.scores import RawAnswer

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2


class Entry(NamedTuple):
    """What came of asking about one image. An entry that `failed` is a note, not an answer."""

    scores: RawAnswer
    version: str | None = None
    seconds: float = 0.0
    sent_bytes: int = 0
    halvings: int = 0
    failed: bool = False
    tokens: Sequence[int] = ()
    """The tokens that a chat model read and wrote."""
    text: str = ""
    """The start of a chat model's reply that named no class."""


class AnswerLog:
    """One model's answers to one question."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "answers.log"
        self.about: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError, KeyError):
            about = json.loads((folder / "source.json").read_bytes())
            self.about = about | {"format_version": int(about["format_version"])}

    def read(self, digests: Collection[str]) -> Iterator[tuple[str, Entry]]:
        """The entries about these images, oldest first."""
        if not self._file.exists():
            return
        wanted, damaged = {digest.encode() for digest in digests}, 0
        with self._file.open("rb") as log:
            for line in log:
                checksum, _, record = line.rstrip(b"\r\n").partition(b"\t")
                if checksum != _checksum(record):
                    damaged += line.endswith(b"\n") and not line.isspace()
                elif record[: record.index(b"\t")] in wanted:
                    digest, notes, labels, values = record.split(b"\t")
                    numbers = np.frombuffer(binascii.a2b_base64(values), "<f4")
                    scores = RawAnswer(_parse_labels(labels), numbers)
                    yield digest.decode(), Entry(scores, **json.loads(notes))
        if damaged:
            logger.info("Passed over %d damaged lines of %s.", damaged, self._file)

    @contextmanager
    def appending(self) -> Iterator[Callable[[str, Entry], None]]:
        """Yields the function that saves an entry. The caller must hold `AnswerLogs.lock`."""
        with self._file.open("ab", buffering=0) as log:
            # This ends a line that a crash cut short, and finds a full disk before any call.
            self._append(log.write, b"\n")
            yield lambda digest, entry: self._append(log.write, _line(digest, entry))
            os.fsync(log.fileno())

    def _append(self, write: Callable[[bytes], int], data: bytes) -> None:
        try:
            while data:
                data = data[write(data) :]
        except OSError as error:
            raise InputError(
                f"Cannot save answers in {self.folder}: {error.strerror}. The answers so far are "
                "kept: free some space and repeat the command."
            ) from error


class AnswerLogs:
    """The logs of all models that have answered one question."""

    def __init__(self, cache_dir: Path | None, identity: Identity, name: str) -> None:
        self._root = (cache_dir or default_cache_dir()) / "answers"
        self._identity, self._name = identity, name
        self._question = _key(identity.question)
        self._first_format_key = _key(identity.first_format)
        self.logs()  # a newer format is refused before any other work

    def logs(self) -> list[AnswerLog]:
        every = (AnswerLog(file.parent) for file in sorted(self._root.glob("*/answers.log")))
        logs = list(filter(self._is_ours, every))
        for log in logs:
            version = log.about.get("format_version", FORMAT_VERSION)
            check_format_version(version, FORMAT_VERSION, f"The answer cache {log.folder}")
        return logs

    def new_log(self) -> AnswerLog:
        names = (self._question + (f"-{number}" if number > 1 else "") for number in count(1))
        name = next(name for name in names if not (self._root / name / "answers.log").exists())
        return AnswerLog(self._root / name)

    def verdict(self, log: AnswerLog) -> bool | None:
        """Whether the log's model was the one that answered under these circumstances, the last
        time that this was known.
        """
        if isinstance(verdicts := log.about.get("verdicts"), dict):
            return verdicts.get(self._circumstances)
        if log.folder.name == self._first_format_key:
            return self._identity.is_first_format_whole or None
        # With source.json damaged, only a question's one model can be known.
        is_first = log.folder.name == self._question and self._identity.circumstances is None
        return (is_first and not (self._root / f"{self._question}-2").exists()) or None

    def record(self, log: AnswerLog, verdict: bool | None) -> None:
        verdicts = log.about.get("verdicts")
        verdicts = (verdicts if isinstance(verdicts, dict) else {}) | {self._circumstances: verdict}
        about = {"format_version": FORMAT_VERSION, "name": self._name, "question": self._question}
        about["verdicts"] = verdicts
        if about != log.about:
            with replacing(log.folder / "source.json") as scratch:
                scratch.write_text(json.dumps(about))
            log.about = about

    @contextmanager
    def lock(self, stop: threading.Event) -> Iterator[bool]:
        """Wait until no other run asks this source, so that no image is paid for twice.

        Yields False if `stop` was set while waiting.
        """
        (self._root / self._question).mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._root / self._question / "lock")
        if not _acquire(lock, 0):
            logger.info("Waiting for another run that is asking %s.", self._name)
            while not (_acquire(lock, 0.2) or stop.is_set()):
                pass
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def _is_ours(self, log: AnswerLog) -> bool:
        if "question" in log.about:
            return bool(log.about["question"] == self._question)
        # Format 1 filed a callable's answers under a hash of its code, so only its name finds them.
        is_namesake = self._identity.is_opaque and log.about.get("name") == self._name
        key = log.folder.name.partition("-")[0]
        return is_namesake or key in (self._question, self._first_format_key)

    @cached_property
    def _circumstances(self) -> str:
        """Slow to compute, so that a weak password among them cannot be found by guessing."""
        if self._identity.circumstances is None:
            return "any"
        text = json.dumps(self._identity.circumstances).encode()
        return hashlib.scrypt(text, salt=self._question.encode(), n=2**14, r=8, p=1, dklen=8).hex()


def _acquire(lock: BaseFileLock, seconds: float) -> bool:
    with suppress(Timeout):
        lock.acquire(timeout=seconds)
    return lock.is_locked


def _key(identity: Any) -> str:
    text = json.dumps(identity, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _checksum(record: bytes) -> bytes:
    return b"%08x" % zlib.crc32(record)


def _line(digest: str, entry: Entry) -> bytes:
    (labels, values), notes = entry.scores, entry._asdict()
    notes = {name: value for name, value in notes.items() if value and name != "scores"}
    # Sorted, so that all full answers share one list of labels, which is then parsed once.
    order = sorted(range(len(labels)), key=labels.__getitem__)
    texts = (digest, json.dumps(notes), json.dumps([labels[at] for at in order]))
    numbers = binascii.b2a_base64(values[order].astype("<f4").tobytes(), newline=False)
    record = "\t".join(texts).encode() + b"\t" + numbers
    return b"%s\t%s\n" % (_checksum(record), record)


@lru_cache(maxsize=64)
def _parse_labels(text: bytes) -> tuple[str, ...]:
    return tuple(json.loads(text))
