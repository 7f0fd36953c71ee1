"""Asks a black box about many images, unattended: concurrency, batches, retries and giving up."""

import asyncio
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from bbda.errors import SourceError
from bbda.images import UnreadableImage
from bbda.settings.querying import QuerySettings
from bbda.sources.caching.logs import Entry
from bbda.sources.calling.limiter import Limiter
from bbda.sources.failures import OUTAGES, CallFailure, Kind
from bbda.sources.reading.scores import RawAnswer

logger = logging.getLogger(__name__)

_LONGEST_OUTAGE_SECONDS = 900
_WAIT_WORTH_TELLING_SECONDS = 3
_COSTLY_RETRIES = 2  # of a call that is paid for, or that lasts the whole --timeout
_SETBACKS_FOR_A_WRONG_ADDRESS = 5
_MAX_HALVINGS = 6
_HEAD_START_SECONDS = 0.004
# Images come in the order of their hashes, so bad ones hardly ever stand this many in a row.
_FAILURES_IN_A_ROW = 20
_FAILURES_AT_THE_START = 12
_CUT_OFF_AT_THE_START = 3
_MAY_BE_THE_IMAGE = (Kind.UNAVAILABLE, Kind.TIMED_OUT)


class Reply(NamedTuple):
    """One result for each image of a call."""

    results: Sequence[RawAnswer | CallFailure]
    version: str | None = None
    sent_bytes: int = 0
    tokens: Sequence[int] = ()
    text: str = ""


class Caller(Protocol):
    """One kind of live black box."""

    concurrency: int
    images_per_call: int

    def connected(self) -> AbstractAsyncContextManager[Any]: ...

    def prepare(self, file: Path, halvings: int) -> Any:
        """Decode an image in full and make what `call` sends. Runs in a worker thread."""

    async def call(self, uploads: Sequence[Any]) -> Reply:
        """Raises CallFailure if the call fails as a whole."""


@dataclass(eq=False)
class PendingImage:
    """One image. If it failed in an earlier run, failing again says nothing about the source."""

    index: int
    file: Path
    failed_before: bool = False
    upload: Any = None
    halvings: int = 0
    failures: Counter[Kind] = field(default_factory=Counter)


