"""Run folders with chosen predictions, so that tests know every right answer."""

import hashlib

import numpy as np
from PIL import Image

from bbda.evaluation.checks import label_free_checks
from bbda.predictions import Predictions
from bbda.runs import open_run, write_details, write_record

CLASSES = ("back_pack", "bike", "mug")


def predictions_of(labels, classes=CLASSES, *, universal=False, paths=None):
    """Label `len(classes)` is unknown, with the score 0.8; label -1 is unanswered."""
    labels = np.array(labels)
    is_unknown = labels == len(classes)
    return Predictions(
        paths or [f"{row}.png" for row in range(len(labels))],
        list(classes),
        np.where(is_unknown, 0, labels),
        np.linspace(0.6, 1, len(labels), dtype=np.float32),
        np.where(is_unknown, 0.8, 0.2).astype(np.float32),
        0.5 if universal else None,
    )


def features_of(groups):
    """One tight clump for each group."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(max(groups) + 1, 16))
    return centres[groups] + 0.1 * random.normal(size=(len(groups), 16))


def make_run(
    folder, truth, adapted, source, classes=CLASSES, *, universal=False, paths=None, files=True
):
    """By default image i is `<true class>/<i>.png`; truths past the classes are `other<n>`."""
    names = [classes[label] if label < len(classes) else f"other{label}" for label in truth]
    paths = paths or [f"{name}/{row:04}.png" for row, name in enumerate(names)]
    target = folder / ("images" if files else "embeddings.npz")
    digests = [f"{row:064x}" for row in range(len(paths))]
    for row, path in enumerate(paths if files else ()):
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (24, 16), (row % 256, row // 256, 200)).save(target / path)
        digests[row] = hashlib.sha256((target / path).read_bytes()).hexdigest()
    both = [predictions_of(x, classes, universal=universal, paths=paths) for x in (adapted, source)]
    features = features_of(np.array(truth))
    write_details(folder / "run", *both, digests, features)
    record = {
        "finished": True,
        "finished_at": "2027-01-01T00:00:00+00:00",
        "method": "universal" if universal else "iterlnl",
        "settings": {},
        "classes": list(classes),
        "unknown_threshold": both[0].unknown_threshold,
        "backbone": "small-cnn" if files else None,
        "target_dir": str(target),
        "sources": [{"name": "answers.csv"}],
        "counts": {"skipped": 0},
        "checks": label_free_checks(*both, features),
        "history": {"noise_rates": [0.3, 0.1], "curves": {"loss": [2.0, None, 0.5, 0.4]}},
    }
    write_record(folder / "run", record)
    return open_run(folder / "run")


def improved_run(folder, classes=CLASSES, **options):
    """300 images: the source is wrong on 100 and the adapted model on 15 others."""
    rows = np.arange(300)
    truth = (rows // 3) % len(classes)
    wrong = (truth + 1) % len(classes)
    adapted, source = np.where(rows % 21 == 1, wrong, truth), np.where(rows % 3, truth, wrong)
    return make_run(folder, truth, adapted, source, classes, **options)


def write_labels(file, paths):
    """Label each path with its folder."""
    file.write_text("\n".join(["path,label", *(f"{path},{path.split('/')[0]}" for path in paths)]))
    return file
