"""What a real endpoint does to a client, and what the client does about it."""

import base64
import io
import itertools
import threading
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from bbda import InputError, SourceError
from bbda.images import scan
from bbda.sources.caching.recognition import MOST_IMAGES
from bbda.sources.failures import Kind, http_failure
from bbda.sources.network.transport import Connection
from tests.sources.fakes import (
    DROP,
    GATEWAY_PAGE,
    PASSING_FAULTS,
    ask,
    assert_right,
    colour_shares,
    hugging_face,
    make_images,
    records,
)


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_passing_fault_is_retried(serve, images, fault):
    calls = itertools.count()
    server = serve(lambda r: (PASSING_FAULTS[fault] if next(calls) in (0, 9) else hugging_face)(r))
    assert_right(ask(server.url, images), images)


def test_a_call_that_times_out_is_made_again(serve, images, monkeypatch, caplog):
    calls, send = itertools.count(), Connection._send

    async def sometimes_too_slow(*arguments):
        if next(calls) in (0, 9):
            raise TimeoutError
        return await send(*arguments)

    monkeypatch.setattr(Connection, "_send", sometimes_too_slow)
    assert_right(ask(serve().url, images), images)
    assert "again: no reply within 60 s" in caplog.text


@pytest.mark.parametrize("fault", ["error in a 200", "empty list", "NaN", "500"])
def test_lasting_fault_of_one_image_is_never_cached_and_never_class_zero(serve, images, fault):
    bad = {images.digests[3]}
    server = serve(lambda r: (PASSING_FAULTS[fault] if r.digest in bad else hugging_face)(r))
    answers = ask(server.url, images, retries=2)
    assert np.flatnonzero(~answers.answered).tolist() == list(answers.failures) == [3]
    assert not answers.seen[3].any() and np.ptp(answers.probabilities()[3]) == 0
    assert len(server.requests) == len(images) + 2
    bad.clear()
    assert_right(ask(server.url, images), images)
    assert len(server.requests) == len(images) + 3 + MOST_IMAGES


@pytest.mark.parametrize("fault", ["429", "503", "dropped", "500", "empty list"])
def test_retries_are_bounded(serve, images, fault):
    server = serve(PASSING_FAULTS[fault])
    with pytest.raises(SourceError):
        ask(server.url, images, retries=2)
    assert len(server.requests) <= 40


def test_nobody_listening(serve, images):
    server = serve()
    server.shutdown()
    server.server_close()
    with pytest.raises(SourceError, match="cannot connect"):
        ask(server.url, images, retries=1)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, ""), "401.*key is missing"),
        ((403, ""), "403.*denied"),
        ((404, ""), "404.*not found"),
        ((402, ""), "quota or credit is spent"),
        ((403, "Out of call volume quota"), "quota or credit is spent"),
        ((429, {"error": {"code": "insufficient_quota"}}), "quota or credit is spent"),
        ((429, "", {"Retry-After": "86400"}), "wait of 86,400 s"),
    ],
)
def test_hopeless_reply_stops_at_once(serve, images, cli, reply, message):
    server = serve(lambda request: reply)
    with pytest.raises(SourceError, match=message):
        ask(server.url, images)
    assert len(server.requests) == 1
    assert cli("query", "--source-api", server.url, "--target-dir", images.root).exit_code == 3


def test_quota_per_minute_is_only_a_pause_and_dates_are_read():
    text = "Quota exceeded for quota metric 'Requests per minute'"
    failure = http_failure(429, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, text, {})
    assert (failure.kind, failure.retry_after) == (Kind.THROTTLED, 0)


GEMINI_QUOTA = (
    '{"error": {"code": 429, "message": "You exceeded your current quota, please check your plan '
    'and billing details.", "status": "RESOURCE_EXHAUSTED", "details": [{"quotaId": "%s"}, '
    '{"retryDelay": "34s"}]}}'
)


@pytest.mark.parametrize(
    ("status", "text", "kind", "wait"),
    [
        (429, GEMINI_QUOTA % "GenerateRequestsPerMinutePerProject", Kind.THROTTLED, 34),
        (429, GEMINI_QUOTA % "GenerateRequestsPerDayPerProject", Kind.FATAL, None),
        (429, "Rate limit reached. Please try again in 1m30.5s.", Kind.THROTTLED, 90.5),
        (429, "Please try again in 250ms.", Kind.THROTTLED, 0.25),
        (429, "Please retry after 20 seconds.", Kind.THROTTLED, 20),
        (529, "overloaded_error", Kind.UNAVAILABLE, None),
        (400, "Your credit balance is too low", Kind.FATAL, None),
        (400, '{"type": "InvalidKeyException"}', Kind.BAD_KEY, None),
        (403, "This model requires moderation and your input was flagged", Kind.REJECTED, None),
    ],
)
def test_what_an_error_says_decides_what_is_done(status, text, kind, wait):
    failure = http_failure(status, {}, text, {})
    assert (failure.kind, failure.retry_after) == (kind, wait)


def test_replies_that_never_end_are_given_up_after_three(serve, images):
    test_is_over = threading.Event()

    def never_answer(request):
        test_is_over.wait()
        return DROP

    try:
        with pytest.raises(SourceError, match=r"no reply within 0\.05 s.*3 times"):
            ask(serve(never_answer).url, images, timeout=0.05)
    finally:
        test_is_over.set()


