"""A method takes one file and one class of settings, as docs/architecture.md says."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import bbda
from bbda.methods import supervised
from bbda.settings.adaptation import SETTINGS_BY_METHOD, AdaptSettings
from tests.workflows import scenes


def train(target, supervision, settings, recipe, trainer):
    schedule = recipe.schedule(settings.method, target.regime, settings)
    return supervised.train(target, supervision.beliefs.argmax(dim=1), schedule, trainer)


@dataclass(frozen=True, kw_only=True)
class PlainSettings(AdaptSettings):
    method = "plain"


def test_a_new_method_gives_a_run_like_any_other(monkeypatch, target, weights):
    monkeypatch.setitem(sys.modules, "bbda.methods.plain", SimpleNamespace(train=train))
    monkeypatch.setitem(SETTINGS_BY_METHOD, "plain", PlainSettings)
    model = {"backbone": "small-cnn", "image_size": scenes.SIDE, "weights": weights}
    run = bbda.adapt("plain", scenes.classify, target, "run", **model)

    assert run.record["method"] == "plain"
    assert bbda.evaluate(run).to_dict()["accuracy"] > 0.9
    assert bbda.predict(run, target).labels == run.predictions.labels
