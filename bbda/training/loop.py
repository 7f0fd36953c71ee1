"""The one training loop."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from bbda import progress
from bbda.errors import BbdaError
from bbda.training.checkpoints import Checkpoint
from bbda.training.hardware import tuned_for_steps
from bbda.training.optimiser import Optimiser
from bbda.training.schedule import Schedule, batches
from bbda.training.steps import Objective, make_step
from bbda.training.world import World

_POINTS_A_CURVE = 20
_MOST_STEPS_BETWEEN_CHECKS = 200


class Trainer:
    """Runs the stages of one training, such as IterLNL's rounds, and resumes them.

    Attributes:
        first_stage: Earlier stages are already in the checkpoint; callers skip them.
        history: `noise_rates` and `curves`, as run.json keeps them.
    """

    def __init__(self, world: World, seed: int, checkpoint: Checkpoint | None = None) -> None:
        self.world, self.seed, self.checkpoint = world, seed, checkpoint
        self.first_stage = checkpoint.stage if checkpoint else 0
        saved_history = checkpoint.history if checkpoint else None
        self.history: dict[str, Any] = saved_history or {"noise_rates": [], "curves": {}}

    def begin(self, stage: int) -> None:
        """Seed the stage's initial weights, views and dropout."""
        torch.manual_seed(self._seed_of(stage))

    def fit(self, objective: Objective, schedule: Schedule, stage: int, description: str) -> None:
        world, student = self.world, objective.student
        objective.to(world.device).train()
        if world.size > 1:
            objective.load_state_dict(world.broadcast(objective.state_dict()))
        backbone, head = student.trained
        optimiser = Optimiser(schedule, backbone, [*head, *objective.parameters(recurse=False)])
        state = nn.ModuleDict({"objective": objective, "optimiser": optimiser})
        done = 0
        if self.checkpoint and self.checkpoint.step and stage == self.checkpoint.stage:
            self.checkpoint.restore(state)
            done = self.checkpoint.step

        steps = schedule.steps(student.image_count)
        fractions = torch.arange(steps, device=world.device) / steps
        clocks = torch.stack([fractions, schedule.learning_rates(fractions)], dim=1)
        # Batch normalisation needs two images on each rank.
        per_rank = max(2, math.ceil(min(schedule.batch_size, student.image_count) / world.size))
        stream = batches(
            student.image_count,
            per_rank * world.size,
            self._seed_of(stage),
            done,
            student.index_device,
        )
        step = make_step(objective, optimiser, world)
        interval = min(math.ceil(steps / _POINTS_A_CURVE), _MOST_STEPS_BETWEEN_CHECKS)
        totals = torch.zeros(len(objective.curves), device=world.device)
        tuning = tuned_for_steps(world.device) if backbone else nullcontext()
        # Students turn autograd on where they need it.
        with progress.track(description, steps - done) as advance, tuning, torch.no_grad():
            for start in range(done, steps, interval):
                span = clocks[start : start + interval]
                totals.zero_()
                for clock in span:
                    indices = world.share(next(stream))
                    fetched = student.fetch(indices)
                    totals += step(indices.to(world.device, non_blocking=True), fetched, clock)
                    advance(1)
                self._record(objective, world.add_up(totals) / (len(span) * world.size))
                if self.checkpoint:
                    self.checkpoint.save_if_due(state, stage, start + len(span), self.history)
        objective.eval()

    def _record(self, objective: Objective, means: torch.Tensor) -> None:
        """The loop's only synchronisation, once in many steps."""
        values = means.tolist()
        if not all(map(math.isfinite, values)):
            raise BbdaError("The loss diverged. Repeat the command with a lower --learning-rate.")
        for name, value in zip(objective.curves, values, strict=True):
            self.history["curves"].setdefault(name, []).append(round(value, 5))

    def _seed_of(self, stage: int) -> int:
        return self.seed * 10_007 + stage
