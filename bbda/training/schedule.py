"""How long, how fast and on which batches a student is trained."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bbda.models.augment import Style


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Training in `rounds` rounds; everything else describes one round."""

    optimiser: Literal["sgd", "adamw"]
    learning_rate: float
    backbone_rate_share: float = 1.0
    """The backbone's learning rate over the head's."""
    weight_decay: float
    decay: Literal["inverse", "cosine"]
    batch_size: int
    """Over all ranks."""
    rounds: int
    epochs: float
    least_steps: int = 1
    most_steps: int = 10**9
    augmentation: Style = "none"

    def steps(self, image_count: int) -> int:
        steps = math.ceil(self.epochs * image_count / min(self.batch_size, image_count))
        return min(max(steps, self.least_steps), self.most_steps)

    def learning_rates(self, progress: Tensor) -> Tensor:
        """The head's rate at each `progress`, which runs from 0 to 1."""
        if self.decay == "inverse":  # both papers' rule
            return self.learning_rate / (1 + 10 * progress) ** 0.75
        warm_up = (0.1 + 18 * progress).clamp(max=1)
        return self.learning_rate * warm_up * (1 + torch.cos(math.pi * progress)) / 2


def batches(
    image_count: int, size: int, seed: int, first_step: int, device: torch.device
) -> Iterator[Tensor]:
    """Endless full batches of indices, from `first_step` on.

    They are cut from a stream of shuffled epochs that depends on the seed alone, so resuming needs
    only the step, and no batch is short. `size` may exceed `image_count`.
    """
    # Many epochs of a small set are drawn at once, to keep copies to the device rare.
    epochs = max(1, 256 * size // image_count)
    per_draw = epochs * image_count // size
    first_draw, skipped = divmod(first_step, per_draw)
    for draw in count(first_draw):
        ordered = np.tile(np.arange(image_count), (epochs, 1))
        order = np.random.default_rng([seed, draw]).permuted(ordered, axis=1).ravel()
        yield from torch.from_numpy(order[: per_draw * size]).view(-1, size)[skipped:].to(device)
        skipped = 0
