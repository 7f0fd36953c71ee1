"""UB²DA: regularised self-training with unknown classes (Deng et al., 2021)."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from bbda.methods.evidence import Evidence
from bbda.methods.recipes import schedule_for
from bbda.methods.search import k_means
from bbda.methods.target import Target
from bbda.methods.unknowns import separate
from bbda.models.heads import COSINE_TEMPERATURE, unit_rows
from bbda.ops import prototype_loss
from bbda.settings.adaptation import UniversalSettings
from bbda.training.loop import Trainer
from bbda.training.steps import Objective
from bbda.training.students import Student
from bbda.training.world import World

UNKNOWN_THRESHOLD = 0.5
"""Eq. 1, on the entropy over log(K)."""

_PAPER_RHO = 0.5
_PROJECTED_SIZE = 128
_HIDDEN_SIZE = 128


class RegularisedSelfTraining(Objective):
    """Eq. 10, with α falling from 1 to 0 and, as in the authors' code, also weighting eq. 9."""

    curves = ("distillation", "self-training", "regulariser")
    targets: Tensor

    def __init__(
        self,
        student: Student,
        targets: Tensor,
        prototypes: Tensor,
        settings: UniversalSettings,
        world: World,
    ) -> None:
        """`targets` (n, K) are distilled; a row of zeros is an image without one."""
        super().__init__()
        self.student, self.settings, self.world = student, settings, world
        self.register_buffer("targets", targets.clone())
        self.prototypes = nn.Parameter(prototypes, requires_grad=settings.regulariser)
        self._middle = math.log(targets.shape[1]) / 2
        # With the paper's ρ, both bands of eq. 6 are empty for two classes.
        fitting = _PAPER_RHO if settings.recipe == "paper" else min(_PAPER_RHO, self._middle / 3)
        self._rho = fitting if settings.rho is None else settings.rho

    def forward(self, indices: Tensor, view: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        settings = self.settings
        features, logits = self.student(view)
        log_probabilities = logits.log_softmax(dim=1)
        off = progress.new_zeros(())
        terms = torch.stack(
            [
                self._distillation(indices, log_probabilities) if settings.distillation else off,
                self._self_training(log_probabilities) if settings.self_training else off,
                self._regulariser(features) if settings.regulariser else off,
            ]
        )
        alpha = 1 - progress
        return terms.dot(torch.stack([alpha, progress, alpha * settings.beta])), terms.detach()

    def _distillation(self, indices: Tensor, log_probabilities: Tensor) -> Tensor:
        """Eq. 4."""
        targets = self.targets.index_select(0, indices)
        if self.settings.recipe == "paper":  # the authors level the classes within the batch
            targets = targets * (self.world.add_up(targets.sum(dim=0)) + 1e-12).rsqrt()
            targets = targets / (targets.sum(dim=1, keepdim=True) + 1e-12)
        return log_probabilities.flatten().dot(targets.flatten() / -len(targets))

    def _self_training(self, log_probabilities: Tensor) -> Tensor:
        """Eqs. 5 and 6, each band averaged by itself so that the larger does not drown the other."""
        negative_entropies = (log_probabilities.exp() * log_probabilities).sum(dim=1)
        beyond = negative_entropies.detach() + self._middle  # positive where confident
        bands = torch.stack([beyond > self._rho, beyond < -self._rho]).float()
        sizes = self.world.add_up(bands.sum(dim=1, keepdim=True)).clamp_(min=1) / self.world.size
        confident, uncertain = bands / sizes
        return negative_entropies.dot(uncertain - confident)

    def _regulariser(self, features: Tensor) -> Tensor:
        """Eqs. 7 to 9."""
        across = self.world.add_up if self.world.size > 1 else None
        cosines = features @ unit_rows(self.prototypes).T
        return prototype_loss(cosines, COSINE_TEMPERATURE, sum_across_ranks=across)


def train(
    target: Target, evidence: Evidence, settings: UniversalSettings, trainer: Trainer
) -> Student:
    is_paper = settings.recipe == "paper"
    schedule = schedule_for(settings.method, settings.recipe, target.regime, settings)
    if not is_paper and target.regime == "fine-tune":
        for_head = replace(settings, epochs=None, batch_size=None, learning_rate=None)
        found = train(target.frozen(), evidence, for_head, Trainer(trainer.world, trainer.seed))
        head, targets = found.head, found.survey()[1].softmax(dim=1)
        trainer.begin(0)
    else:
        targets = (
            evidence.given if is_paper else separate(target.features, evidence, settings.without)
        )
        trainer.begin(0)
        # The regulariser shapes features, so frozen ones get an adapter that it can train.
        is_frozen = target.regime == "head"
        head = target.new_head(
            projected_size=_PROJECTED_SIZE if is_frozen else None,
            hidden_size=_HIDDEN_SIZE if is_frozen else None,
            is_cosine=True,
        )
    student = target.student(head, schedule)
    count = min(settings.prototypes, student.image_count)
    prototypes, _ = k_means(student.survey()[0], count, settings.seed)
    objective = RegularisedSelfTraining(student, targets, prototypes, settings, trainer.world)
    trainer.fit(objective, schedule, 0, "Training")
    return student
