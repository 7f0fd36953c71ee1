"""The manual against the product."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

import bbda
from bbda.shipping.server import serving
from bbda_cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def write_colours(folder, seed):
    random = np.random.default_rng(seed)
    for channel, name in enumerate(["red", "green", "blue"]):
        (folder / name).mkdir(parents=True)
        for index in range(12):
            pixels = random.integers(0, 100, (16, 16, 3)) + 150 * np.eye(3, dtype=int)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")


def test_the_readme_commands_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["labelled", "photos", "new-photos"]):
        write_colours(tmp_path / name, seed)
    source = bbda.train_source("labelled", "source", backbone="small-cnn", image_size=16, epochs=20)
    # A network that needs no download.
    Path("bbda.toml").write_text('backbone = "small-cnn"\nimage-size = 16\nepochs = 20\n')
    blocks = "".join(PAGES[0].read_text(encoding="utf-8").split("```")[1::2])
    commands = re.findall(r"^(?:\$ )?bbda (.*)", blocks, re.MULTILINE)
    assert len(commands) >= 5
    with serving(source) as url:
        for command in commands:
            arguments = shlex.split(command.replace("$URL", url), comments=True)
            outcome = cli(*arguments)
            assert outcome.exit_code == 0, (command, outcome.stderr)
    assert len(Path("labels.csv").read_text().splitlines()) == 37


def test_the_demo_gains_ten_points(cli):
    scores = cli("demo", "--json").json
    assert scores["accuracy"] >= scores["source"]["accuracy"] + 0.1
    assert scores["h_score"] is None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles
            ]


def test_every_option_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    commands = [*typer.main.get_command(app).commands.values()]
    commands += [child for group in commands for child in getattr(group, "commands", {}).values()]
    spellings = {
        (*option.opts, *option.secondary_opts) for command in commands for option in command.params
    }
    options = [names for names in spellings if names[0].startswith("--")]
    assert not [names for names in options if not any(name in manual for name in names)]
