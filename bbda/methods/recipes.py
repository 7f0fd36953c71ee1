"""The recipes: every choice in which bbda's default differs from the papers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from bbda.methods.target import Regime
from bbda.settings.training import TrainingSettings
from bbda.training.schedule import Schedule

SettingsType = TypeVar("SettingsType", bound=TrainingSettings)

_PAPER_RHO = 0.5


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Methods and workflows read these choices, and never ask which recipe they are in."""

    schedules: Mapping[Regime, Schedule]
    method_schedules: Mapping[str, Mapping[Regime, Schedule]]
    """Where a method departs from `schedules`."""
    uses_label_model: bool
    """Otherwise the method gets the black box's answers as they are."""
    sample_size: int | None
    """The most images to train on, unless the user says otherwise. None is all."""
    trains_head_first: bool
    """Before fine-tuning, so that a random head's gradients do not damage the backbone."""
    trusts_confidence: bool
    """Take the beliefs' confidence at its word: it caps IterLNL's noise rate, and the model's
    scores are scaled to match it."""
    soft_target_power: float | None
    """IterLNL trains on the beliefs raised to this power; with None, on their top classes. Flat
    beliefs would teach a head little beside the few sure ones, such as given labels."""
    selects_in_own_pass: bool
    """IterLNL picks the small losses in an extra pass, without dropout or batch statistics."""
    levels_classes_in_batch: bool
    """UB²DA divides each class's targets by the square root of their sum over the batch."""
    starts_classifier_at_unit_length: bool
    """Under SGD, the true rate of UB²DA's cosine classifier depends on its weights' length."""
    largest_rho_share: float
    """The most that UB²DA's ρ may be, as a share of the entropy threshold log(K) / 2."""

    def schedule(self, method: str, regime: Regime, settings: TrainingSettings) -> Schedule:
        """The recipe's schedule, with whatever the user has set."""
        schedule = self.method_schedules.get(method, {}).get(regime, self.schedules[regime])
        if settings.epochs is not None:
            schedule = replace(schedule, epochs=settings.epochs, least_steps=1, most_steps=10**9)
        return replace(
            schedule,
            batch_size=settings.batch_size or schedule.batch_size,
            learning_rate=settings.learning_rate or schedule.learning_rate,
            rounds=getattr(settings, "rounds", None) or schedule.rounds,
        )

    def rho(self, threshold: float) -> float:
        """ρ of UB²DA's eq. 6: the margin on each side of the entropy `threshold`."""
        return min(_PAPER_RHO, self.largest_rho_share * threshold)


_PAPERS = Schedule(
    optimiser="sgd",
    learning_rate=0.01,
    backbone_rate_share=0.1,
    weight_decay=5e-4,
    decay="inverse",
    batch_size=64,
    epochs=31,
    rounds=10,
    augmentation="photo",
)
_PAPER_UNIVERSAL = replace(_PAPERS, batch_size=128, epochs=100, rounds=1, augmentation="shift")

_HEAD = Schedule(
    optimiser="adamw",
    learning_rate=0.01,
    weight_decay=0.01,
    decay="cosine",
    batch_size=128,
    epochs=20,
    least_steps=300,
    most_steps=3000,
    rounds=1,
)
_FINE_TUNE = Schedule(
    optimiser="adamw",
    learning_rate=1e-3,
    backbone_rate_share=0.01,
    weight_decay=0.01,
    decay="cosine",
    batch_size=32,
    epochs=3,
    least_steps=100,
    rounds=1,
    augmentation="photo",
)
_SCRATCH = Schedule(
    optimiser="adamw",
    learning_rate=3e-3,
    weight_decay=0.05,
    decay="cosine",
    batch_size=128,
    epochs=20,
    least_steps=200,
    most_steps=3000,
    rounds=1,
    augmentation="glyph",
)

PAPER = Recipe(
    schedules={
        "head": replace(_PAPERS, most_steps=5000),
        "fine-tune": _PAPERS,
        "scratch": replace(
            _PAPERS,
            rounds=50,
            epochs=41,
            most_steps=5600,
            backbone_rate_share=1,
            augmentation="none",
        ),
    },
    method_schedules={
        "universal": {
            "head": replace(_PAPER_UNIVERSAL, most_steps=20_000),
            "fine-tune": _PAPER_UNIVERSAL,
            "scratch": replace(_PAPER_UNIVERSAL, backbone_rate_share=1, augmentation="none"),
        },
    },
    uses_label_model=False,
    sample_size=None,
    trains_head_first=False,
    trusts_confidence=False,
    soft_target_power=None,
    selects_in_own_pass=True,
    levels_classes_in_batch=True,
    starts_classifier_at_unit_length=True,
    largest_rho_share=math.inf,
)

DEFAULT = Recipe(
    schedules={"head": _HEAD, "fine-tune": _FINE_TUNE, "scratch": _SCRATCH},
    method_schedules={
        "iterlnl": {
            # A faster head fits the beliefs about its own images, at a cost on new ones.
            "head": replace(_HEAD, learning_rate=2e-3),
            "scratch": replace(_SCRATCH, rounds=3),
        },
        "universal": {"head": replace(_HEAD, learning_rate=3e-3, least_steps=500)},
    },
    uses_label_model=True,
    sample_size=100_000,
    trains_head_first=True,
    trusts_confidence=True,
    soft_target_power=3.0,
    selects_in_own_pass=False,
    levels_classes_in_batch=False,
    starts_classifier_at_unit_length=False,
    largest_rho_share=1 / 3,  # with the paper's ρ, both bands of eq. 6 are empty for two classes
)

RECIPES = {"default": DEFAULT, "paper": PAPER}


def with_recipe_schedule(settings: SettingsType) -> SettingsType:
    """For the head training before fine-tuning, to which the user's schedule does not apply."""
    return replace(settings, epochs=None, batch_size=None, learning_rate=None)
