"""No answer is paid for twice, and none is thrown away."""

import json
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bbda import InputError
from bbda.images import scan
from bbda.sources.caching.recognition import MOST_IMAGES
from tests.sources.fakes import (
    ask,
    assert_right,
    hugging_face,
    make_images,
    open_source,
    stopping_at,
)

STORED = Path(__file__).parent / "stored_cache"


def test_how_answers_are_read_costs_no_call(serve, images, tmp_path):
    server = serve()
    (tmp_path / "map.csv").write_text("label,class\nred,warm\ngreen,cool\nblue,cool\n")
    for options in (
        {},
        {"classes": "red,blue"},
        {"class_map": tmp_path / "map.csv"},
        {"scale": "logit", "concurrency": 2, "rate": 1, "protocol": "hf"},
    ):
        assert ask(server.url, images, **options).answered.all()
    assert len(server.requests) == len(images)


@pytest.mark.parametrize("options", [{"top_k": 2}, {"max_upload_side": 99}, {"api_model": "b"}])
def test_another_question_is_asked_anew(serve, images, options):
    url = serve().url
    ask(url, images, [0])
    assert not open_source(url, **options).known(images).any()


def test_a_grown_and_renamed_folder_pays_for_new_images_only(serve, images, tmp_path):
    url = serve().url
    ask(url, images)
    make_images(tmp_path / "grown", 3, seed=1)
    shutil.copytree(images.root, tmp_path / "grown/moved")
    grown = scan(tmp_path / "grown")
    assert open_source(url).known(grown).sum() == len(images)
    answers = ask(url, grown)
    assert (answers.description["calls"], answers.description["asked_again"]) == (3 + 5, 5)
    assert_right(answers, grown)


def test_two_runs_at_once_pay_once(serve, images):
    server = serve()
    with ThreadPoolExecutor(3) as threads:
        for answers in threads.map(lambda _: ask(server.url, images), range(3)):
            assert_right(answers, images)
    assert len(server.requests) == len(images)


def test_a_run_that_waits_for_another_can_be_stopped(serve, images):
    arrived, release = threading.Event(), threading.Event()

    def handle(request):
        arrived.set()
        release.wait(60)
        return hugging_face(request)

    url = serve(handle).url
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(ask, url, images)
        assert arrived.wait(60)
        with stopping_at("Waiting for another run") as stop:
            assert not open_source(url).ask(images, stop=stop).answered.any()
        release.set()
        assert_right(first.result(), images)


@pytest.mark.parametrize("seed", range(6))
def test_damage_costs_only_the_lines_it_touches(serve, images, cache, seed):
    url, chance = serve().url, random.Random(seed)
    ask(url, images)
    (log,) = cache.glob("answers/*/answers.log")
    damaged = bytearray(log.read_bytes()[: -chance.randrange(2, 40)])
    for start in (0, chance.randrange(len(damaged) - 30)):
        damaged[start : start + 30] = chance.randbytes(30)
    log.write_bytes(damaged)
    log.with_name("source.json").write_bytes(chance.randbytes(20))

    answers = ask(url, images)
    assert_right(answers, images)
    assert 1 <= answers.description["calls"] - answers.description["asked_again"] <= 4
    assert log.read_bytes().startswith(damaged)
    assert ask(url, images).description["calls"] == 0


def test_a_full_disk_stops_the_calls_and_keeps_the_answers(serve, tmp_path):
    pytest.importorskip("resource")
    images, server = make_images(tmp_path / "many", 60), serve()
    # A limit on file size fails writes partway, as a full disk does.
    script = f"""
import resource, bbda
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
bbda.query({server.url!r}, {str(images.root)!r}, fill=True, concurrency=2)
"""
    result = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
    assert "InputError: Cannot save answers" in result.stderr
    assert 10 < len(server.requests) < 40
    assert_right(ask(server.url, images), images)
    assert len(server.requests) <= len(images) + 2 + MOST_IMAGES


def test_newer_cache_is_refused_and_left_alone(cache):
    shutil.copytree(STORED, cache / "answers")
    about = cache / "answers/7ea4f3db0727cd289a95bb55e8c7ee07/source.json"
    about.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        open_source("http://127.0.0.1:9/classify")
    assert json.loads(about.read_text()) == {"format_version": 3}