class Dispatcher:
    """One pass over the queries. `finish(query, outcome)` gets an entry, or why there is none."""

    def __init__(
        self,
        caller: Caller,
        name: str,
        settings: QuerySettings,
        finish: Callable[[PendingImage, Entry | str], None],
        has_answered: bool,
    ) -> None:
        self.calls = 0
        self._caller, self._name, self._retries = caller, name, settings.retries
        self._finish, self._has_answered = finish, has_answered
        self._limiter = Limiter(caller.concurrency, settings.rate)
        self._failures_in_a_row = self._time_outs = 0
        self._latency = 0.0
        self._in_outage: set[int] = set()
        self._is_connected = False
        self._errors: list[Exception] = []

    async def run(self, queries: Sequence[PendingImage], stop: threading.Event) -> None:
        self._stop, queue = stop, deque(queries)
        async with self._caller.connected():
            # Twice as many workers as slots, so that an upload is ready whenever a slot frees.
            count = 2 * self._caller.concurrency
            workers = [asyncio.create_task(self._work(queue)) for _ in range(count)]
            while not self._is_halted() and (await asyncio.wait(workers, timeout=0.05))[1]:
                pass
            await self._wait_for_calls_in_flight()
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
        if self._errors:
            raise self._errors[0]

    async def _wait_for_calls_in_flight(self) -> None:
        """They are paid for, so their answers are worth waiting for, unless Python is exiting."""
        tell_at: float | None = time.monotonic() + 1
        with suppress(RuntimeError):  # no work goes to a thread once the interpreter shuts down
            while count := self._limiter.in_flight:
                await asyncio.to_thread(time.sleep, 0.01)
                if tell_at and time.monotonic() > tell_at:
                    tell_at = None
                    logger.info(f"Waiting for {count} calls that are paid for. Ctrl-C drops them.")

    def _is_halted(self) -> bool:
        return bool(self._errors) or self._stop.is_set()

    async def _work(self, queue: deque[PendingImage]) -> None:
        try:
            while queue and not self._is_halted():
                size = min(self._caller.images_per_call, len(queue))
                await self._send(await self._prepared([queue.popleft() for _ in range(size)]))
                # The next call is going out just now. Decoding would hold it up, through the GIL.
                if queue and self._latency > 5 * _HEAD_START_SECONDS:
                    await asyncio.sleep(_HEAD_START_SECONDS)
        except Exception as error:
            self._errors.append(error)

    async def _prepared(self, queries: list[PendingImage]) -> list[PendingImage]:
        ready = []
        for query in queries:
            try:
                query.upload = await asyncio.to_thread(
                    self._caller.prepare, query.file, query.halvings
                )
                ready.append(query)
            except UnreadableImage as error:
                self._end(query, str(error))
        return ready

    async def _send(self, queries: list[PendingImage]) -> None:
        while queries and not self._is_halted():
            try:
                failed = await self._call(queries)
            except CallFailure as failure:
                if not await self._should_repeat(queries, failure):
                    return
            else:
                for query, reason in failed:
                    if await self._should_repeat([query], reason):
                        await self._send([query])
                return

    async def _call(self, queries: list[PendingImage]) -> list[tuple[PendingImage, CallFailure]]:
        """Make one call. Its answers are saved before the slot goes to another call."""
        async with self._limiter.slot() as started:
            if self._is_halted():
                return []
            self.calls += 1
            try:
                reply = await self._caller.call([query.upload for query in queries])
            except CallFailure as failure:
                self._note_failure(queries[0], failure, started)
                raise
            self._latency = time.monotonic() - started
            seconds = round(self._latency / len(queries), 6)
            failed = []
            for query, result in zip(queries, reply.results, strict=True):
                if isinstance(result, CallFailure):
                    failed.append((query, result))
                    continue
                sent_bytes = reply.sent_bytes // len(queries)
                entry = Entry(result, reply.version, seconds, sent_bytes, query.halvings)
                self._end(query, entry._replace(tokens=reply.tokens, text=reply.text))
            if len(failed) == len(queries):
                self._note_failure(*failed[0], started)
            else:
                self._limiter.succeeded()
                self._has_answered = self._is_connected = True
                self._failures_in_a_row = self._time_outs = 0
                self._in_outage.clear()
            return failed

    def _end(self, query: PendingImage, outcome: Entry | str) -> None:
        query.upload = None
        try:
            self._finish(query, outcome)
        except Exception as error:  # the rest of the batch is paid for, and must still be saved
            self._errors.append(error)

    def _note_failure(self, query: PendingImage, failure: CallFailure, started: float) -> None:
        """Decide whether the source as a whole is at fault."""
        kind = failure.kind
        if kind in (Kind.FATAL, Kind.BAD_KEY):
            self._give_up(str(failure))
        elif kind in OUTAGES:
            self._note_outage(query, failure, started)
        elif kind not in (Kind.TOO_LARGE, Kind.REPHRASED):
            if query.failures or query.failed_before:
                return
            self._failures_in_a_row += 1
            at_start = _CUT_OFF_AT_THE_START if kind is Kind.CUT_OFF else _FAILURES_AT_THE_START
            limit = _FAILURES_IN_A_ROW if self._has_answered else at_start
            if self._failures_in_a_row >= limit:
                self._give_up(f"{limit} calls in a row failed, the last with: {failure}")

    def _note_outage(self, query: PendingImage, failure: CallFailure, started: float) -> None:
        kind, before = failure.kind, self._limiter.setbacks
        seconds = self._limiter.pause(started, failure.retry_after, kind is Kind.THROTTLED)
        setbacks, limit = self._limiter.setbacks, self._retries
        self._in_outage.add(query.index)
        if kind is Kind.UNREACHABLE and not self._is_connected:
            limit = min(limit, _SETBACKS_FOR_A_WRONG_ADDRESS)
        self._time_outs += kind is Kind.TIMED_OUT and setbacks > before
        # The last image left may be one that crashes the model; its own tries then run out.
        may_be_the_image = kind in _MAY_BE_THE_IMAGE and len(self._in_outage) == 1
        is_hopeless = setbacks > limit or self._time_outs > _COSTLY_RETRIES
        if failure.retry_after and self._limiter.outage_seconds() > _LONGEST_OUTAGE_SECONDS:
            self._give_up(f"{failure}. It asks for a wait of {failure.retry_after:,.0f} s")
        elif is_hopeless and not (may_be_the_image and self._has_answered):
            self._give_up(f"{failure}, {setbacks} times in a row")
        elif setbacks > before and kind is Kind.TIMED_OUT:
            logger.warning(f"Trying {self._name} again: {failure}.")
        elif setbacks > before and seconds >= _WAIT_WORTH_TELLING_SECONDS:
            logger.warning(f"Waiting {seconds:,.0f} s for {self._name}: {failure}.")

    def _give_up(self, reason: str) -> None:
        resume = " The answers so far are saved; repeat the command to go on." * self._has_answered
        self._errors.append(SourceError(f"{self._name} failed: {reason.rstrip('.')}.{resume}"))

    async def _should_repeat(self, queries: list[PendingImage], failure: CallFailure) -> bool:
        """Deal with a failure of these queries; True if the same call is to be made again."""
        kind, query = failure.kind, queries[0]
        if self._is_halted():
            return False
        if kind in (Kind.THROTTLED, Kind.UNREACHABLE, Kind.REPHRASED):
            return True
        query.failures[kind] += 1
        is_costly = kind in (Kind.MALFORMED, Kind.TIMED_OUT)
        tries = min(self._retries, _COSTLY_RETRIES) if is_costly else self._retries
        if len(queries) > 1:
            if kind is Kind.UNAVAILABLE and query.failures[kind] <= 2:
                return True
            query.failures[kind] = 0
            await self._send(queries[: len(queries) // 2])
            await self._send(queries[len(queries) // 2 :])
            return False
        if kind is Kind.TOO_LARGE and query.halvings < _MAX_HALVINGS:
            query.halvings += 1
            return bool(await self._prepared(queries))
        if (
            kind in (Kind.CRASHED, Kind.MALFORMED, *_MAY_BE_THE_IMAGE)
            and query.failures[kind] <= tries
        ):
            await asyncio.sleep(min(0.01 * 2 ** query.failures[kind], 0.5))
            return True
        self._end(query, str(failure))
        return False
