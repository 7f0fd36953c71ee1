"""One file for each method, and the recipes."""

from collections.abc import Callable
from importlib import import_module

from bbda.training.students import Student


def training_of(method: str) -> Callable[..., Student]:
    """The function `train` in the file that is named after `method`.

    It takes a target, its supervision, the method's settings, a recipe and a trainer.
    """
    return import_module(f"bbda.methods.{method}").train
