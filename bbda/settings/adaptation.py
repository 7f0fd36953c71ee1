"""The options of the two methods. Fields left at None take the recipe's value."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from bbda.errors import InputError
from bbda.settings.base import option
from bbda.settings.querying import QuerySettings
from bbda.settings.training import TrainingSettings

_BUDGET = re.compile(r"(?P<count>[0-9]{1,30})|(?P<percent>[0-9]*\.?[0-9]+) ?%")


PARTS = ("prior", "graph", "centroids", "trust")
"""The parts of the label model, by the names that `without` takes."""


def _teacher_option(default: Any, help: str) -> Any:
    return option(default, help, group="Other teachers")


def _method_option(default: Any, help: str, **limits: float) -> Any:
    return option(default, help, group="The method", **limits)


@dataclass(frozen=True, kw_only=True)
class AdaptSettings(QuerySettings, TrainingSettings):
    method: ClassVar[str]
    finds_unknown: ClassVar[bool] = False

    labels: Path | dict | None = _teacher_option(
        None, "A label file. These labels teach the model, and are never overruled."
    )
    names: bool = _teacher_option(True, "Let the class names teach, through SigLIP, locally.")
    class_shares: Literal["estimate", "even"] | Path | dict = _teacher_option(
        "estimate", "How common each class is: estimate, even, or a file of class,share."
    )
    query_budget: int | str | None = option(
        None, "The most images to send, as 500 or 10%. Default: all.", group="The black box"
    )
    recipe: Literal["default", "paper"] = _method_option("default", "Ours, or the paper's own.")
    without: tuple[str, ...] = _method_option(
        (), f"Leave out a part of the label model: {', '.join(PARTS)}. Repeatable."
    )
    sample_size: int | None = _method_option(
        None,
        "Train on at most this many images; all are labelled. Default: 100,000, or all in the "
        "paper recipe.",
        at_least=2,
    )

    def __post_init__(self) -> None:
        if isinstance(self.class_shares, Mapping) or hasattr(self.class_shares, "to_dict"):
            from bbda.files.class_files import read_class_shares  # --help does not need it

            object.__setattr__(self, "class_shares", read_class_shares(self.class_shares))
        labels = self.labels
        is_table = isinstance(labels, Iterable) and not isinstance(labels, str)
        if is_table:  # its reader checks it
            object.__setattr__(self, "labels", None)
        super().__post_init__()
        if is_table:
            object.__setattr__(self, "labels", labels)
        self.images_to_send(1)
        for name in self.without:
            if name not in PARTS:
                raise InputError(f"--without takes {', '.join(PARTS)}; not {name!r}.")
        if self.recipe == "paper" and self.class_shares != "estimate":
            raise InputError("--class-shares is part of the default recipe, not of the paper's.")

    @property
    def labels_file(self) -> Path | None:
        return self.labels if isinstance(self.labels, Path) else None

    def images_to_send(self, image_count: int) -> int:
        """The query budget as a number of images."""
        if self.query_budget is None:
            return image_count
        match = _BUDGET.fullmatch(str(self.query_budget).strip())
        if (
            not match
            or not float(match[match.lastgroup or 0])
            or float(match["percent"] or 0) > 100
        ):
            raise InputError(
                "--query-budget must be a number of images, such as 500, or a share, such as 10%; "
                f"not {self.query_budget!r}."
            )
        if match["count"]:
            return min(int(match["count"]), image_count)
        return math.floor(float(match["percent"]) * image_count / 100 + 1e-9)


@dataclass(frozen=True, kw_only=True)
class IterLNLSettings(AdaptSettings):
    """IterLNL: the images hold only classes that the source knows."""

    method = "iterlnl"

    rounds: int | None = _method_option(None, "M: rounds of labelling and training.", at_least=1)
    gamma: float = _method_option(
        0.9, "γ, eq. 8: labels above this confidence count as clean.", at_least=0, at_most=1
    )
    kappa: float = _method_option(
        2.0, "κ, eq. 9: 1 turns the rescaling off. The default recipe caps the result.", above=0
    )
    buffer_length: int = _method_option(
        100, "h: the losses remembered for each class.", at_least=1, at_most=10**5
    )
    ramp_share: float = _method_option(
        0.5, "n_k / N, eq. 6: the share of a round over which the keep rate falls.", above=0
    )
    category_wise: bool = _method_option(True, "Select by class (eq. 11), not over the batch.")
    noise_rate: float | None = _method_option(
        None, "A fixed ε in place of the estimate; 0 keeps every label.", at_least=0, at_most=1
    )
    validation_labels: Path | None = _method_option(
        None, "'With Val': a CSV of path,label from which the noise rate alone is measured."
    )


@dataclass(frozen=True, kw_only=True)
class UniversalSettings(AdaptSettings):
    """UB²DA: the images may hold unknown classes too."""

    method = "universal"
    finds_unknown = True

    prototypes: int = _method_option(
        100, "M, eq. 7; at most one for each image.", at_least=1, at_most=10**5
    )
    rho: float | None = _method_option(
        None,
        "ρ, eq. 6: the margin around log(K)/2. Default: 0.5, and less for few classes.",
        at_least=0,
    )
    beta: float = _method_option(1.0, "β, eq. 10: the regulariser's weight.", at_least=0)
    distillation: bool = _method_option(True, "The loss of eq. 4.")
    self_training: bool = _method_option(True, "Entropy separation, eq. 5.")
    regulariser: bool = _method_option(True, "The prototype regulariser, eq. 9.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.distillation or self.self_training or self.regulariser):
            raise InputError("All three loss terms are off. Keep at least one.")


SETTINGS_BY_METHOD = {settings.method: settings for settings in AdaptSettings.__subclasses__()}
"""Each class above makes a command, which trains with the file of its name in bbda/methods."""
