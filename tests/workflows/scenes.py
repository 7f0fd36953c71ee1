"""A tiny task that is easy to learn, a black box for it, and ways to read what a run wrote."""

import csv
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from bbda.models.encoder import create_encoder

SIDE = 16
CLASSES = ("across", "down", "ring")
PRIVATE = "slant"
"""A pattern that the black box has no class for."""

METHODS = ("iterlnl", "universal")
SMALL_CNN = ("--backbone", "small-cnn", "--image-size", SIDE)

_Y, _X = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2
_PATTERNS = {
    "across": abs(_Y) < 2,
    "down": abs(_X) < 2,
    "ring": np.maximum(abs(_X), abs(_Y)) > 6,
    PRIVATE: abs(abs(_X) - abs(_Y)) < 1.5,
}
_COLOURS = {"across": (1, 0, 0), "down": (0, 1, 0), "ring": (0, 0, 1), PRIVATE: (0.6, 0.6, 0.6)}


def scene(name, seed=0):
    random = np.random.default_rng([seed, list(_PATTERNS).index(name)])
    pixels = 200 * _PATTERNS[name][..., None] * np.array(_COLOURS[name])
    return Image.fromarray((pixels + random.integers(0, 40, pixels.shape)).astype(np.uint8))


def write_scenes(folder, each=8, classes=CLASSES):
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for seed in range(each):
            scene(name, seed).save(folder / name / f"{seed}.png")
    return folder


def classify(image):
    """The black box: sure of a pattern in its class's colour, and at a loss about a grey one."""
    if isinstance(image, bytes):
        image = Image.open(io.BytesIO(image))
    pixels = np.asarray(image.convert("RGB"), float)
    brightness = pixels.mean(axis=(0, 1)) + 1
    weights = (brightness / brightness.max()) ** 4
    return dict(zip(CLASSES, (weights / weights.sum()).tolist(), strict=True))


def as_reply(scores):
    return [{"label": name, "score": score} for name, score in scores.items()]


def answer(request):
    """`classify` behind a loopback server, in the Hugging Face form."""
    return as_reply(classify(request.body))


def write_weights(file):
    """Random weights that make the small CNN count as pretrained, with no download."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        encoder = create_encoder("small-cnn", image_size=SIDE).train()
        pixels = np.stack([scene(name, seed) for name in _PATTERNS for seed in range(4)])
        for _ in range(50):  # settles the batch statistics
            encoder(torch.from_numpy(pixels))
    save_file(encoder.network.state_dict(), file)
    return file


def write_rows(file, rows):
    with Path(file).open("w", newline="", encoding="utf-8") as text:
        csv.writer(text).writerows(rows)
    return file


def paths_in(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*.png"))


def write_answers(file, folder):
    rows = [[path, *classify(Image.open(folder / path)).values()] for path in paths_in(folder)]
    return write_rows(file, [["path", *CLASSES], *rows])


def read_rows(file):
    with Path(file).open(newline="", encoding="utf-8") as text:
        return list(csv.DictReader(text))


def labels_of(run="run"):
    return {row["path"]: row["label"] for row in read_rows(Path(run, "predictions.csv"))}


def table_of(run="run"):
    return Path(run, "predictions.csv").read_text(encoding="utf-8")


def accuracy(labels):
    """Against the class folders, where the private pattern should be called unknown."""
    truths = [path.partition("/")[0].replace(PRIVATE, "unknown") for path in labels]
    return np.mean(np.array(truths) == np.array(list(labels.values())))


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def assert_refused(outcome, *phrases, exit_code=2):
    assert (outcome.exit_code, outcome.stdout) == (exit_code, ""), outcome.stderr
    for phrase in phrases:
        assert phrase in outcome.stderr, outcome.stderr
