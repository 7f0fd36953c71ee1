"""Ctrl-C and a kill, sent to the real command, lose no answer that was saved."""

import random
import signal
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest

from bbda.sources.caching.recognition import MOST_IMAGES
from tests.sources.fakes import DROP, PASSING_FAULTS, ask, hugging_face, make_images, open_source


def querying(server, images, *options):
    # A background job inherits an ignored Ctrl-C.
    program = (
        "import signal; from bbda_cli.app import main; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); main()"
    )
    command = [sys.executable, "-c", program, "query", "--all", "--source-api", server.url]
    command += ["--target-dir", images.root, *options]
    return subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL)


def read_until(process, words):
    """What the process writes up to the line with these words, or up to its end."""
    lines = []
    while (line := process.stderr.readline()) and words not in line:
        lines.append(line)
    return b"".join(lines)


@pytest.mark.parametrize(("interrupts", "saved"), [(1, 1), (2, 0)])
def test_ctrl_c_waits_for_a_call_that_is_paid_for(serve, images, interrupts, saved):
    arrived, release = threading.Event(), threading.Event()

    def handle(request):
        arrived.set()
        release.wait(60)
        return hugging_face(request)

    server = serve(handle)
    with querying(server, images) as process:
        try:
            assert arrived.wait(60)
            process.send_signal(signal.SIGINT)
            read_until(process, b"Ctrl-C drops them")
            if interrupts == 2:
                process.send_signal(signal.SIGINT)
                process.wait(30)
        finally:
            release.set()
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert (len(server.requests), open_source(server.url).known(images).sum()) == (1, saved)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_fault_mix_and_a_kill_midway(serve, tmp_path, ending):
    images, concurrency = make_images(tmp_path / "many", 120), 4
    chance, paid, midway = random.Random(0), Counter(), threading.Event()

    over, faults = threading.Event(), list(PASSING_FAULTS.values())

    def handle(request):
        if not over.is_set():
            if midway.is_set():  # so that the query cannot end before the signal
                over.wait(60)
                return DROP
            if chance.random() < 0.15:
                return chance.choice(faults)(request)
        paid[request.digest] += 1
        if len(paid) >= 60:
            midway.set()
        return hugging_face(request)

    server = serve(handle)
    with querying(server, images, f"--concurrency={concurrency}") as process:
        try:
            assert midway.wait(60)
        finally:
            process.send_signal(ending)
        errors = read_until(process, b"Ctrl-C drops them")
        over.set()
        assert b"Traceback" not in errors + process.stderr.read()
    assert process.returncode == (130 if ending == signal.SIGINT else -ending)

    resumed = ask(server.url, images, concurrency=concurrency)
    clean = ask(serve().url, images)
    np.testing.assert_array_equal(resumed.probabilities(), clean.probabilities())
    assert 0 < resumed.description["cached"] < len(images)
    assert paid.total() - len(images) <= concurrency + MOST_IMAGES
    before = len(server.requests)
    ask(server.url, images)
    assert len(server.requests) == before
