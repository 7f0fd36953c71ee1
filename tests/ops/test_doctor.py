import json

import torch

from bbda.ops import diagnosis


def test_doctor_checks_both_operators_on_every_device_in_use(cli):
    report = cli("doctor", "--json").json
    devices = {"cpu", "cuda"} if torch.cuda.is_available() else {"cpu"}
    assert report["passed"]
    assert {torch.device(check["device"]).type for check in report["checks"]} == devices
    assert len(report["checks"]) == 2 * len(devices)


def test_doctor_shows_the_build(cli):
    outcome = cli("doctor", "--device", "cpu")
    assert outcome.exit_code == 0
    assert diagnosis.describe_build()["built_with"] in outcome.stdout
    assert outcome.stdout.count("ok on cpu") == 2


def test_doctor_fails_when_the_kernels_are_wrong(cli, monkeypatch):
    sound = diagnosis.prototype_loss
    monkeypatch.setattr(diagnosis, "prototype_loss", lambda *given: sound(*given) * 1.001)
    monkeypatch.setattr(diagnosis, "select_and_push", lambda losses, *_: losses < 0.5)
    outcome = cli("doctor", "--json")
    assert outcome.exit_code == 2
    assert not any(check["passed"] for check in json.loads(outcome.stdout)["checks"])
    assert "failed its check" in outcome.stderr
