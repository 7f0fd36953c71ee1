"""The training schedule of each method, recipe and regime. Nothing here knows a data set."""

from dataclasses import replace
from typing import TypeVar

from bbda.methods.target import Regime
from bbda.settings.training import TrainingSettings
from bbda.training.schedule import Schedule

SettingsType = TypeVar("SettingsType", bound=TrainingSettings)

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

_SCHEDULES: dict[tuple[str, str], dict[Regime, Schedule]] = {
    ("iterlnl", "paper"): {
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
    ("universal", "paper"): {
        "head": replace(_PAPER_UNIVERSAL, most_steps=20_000),
        "fine-tune": _PAPER_UNIVERSAL,
        "scratch": replace(_PAPER_UNIVERSAL, backbone_rate_share=1, augmentation="none"),
    },
    ("iterlnl", "default"): {
        "head": replace(_HEAD, rounds=2),
        "fine-tune": _FINE_TUNE,
        "scratch": replace(_SCRATCH, rounds=3),
    },
    ("universal", "default"): {
        "head": replace(_HEAD, learning_rate=3e-3, least_steps=500),
        "fine-tune": _FINE_TUNE,
        "scratch": _SCRATCH,
    },
    ("supervised", "default"): {"head": _HEAD, "fine-tune": _FINE_TUNE, "scratch": _SCRATCH},
}


def schedule_for(method: str, recipe: str, regime: Regime, settings: TrainingSettings) -> Schedule:
    """The recipe's schedule, with whatever the user has set."""
    schedule = _SCHEDULES[method, recipe][regime]
    if settings.epochs is not None:
        schedule = replace(schedule, epochs=settings.epochs, least_steps=1, most_steps=10**9)
    return replace(
        schedule,
        batch_size=settings.batch_size or schedule.batch_size,
        learning_rate=settings.learning_rate or schedule.learning_rate,
        rounds=getattr(settings, "rounds", None) or schedule.rounds,
    )


def with_recipe_schedule(settings: SettingsType) -> SettingsType:
    """For the head training before fine-tuning, to which the user's schedule does not apply."""
    return replace(settings, epochs=None, batch_size=None, learning_rate=None)
