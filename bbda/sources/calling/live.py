"""A black box that is really called. The cache stands in front, so no answer is paid for twice."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from bbda import progress
from bbda.errors import InputError, SourceError
from bbda.files.storage import default_cache_dir
from bbda.images import ImageSet, UnreadableImage
from bbda.images.inspection import Inspection, inspect_pictures, report_blanks
from bbda.settings.querying import QuerySettings
from bbda.sources.caching.identity import Identity
from bbda.sources.caching.logs import Entry
from bbda.sources.caching.trust import Entries, LogContents, TrustedCache
from bbda.sources.calling.answer_checks import AnswerChecks, why_unanswered
from bbda.sources.calling.dispatch import Caller, Dispatcher, PendingImage
from bbda.sources.network.secrets import Secrets
from bbda.sources.reading.scores import RawAnswer, ScoreTable, with_repeats_numbered
from bbda.sources.reading.shapes import ABSTAINED
from bbda.sources.source import RawResults, Source

logger = logging.getLogger(__name__)


class BlackBox(Caller, Protocol):
    name: str
    protocol: str
    upload_rule: dict[str, Any] | None
    secrets: Secrets
    is_chat: bool
    tokens_used: Counter[str]

    def identity(self) -> Identity: ...

    async def current_version(self) -> str | None:
        """The model's version, if that can be learnt for free and without sending an image."""


class _Stopped(Exception):
    """The check was interrupted, so it has settled nothing."""


