"""`bbda query`."""

import json

import numpy as np
import pytest

import bbda
from tests.sources.fakes import ask, records


def test_probe_estimate_and_fill(serve, images, cli):
    server = serve()
    command = ("query", "--source-api", server.url, "--target-dir", images.root)
    shown = cli(*command, "--price", 1000, "--rate", 50).stdout
    assert "blue, green, red" in shown and "19 images in 19 calls" in shown
    (facts,) = cli(*command, "--price", 1000, "--rate", 0.01, "--json").json["sources"]
    assert len(server.requests) == len(facts["examples"]) == 5
    estimate = facts["estimate"]
    assert (estimate["calls"], estimate["cost"], estimate["seconds"]) == (19, 19, 1900)

    assert cli(*command, "--all", "--json").json["sources"][0]["estimate"]["calls"] == 0
    assert len(server.requests) == len(images) + 5  # asked again, to check the model
    sent = sum(len(request.body) for request in server.requests[10:])
    assert estimate["bytes"] == pytest.approx(sent, rel=0.1)


@pytest.mark.parametrize("name", ["answers.csv", "answers.jsonl", "answers.json"])
@pytest.mark.parametrize(
    "function",
    [
        records,
        lambda image: [{**best, "label": f"={best['label']}, é"} for best in records(image)[:2]],
        lambda image: "=" + records(image)[0]["label"],
    ],
)
def test_export_stands_in_for_the_black_box(images, tmp_path, name, function):
    live = bbda.query(function, images.root, fill=True, out=tmp_path / name).sources[0].answers
    saved = ask(tmp_path / name, images)
    assert (saved.classes, saved.label_only) == (live.classes, live.label_only)
    np.testing.assert_array_equal(saved.seen, live.seen)
    np.testing.assert_allclose(saved.probabilities(), live.probabilities(), atol=1e-3)
    written = (tmp_path / name).read_text()
    assert not name.endswith("csv") or ",=" not in written.replace('"', "")
    assert not name.endswith("json") or len(json.loads(written)) == len(images.paths)


def test_export_overwrites_nothing_and_sends_nothing_more(serve, images, tmp_path, cli):
    server, out = serve(), tmp_path / "answers.csv"
    command = ("query", "--source-api", server.url, "--target-dir", images.root, "--out", out)
    out.write_text("mine")
    assert (cli(*command).exit_code, out.read_text(), server.requests) == (2, "mine", [])
    assert "lacks 19 images" in cli(*command, "--force").stderr
    assert len(out.read_text().splitlines()) == 1 + len(server.requests) == 6
