"""A Python callable as the black box."""

import asyncio
import functools
import json
import subprocess
import sys

import numpy as np
import pytest

from bbda import InputError, SourceError
from tests.sources.fakes import (
    CHANNELS,
    ask,
    assert_right,
    colour_shares,
    expected,
    open_source,
    records,
)


def vector(image):
    return np.array(list(colour_shares(image).values()))


async def awaited(image):
    return colour_shares(image)


def tensor_batch(image):
    import torch

    return torch.tensor(vector(image), requires_grad=True).log()[None] + 3


@pytest.mark.parametrize(
    "function",
    [
        colour_shares,
        records,
        functools.partial(records, label="class", score="confidence"),
        lambda image: list(colour_shares(image).items()),
        lambda image: dict(enumerate(vector(image))),
        lambda image: {f"LABEL_{index}": 100 * v for index, v in enumerate(vector(image))},
        vector,
        lambda image: np.log(vector(image)).tolist(),
        tensor_batch,
        awaited,
    ],
)
def test_what_a_callable_may_return(images, function):
    assert_right(ask(function, images, classes=CHANNELS), images)


@pytest.mark.parametrize(
    "function",
    [
        lambda image: records(image)[0]["label"],
        lambda image: {"label": records(image)[0]["label"]},
        lambda image: vector(image).argmax(),
    ],
)
def test_a_label_alone(images, function):
    answers = ask(function, images, classes=CHANNELS)
    assert answers.label_only and (answers.seen.sum(axis=1) == 1).all()
    assert (answers.probabilities().argmax(axis=1) == expected(images).argmax(axis=1)).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda image: 1 / 0, r"ZeroDivisionError.*test_function.py, line"),
        (lambda image: None, "returned None"),
        (lambda image: 0.7, "neither a label nor a score for each class"),
        (lambda image: {"cat": "yes"}, "not numbers"),
        (lambda: 1, "takes 0 positional arguments"),
    ],
)
def test_a_broken_callable_is_explained(images, function, message):
    with pytest.raises(SourceError, match=message):
        ask(function, images)


def test_it_works_where_an_event_loop_runs_already(images):
    async def notebook():
        return ask(colour_shares, images)

    assert_right(asyncio.run(notebook()), images)


class Biased:
    def __init__(self, bias):
        self.bias, self.calls = np.array(bias), 0

    def __call__(self, image):
        self.calls += 1
        return vector(image) + self.bias


def test_different_callables_share_no_answers(images):
    def constant(label):
        return lambda image: label

    functions = [lambda image: "a", lambda image: "b", constant("c"), constant("d")]
    assert [ask(function, images).classes for function in functions] == [(n,) for n in "abcd"]
    assert ask(constant("c"), images).description["calls"] == 0


def test_an_object_is_asked_again_when_it_changes_but_not_for_counting_calls(images):
    model = Biased([0.0, 0.0, 0.0])
    for _ in range(2):
        ask(model, images)
    assert model.calls == len(images)
    model.bias[0] = 9
    assert (ask(model, images).probabilities().argmax(axis=1) == 0).all()


def test_changed_weights_are_noticed(images, tmp_path):
    import torch

    layer, file = torch.nn.Linear(3, 2), str(tmp_path / "offset.npy")
    np.save(file, [0.0, 0.0])

    def function(image):
        return layer(torch.tensor(vector(image)).float()).detach().numpy() + np.load(file)

    def calls():
        return ask(function, images, [0]).description["calls"]

    assert (calls(), calls()) == (1, 0)
    layer.weight.data += 1
    assert (calls(), calls()) == (1, 0)
    np.save(file, [0.0, 1.0])
    assert (calls(), calls()) == (1, 0)


def test_module_in_the_current_folder_is_asked_again_only_when_edited(images, tmp_path):
    def calls(comment, label):
        (tmp_path / "helper.py").write_text(f"LABELS = {{'x', 'y', 'z'}}\nBEST = {label!r}")
        (tmp_path / "mine.py").write_text(
            f"{comment}\nimport logging, helper\nlog = logging.getLogger()\n"
            "def classify(image):\n    log.debug('')\n    return {helper.BEST: 0.9, 'z': 0.1}"
        )
        command = [sys.executable, "-B", "-P", "-m", "bbda_cli", "query", "--json"]
        command += ["--source-api", "python:mine:classify", "--target-dir", images.root]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))["sources"][0]["calls"]

    assert [calls("", "x"), calls("# a comment\n", "x"), calls("", "y")] == [5, 0, 5]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("python:json", "python:module:function"),
        ("python:no_such_module:f", "No module named 'no_such_module'"),
        ("python:json:nothing", "has no attribute 'nothing'"),
        ("python:json:__name__", "must be a function"),
    ],
)
def test_bad_import(spec, message):
    with pytest.raises(InputError, match=message):
        open_source(spec)