class LiveSource(Source):
    def __init__(self, black_box: BlackBox, settings: QuerySettings) -> None:
        super().__init__(black_box.name, black_box.protocol, settings)
        self._black_box = black_box
        self._spent = Counter[str]()

        @cache
        def current_version() -> Any:
            return _run_to_the_end(black_box.current_version(), threading.Event())

        identity = black_box.identity()
        self._cache = TrustedCache(
            self.name, identity, settings, current_version, black_box.is_chat
        )

    def known(self, images: ImageSet) -> np.ndarray:
        if images.root.is_file():
            return np.zeros(len(images), bool)
        return self._answered(images, self._read(self._inspect(images, np.arange(len(images)))))

    def _still_known(
        self, images: ImageSet, wanted: np.ndarray, stop: threading.Event
    ) -> np.ndarray:
        pictures = self._inspect(images, np.arange(len(images)))
        logs = self._read(pictures)
        try:
            if self._is_in_doubt(logs, images, wanted.tolist()):
                with self._cache.lock(stop):
                    logs = self._checked(images, pictures, wanted.tolist(), stop)
        except _Stopped:
            return np.zeros(len(images), bool)
        return self._answered(images, logs)

    def _answered(self, images: ImageSet, logs: list[LogContents]) -> np.ndarray:
        """(n,) bool: which images have a trusted answer that names a class."""
        answered, entries = np.zeros(len(images), bool), self._cache.entries(logs)
        answered[[index for index, entry in entries.items() if entry.scores.labels]] = True
        return answered

    def _collect(self, images: ImageSet, wanted: np.ndarray, stop: threading.Event) -> RawResults:
        pictures = self._inspect(images, wanted)
        logs = self._read(pictures)
        entries = self._cache.entries(logs)
        failures = report_blanks(images, {i: pictures[i] for i in pictures.keys() - entries.keys()})
        sendable = [index for index in pictures if index not in failures]
        if len(entries) < len(sendable) or self._is_in_doubt(logs, images, []):
            try:
                with self._cache.lock(stop):
                    logs = self._checked(images, pictures, sendable, stop)
                    entries = self._cache.entries(logs)
                    if missing := [index for index in sendable if index not in entries]:
                        failures |= self._fill(missing, images, pictures, logs, entries, stop)
            except _Stopped:
                entries = {} if self._is_in_doubt(logs, images, []) else entries
        AnswerChecks(self.name, self.vocabulary, self._cache).check_first(entries)

        owners = sorted(index for index, entry in entries.items() if entry.scores.labels)
        failures |= {index: why_unanswered(entries[index]) for index in entries.keys() - {*owners}}
        table = ScoreTable.from_rows([entries[index].scores for index in owners])
        return RawResults(table, np.array(owners, np.int64), failures, self._facts(entries))

    def _inspect(self, images: ImageSet, indices: np.ndarray) -> dict[int, Inspection]:
        if images.root.is_file():
            raise InputError(
                f"{images.root} holds embeddings, which cannot be sent to a black box. Save its "
                "answers with `bbda query --all --out answers.csv`, and name that as --source-api."
            )
        cache_dir = self.settings.cache_dir or default_cache_dir()
        found = inspect_pictures(images, indices.tolist(), self.settings.levels, cache_dir)
        return dict(sorted(found.items()))

    def _read(self, pictures: dict[int, Inspection]) -> list[LogContents]:
        return self._cache.read({picture.key: index for index, picture in pictures.items()})

    def _is_in_doubt(self, logs: list[LogContents], images: ImageSet, wanted: list[int]) -> bool:
        @cache
        def will_call() -> bool:
            entries = self._cache.entries(logs)
            return any(self._is_readable(images, index) for index in wanted if index not in entries)

        return self._cache.is_in_doubt(logs, will_call)

    def _is_readable(self, images: ImageSet, index: int) -> bool:
        try:
            self._black_box.prepare(images.file(index), 0)
        except UnreadableImage:
            return False
        return True

    def _checked(
        self,
        images: ImageSet,
        pictures: dict[int, Inspection],
        wanted: list[int],
        stop: threading.Event,
    ) -> list[LogContents]:
        """What the cache holds, once any doubt about the model is settled. Needs the lock."""

        def ask_again(cached: Entries) -> Entries:
            fresh: Entries = {}

            def finish(query: PendingImage, outcome: Entry | str) -> None:
                if isinstance(outcome, Entry):
                    fresh[query.index] = outcome

            queries = [
                PendingImage(at, images.file(at), halvings=e.halvings) for at, e in cached.items()
            ]
            self._spent["asked_again"] += len(queries)
            self._dispatch(queries, finish, False, stop)
            if stop.is_set():
                raise _Stopped
            return fresh

        if stop.is_set():
            raise _Stopped
        logs = self._read(pictures)  # another run may have added answers meanwhile
        if self._is_in_doubt(logs, images, wanted):
            fresh = self._cache.check(logs, ask_again)
            entries = self._cache.entries(logs)
            for index, entry in fresh.items():
                if index not in entries or entries[index].version != entry.version:
                    contents = self._cache.log_to_extend(logs)
                    with contents.log.appending() as save:
                        save(pictures[index].key, entry)
                    contents.by_version.setdefault(entry.version, {})[index] = entry
                    self._spent["new"] += 1
        return logs

    def _fill(
        self,
        missing: list[int],
        images: ImageSet,
        pictures: dict[int, Inspection],
        logs: list[LogContents],
        entries: Entries,
        stop: threading.Event,
    ) -> dict[int, str]:
        """Ask about the missing images and add to `entries`. Returns why the others failed."""
        checks, failures = AnswerChecks(self.name, self.vocabulary, self._cache), dict[int, str]()
        checks.check_first(entries)
        contents = self._cache.log_to_extend(logs)
        queries = [
            PendingImage(index, images.file(index), index in contents.failed) for index in missing
        ]

        def finish(query: PendingImage, outcome: Entry | str) -> None:
            advance(1)
            if isinstance(outcome, str):
                failures[query.index] = outcome
                return
            save(pictures[query.index].key, outcome)
            self._spent["new"] += 1
            checks.check_next(
                outcome, entries, self.settings.model_version, self._black_box.is_chat
            )
            entries[query.index] = outcome

        with contents.log.appending() as save:
            try:
                with progress.track("Asking the black box", len(queries)) as advance:
                    self._dispatch(queries, finish, bool(entries), stop)
            except SourceError:
                if checks.has_vocabulary_changed:
                    self._cache.doubt(contents)
                raise
            for query in queries:
                is_new = query.failures and not query.failed_before
                if is_new and query.index in failures and entries:
                    save(pictures[query.index].key, Entry(ABSTAINED, failed=True))
        return failures

    def _dispatch(
        self,
        queries: Sequence[PendingImage],
        finish: Callable[[PendingImage, Entry | str], None],
        has_answered: bool,
        stop: threading.Event,
    ) -> None:
        secrets = self._black_box.secrets

        def finish_without_keys(query: PendingImage, outcome: Entry | str) -> None:
            if isinstance(outcome, Entry):
                labels, values = outcome.scores
                (version,) = secrets.scrub_labels((outcome.version or "",))
                outcome = outcome._replace(
                    scores=RawAnswer(with_repeats_numbered(secrets.scrub_labels(labels)), values),
                    version=version or self.settings.model_version,
                )
            finish(query, outcome)

        black_box, settings = self._black_box, self.settings
        dispatcher = Dispatcher(black_box, self.name, settings, finish_without_keys, has_answered)
        _run_to_the_end(dispatcher.run(queries, stop), stop)
        self._spent["calls"] += dispatcher.calls

    def _facts(self, entries: Entries) -> dict[str, Any]:
        """What this asking took. The counts then start afresh."""
        black_box, (spent, self._spent) = self._black_box, (self._spent, Counter())
        cached = max(0, len(entries) - spent["new"])
        if cached:
            logger.info(f"{self.name}: {cached:,} answers come from the cache.")
        facts: dict[str, Any] = {
            "model_version": next((entry.version for entry in entries.values()), None),
            "calls": spent["calls"],
            "cached": cached,
            "asked_again": spent["asked_again"],
            "concurrency": black_box.concurrency,
            "images_per_call": black_box.images_per_call,
            "seconds_per_image": fmean([entry.seconds for entry in entries.values()] or [0]),
            "bytes_per_image": fmean([entry.sent_bytes for entry in entries.values()] or [0]),
            "upload": black_box.upload_rule,
            "downscaled": sum(entry.halvings > 0 for entry in entries.values()),
        }
        if black_box.is_chat:
            counted = [entry.tokens for entry in entries.values() if entry.tokens] or [(0, 0)]
            facts["tokens"] = {
                way: black_box.tokens_used.pop(way, 0) for way in ("input", "output")
            }
            means = np.mean(counted, axis=0).tolist()
            facts["tokens_per_image"] = dict(zip(facts["tokens"], means, strict=True))
        return facts


def _run_to_the_end(work: Coroutine[Any, Any, Any], stop: threading.Event) -> Any:
    """Run in a thread of its own, since a notebook's thread has an event loop already."""
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, work).result()
        except KeyboardInterrupt:
            stop.set()
            raise