@pytest.mark.parametrize(
    ("error", "calls"),
    [("Blocked by our content policy", 1), ({"code": 400, "message": "no"}, 1), ("no", 3)],
)
def test_an_error_inside_a_200_is_not_paid_for_again_and_again(serve, images, error, calls):
    server = serve(lambda r: {"error": error} if r.digest == images.digests[3] else hugging_face(r))
    assert list(ask(server.url, images).failures) == [3]
    assert len(server.requests) == len(images) - 1 + calls


@pytest.mark.parametrize("failure", [(402, ""), (500, "")])
def test_answers_before_a_stop_are_kept(serve, tmp_path, failure):
    images, calls, limit = make_images(tmp_path / "many", 60), itertools.count(), [10]
    server = serve(lambda request: hugging_face(request) if next(calls) < limit[0] else failure)
    with pytest.raises(SourceError, match="repeat the command"):
        ask(server.url, images, retries=1)
    limit[0] = 10**6
    assert ask(server.url, images).description["calls"] == 50 + MOST_IMAGES


def test_an_image_that_crashes_the_model_does_not_stop_the_run(serve, images):
    server = serve(lambda r: DROP if r.digest == images.digests[5] else hugging_face(r))
    for _ in range(2):
        assert list(ask(server.url, images, retries=2).failures) == [5]


def batch_files(request):
    return [base64.b64decode(row[0]) for row in request.json["dataframe_split"]["data"]]


@pytest.mark.parametrize("fault", ["400", "500", "too few", "item"])
def test_batch_is_split_to_find_the_bad_image(serve, images, fault):
    bad = images.file(10).read_bytes()

    def handle(request):
        files = batch_files(request)
        if bad in files and fault.isdigit():
            return int(fault), {"error": "cannot identify image file"}
        answers = [{"error": {"code": 3}} if file == bad else colour_shares(file) for file in files]
        return {"predictions": [a for a in answers if fault == "item" or "error" not in a]}

    server = serve(handle)
    answers = ask(server.url + "/invocations", images, retries=1)
    assert list(answers.failures) == [10] and answers.answered.sum() == len(images) - 1
    assert len(server.requests) <= 10
    good = images.subset(np.flatnonzero(answers.answered))
    assert_right(ask(server.url + "/invocations", good), good)


def test_payload_too_large_is_halved_and_recorded(serve, tmp_path):
    images = make_images(tmp_path / "large", 3, side=400)

    def handle(request):
        is_large = Image.open(io.BytesIO(request.body)).width > 150
        return (413, "<html><h1>Too big</h1>") if is_large else hugging_face(request)

    server = serve(handle)
    assert_right(ask(server.url, images), images, tolerance=0.01)
    widths = Counter(Image.open(io.BytesIO(request.body)).width for request in server.requests)
    assert widths == {400: 3, 200: 3, 100: 3}
    facts = ask(server.url, images).description
    assert (facts["calls"], facts["downscaled"], facts["upload"]["max_side"]) == (0, 3, 1024)


@pytest.mark.parametrize("status", [200, 502])
def test_error_page_gives_a_short_message(serve, images, status):
    with pytest.raises(SourceError, match="a web page: Bad Gateway") as raised:
        ask(serve(lambda request: (status, GATEWAY_PAGE)).url, images, retries=0)
    assert len(str(raised.value)) < 250 and "<" not in str(raised.value)


def test_ignored_top_k(serve, images):
    answers = ask(serve(lambda request: records(request.body)[:2]).url, images)
    assert answers.description["top_k"] == 2
    assert (answers.seen.sum(axis=1) == 2).all() and (answers.probabilities() > 0).all()


def test_reply_size_and_class_limits(serve, images):
    with pytest.raises(SourceError, match=r"over the limit of 0\.01 MB"):
        ask(serve(lambda request: " " * 20_000).url, images, max_reply_mb=0.01)
    with pytest.raises(SourceError, match="more than 30,000 classes"):
        ask(serve(lambda request: [0] * 30_001).url + "/predictions/m", images, [0], retries=0)


def test_only_wanted_and_readable_images_are_sent(serve, tmp_path):
    make_images(tmp_path / "some", 12)
    whole = (tmp_path / "some/000.png").read_bytes()
    (tmp_path / "some/cut.png").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "some/twin.png").write_bytes(whole)
    images, server = scan(tmp_path / "some"), serve()
    cut, twin = (int(images.rows[images.paths.index(name)]) for name in ("cut.png", "twin.png"))
    answers = ask(server.url, images, np.array([cut, twin, twin]))
    assert [request.digest for request in server.requests] == [images.digests[twin]]
    assert "damaged" in answers.failures[cut]
    other = next(row for row in range(len(images)) if row not in (cut, twin))
    assert np.flatnonzero(ask(server.url, images, [other]).answered).tolist() == [other]


def test_vector_that_is_cut_short_is_asked_again(serve, images):
    calls = itertools.count()
    server = serve(lambda r: list(colour_shares(r.body).values())[: 2 if next(calls) == 7 else 3])
    assert_right(ask(server.url + "/predictions/m", images, classes="red,green,blue"), images)


def test_wrong_class_count_stops_after_one_call(serve, images):
    server = serve(lambda request: [0.2, 0.3, 0.5])
    with pytest.raises(InputError, match="numbers 3 classes from 0, but --classes names 2"):
        ask(server.url + "/predictions/m", images, classes="a,b")
    assert len(server.requests) == 1
