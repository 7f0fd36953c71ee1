"""Answers of different versions of a model are never mixed."""

import itertools

import pytest

from bbda import SourceError
from tests.sources.fakes import ask, hugging_face, open_source


def test_version_that_changes_midway_is_not_mixed(serve, images):
    calls = itertools.count()
    server = serve(lambda r: (200, hugging_face(r), {"X-Model-Version": "ab"[next(calls) >= 10]}))
    for _ in range(2):
        with pytest.raises(SourceError, match=r"'a', 'b'.*--model-version b"):
            ask(server.url, images, concurrency=1)
    assert open_source(server.url, model_version="a").known(images).sum() == 10
    answers = ask(server.url, images, model_version="b")
    assert (answers.description["calls"], answers.description["model_version"]) == (23, "b")


def test_new_model_at_the_same_address_is_noticed_without_a_call(serve, images, caplog):
    server = serve()
    for version, calls in [("old", 24), ("old", 0), ("new", 24), ("old", 0)]:
        server.headers["X-Model-Version"] = version
        facts = ask(server.url, images).description
        assert (facts["model_version"], facts["calls"]) == (version, calls)
    assert "is now version new" in caplog.text


def test_model_version_separates_the_answers_of_an_api_that_tells_none(serve, images):
    url = serve().url
    calls = [ask(url, images, model_version=tag).description["calls"] for tag in ("1", "2", "1")]
    assert calls == [24, 24, 0]
