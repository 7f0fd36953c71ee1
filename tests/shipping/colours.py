"""The classes of the shipping tests, and a black box that knows all but the last."""

import numpy as np

COLOURS = {
    "red": (220, 30, 30),
    "green: leaf": (30, 220, 30),
    "blue, é": (30, 30, 220),
    "yellow": (220, 220, 30),
    "cyan": (30, 220, 220),
    "magenta": (220, 30, 220),
    "grey": (125, 125, 125),
}
CLASSES = list(COLOURS)[:-1]


def guess_colour(image):
    mean = np.asarray(image).mean(axis=(0, 1))
    closeness = np.exp([-np.linalg.norm(mean - COLOURS[name]) / 40 for name in CLASSES])
    return dict(zip(CLASSES, (closeness / closeness.sum()).tolist(), strict=True))
