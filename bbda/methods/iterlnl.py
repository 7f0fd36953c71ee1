"""IterLNL: iterative learning with noisy labels (Algorithm 1 of Zhang et al., 2021)."""

import copy
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from bbda.methods.evidence import Evidence, sharpness_for
from bbda.methods.graph import Neighbourhoods
from bbda.methods.recipes import schedule_for
from bbda.methods.refinement import refine
from bbda.methods.target import Target
from bbda.ops import select_and_push
from bbda.settings.adaptation import IterLNLSettings
from bbda.training.loop import Trainer
from bbda.training.steps import Objective
from bbda.training.students import Student
from bbda.training.world import World

NO_LABEL = -1
_PROJECTED_SIZE = 256


def estimate_noise_rate(confident_share: float, kappa: float) -> float:
    """Eqs. 9 and 10: ε from ρ', pulled towards one half, since confidence overstates both ends."""
    if confident_share < 0.5:
        return 1 - 0.5 * (2 * confident_share) ** (1 / kappa)
    return 0.5 * (2 - 2 * confident_share) ** (1 / kappa)


class SmallLosses(Objective):
    """Cross entropy on the samples whose loss is small for their class (eqs. 6 and 11)."""

    curves = ("loss", "kept share")
    labels: Tensor
    targets: Tensor
    noise_rate: Tensor
    buffers_by_class: Tensor
    cursors: Tensor

    def __init__(
        self,
        student: Student,
        beliefs: Tensor,
        noise_rate: float,
        settings: IterLNLSettings,
        world: World,
    ) -> None:
        """`beliefs` (n, K) give the noisy labels; a row of zeros is an image without one."""
        super().__init__()
        self.student, self.settings, self.world = student, settings, world
        confidence, labels = beliefs.max(dim=1)
        labels = labels.masked_fill(confidence == 0, NO_LABEL)
        is_paper = settings.recipe == "paper"
        self._scores_apart = is_paper and student.encoder is not None
        self.register_buffer("labels", labels)
        self.register_buffer("targets", labels.clone() if is_paper else beliefs.clone())
        self.register_buffer("noise_rate", torch.tensor(noise_rate))
        shape = (beliefs.shape[1], settings.buffer_length)
        self.register_buffer("buffers_by_class", torch.full(shape, torch.inf))
        self.register_buffer("cursors", torch.zeros(shape[0], dtype=torch.int32))

    def forward(self, indices: Tensor, view: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        labels, targets = (
            self.labels.index_select(0, indices),
            self.targets.index_select(0, indices),
        )
        if self._scores_apart:  # the authors select by a pass without dropout or batch statistics
            with torch.no_grad():
                scores = self._losses(self.student.eval(), view, targets)
            self.student.train()
        losses = self._losses(self.student, view, targets)
        scores = scores if self._scores_apart else losses.detach()

        ramp = (progress / self.settings.ramp_share).clamp_(max=1)
        keep_rate = 1 - ramp.mul_(self.noise_rate)  # eq. 6
        kept = self._select(self.world.gather(scores), self.world.gather(labels), keep_rate).float()
        # A mask in place of indexing keeps shapes fixed; a step that keeps nothing has no loss.
        share = kept.mean()
        loss = losses.dot(self.world.share(kept) / (share * len(losses)).clamp_(min=1e-6))
        return loss, torch.stack([loss.detach(), share])

    def _select(self, losses: Tensor, labels: Tensor, keep_rate: Tensor) -> Tensor:
        if self.settings.category_wise:
            state = self.buffers_by_class, self.cursors
            return select_and_push(losses, labels, *state, keep_rate, check_labels=False)
        has_label = labels != NO_LABEL
        ranks = losses.masked_fill(~has_label, torch.inf).argsort(stable=True).argsort()
        return has_label & (ranks < keep_rate * has_label.sum())

    @staticmethod
    def _losses(student: Student, view: Tensor, targets: Tensor) -> Tensor:
        ignored = -100 if targets.is_floating_point() else NO_LABEL
        return functional.cross_entropy(
            student(view)[1], targets, reduction="none", ignore_index=ignored
        )


def train(
    target: Target,
    evidence: Evidence,
    settings: IterLNLSettings,
    trainer: Trainer,
    validation: Tensor | None = None,
) -> Student:
    """Algorithm 1. `validation` (n,) holds the labels of the "with Val" variant, or NO_LABEL."""
    is_paper = settings.recipe == "paper"
    schedule = schedule_for(settings.method, settings.recipe, target.regime, settings)
    first_head = None
    if is_paper:
        beliefs = evidence.given
    elif target.regime == "fine-tune":
        for_head = replace(settings, rounds=None, epochs=None, batch_size=None, learning_rate=None)
        head_trainer = Trainer(trainer.world, trainer.seed)
        found = train(target.frozen(), evidence, for_head, head_trainer, validation)
        first_head, beliefs = found.head, (found.survey()[1] * found.head.sharpness).softmax(dim=1)
    else:
        without = {*settings.without, *(["centroids"] if target.regime == "scratch" else [])}
        beliefs = refine(target.features, evidence, without)

    for stage in range(trainer.first_stage, schedule.rounds):
        trainer.begin(stage)
        is_projected = not is_paper and target.regime == "head"
        head = copy.deepcopy(first_head) or target.new_head(
            projected_size=_PROJECTED_SIZE if is_projected else None
        )
        student = target.student(head, schedule)
        is_unscored = is_paper and stage == 0 and evidence.label_only
        noise_rate = _noise_rate(beliefs, target, settings, validation, is_unscored)
        objective = SmallLosses(student, beliefs, noise_rate, settings, trainer.world)
        trainer.fit(objective, schedule, stage, f"Round {stage + 1} of {schedule.rounds}")
        trainer.history["noise_rates"].append(round(objective.noise_rate.item(), 5))

        features, logits = student.survey()
        beliefs = logits.softmax(dim=1)  # line 13: the student becomes the next black box
        if not is_paper and stage + 1 < schedule.rounds:
            features = target.features if target.regime == "head" else features
            beliefs = refine(features, evidence, settings.without, start=beliefs)
    if not is_paper:
        # Training on its own labels leaves a student overconfident; the refined beliefs are not.
        head.sharpness.fill_(sharpness_for(logits, objective.targets.amax(dim=1).mean().item()))
    return student


def _noise_rate(
    beliefs: Tensor,
    target: Target,
    settings: IterLNLSettings,
    validation: Tensor | None,
    is_unscored: bool,
) -> float:
    if settings.noise_rate is not None:
        return settings.noise_rate
    confidence, labels = beliefs.max(dim=1)
    has_label = confidence > 0
    if validation is not None and (is_checked := has_label & (validation != NO_LABEL)).any():
        return (labels != validation)[is_checked].float().mean().item()  # eq. 7
    if is_unscored:  # eq. 8 would call every bare label clean, so its neighbours vouch for it
        graph = Neighbourhoods(target.features[has_label], beliefs.shape[1]).near
        confident_share = graph.agreement(labels[has_label])
    else:
        confident_share = (confidence[has_label] > settings.gamma).float().mean().item()  # eq. 8
    kappa = settings.kappa or (2 if settings.recipe == "paper" else 1)
    return estimate_noise_rate(confident_share, kappa)
