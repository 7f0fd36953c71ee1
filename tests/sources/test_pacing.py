"""How many calls are made at once, how often, and when all of them wait."""

import asyncio
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from bbda.settings.querying import QuerySettings
from bbda.sources.calling import limiter as limiter_module
from bbda.sources.calling.limiter import Limiter
from tests.sources.fakes import ask, hugging_face, open_source, stopping_at


@pytest.fixture
def clock(monkeypatch):
    """The limiter's time, which passes only while it sleeps."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    async def sleep(seconds):
        end = clock.now + seconds
        await asyncio.sleep(0)  # first, every call that need not wait starts
        clock.now = max(clock.now, end)

    monkeypatch.setattr(limiter_module, "time", clock)
    monkeypatch.setattr(
        limiter_module, "asyncio", SimpleNamespace(sleep=sleep, Semaphore=asyncio.Semaphore)
    )
    return clock


def make_calls(limiter, count):
    """When each call starts, and the most that are in flight at once."""

    async def call():
        async with limiter.slot() as started:
            await asyncio.sleep(0)
            return started, limiter.in_flight

    async def all_calls():
        return await asyncio.gather(*(call() for _ in range(count)))

    starts, in_flight = zip(*asyncio.run(all_calls()), strict=True)
    return sorted(starts), max(in_flight)


@pytest.mark.parametrize(("has_succeeded", "most"), [(False, 1), (True, 3)])
def test_calls_go_one_at_a_time_until_one_succeeds(clock, has_succeeded, most):
    limiter = Limiter(3, None)
    if has_succeeded:
        limiter.succeeded()
    assert make_calls(limiter, 9)[1] == most


def test_retry_after_holds_back_every_call(clock):
    limiter = Limiter(3, None)
    limiter.succeeded()
    limiter.pause(clock.now, retry_after=40, is_throttled=True)
    assert make_calls(limiter, 3)[0] == [40, 40, 40]


def test_default_pauses_outlast_a_quota_by_the_minute(clock):
    limiter = Limiter(1, None)
    pauses = [limiter.pause(clock.now, None, True) for _ in range(QuerySettings().retries)]
    assert sum(pauses) > 75


def test_the_rate_spaces_the_calls_out(serve, images, clock):
    ask(serve().url, images, rate=0.25)
    assert clock.now == 4 * (len(images) - 1)


def test_as_many_calls_are_in_flight_as_the_concurrency_allows(serve, images):
    lock, calls, three_at_once = threading.Lock(), Counter(), threading.Barrier(3, timeout=60)

    def handle(request):
        with lock:
            calls.update(["made", "open"])
            calls["most open"], is_first = (
                max(calls["most open"], calls["open"]),
                calls["made"] == 1,
            )
        if not is_first:
            three_at_once.wait()
        with lock:
            calls["open"] -= 1
        return hugging_face(request)

    ask(serve(handle).url, images, list(range(1 + 3 * 5)), concurrency=3)
    assert calls["most open"] == 3 and not three_at_once.broken


def test_a_long_wait_is_announced_before_it_begins_and_can_be_stopped(serve, images):
    server = serve(lambda request: (429, "", {"Retry-After": "600"}))
    with stopping_at("Waiting 600 s for") as stop:
        open_source(server.url).ask(images, stop=stop)
    assert stop.is_set() and len(server.requests) == 1
