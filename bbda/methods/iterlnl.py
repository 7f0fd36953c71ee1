"""IterLNL: iterative learning with noisy labels (Algorithm 1 of arXiv:2101.02839)."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from bbda.methods.evidence import Evidence, sharpness_for
from bbda.methods.graph import Neighbourhoods
from bbda.methods.recipes import schedule_for, with_recipe_schedule
from bbda.methods.refinement import Refiner
from bbda.methods.supervised import cross_entropy, one_hot
from bbda.methods.target import Target
from bbda.ops import select_and_push
from bbda.predictions import UNLABELLED
from bbda.settings.adaptation import IterLNLSettings
from bbda.training.loop import Trainer
from bbda.training.steps import Objective
from bbda.training.students import Student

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
    beliefs: Tensor | None
    """Soft targets, which the default recipe trains on in place of the bare labels."""
    noise_rate: Tensor
    buffers_by_class: Tensor
    cursors: Tensor

    def __init__(
        self,
        student: Student,
        beliefs: Tensor,
        noise_rate: float,
        settings: IterLNLSettings,
    ) -> None:
        """`beliefs` (n, K) give the noisy labels; a row of zeros is an image without one."""
        super().__init__()
        self.student, self.settings = student, settings
        confidence, labels = beliefs.max(dim=1)
        labels = labels.masked_fill(confidence == 0, UNLABELLED)
        is_paper = settings.recipe == "paper"
        self._scores_apart = is_paper and student.encoder is not None
        self.register_buffer("labels", labels)
        self.register_buffer("beliefs", None if is_paper else beliefs.clone())
        self.register_buffer("noise_rate", torch.tensor(noise_rate))
        shape = (beliefs.shape[1], settings.buffer_length)
        self.register_buffer("buffers_by_class", torch.full(shape, torch.inf))
        self.register_buffer("cursors", torch.zeros(shape[0], dtype=torch.int32))

    def gradients(
        self, indices: Tensor, view: Tensor, progress: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        student, world = self.student, self.student.world
        labels = self.labels.index_select(0, indices)
        if self.beliefs is None:
            targets = one_hot(labels, len(self.cursors))
        else:
            targets = self.beliefs.index_select(0, indices)
        # The authors select by a pass of its own, without dropout or batch statistics.
        scores = cross_entropy(student.infer(view)[1], targets)[0] if self._scores_apart else None
        _, logits, backward = student.learn(view)
        losses, slopes = cross_entropy(logits, targets)

        ramp = progress.clamp(max=self.settings.ramp_share)
        keep_rate = 1 - ramp.mul_(self.noise_rate).div_(self.settings.ramp_share)  # eq. 6
        scores = world.gather(losses if scores is None else scores)
        kept = self._select(scores, world.gather(labels), keep_rate).float()
        # A mask in place of indexing keeps shapes fixed; a step that keeps nothing has no loss.
        count = kept.sum()
        weights = world.share(kept.div_(count.clamp(min=1))).mul_(world.size)
        diagnostics = torch.stack([losses.dot(weights), count.div_(len(kept))])
        return backward(slopes.mul_(weights.unsqueeze(1)), None), diagnostics

    def _select(self, losses: Tensor, labels: Tensor, keep_rate: Tensor) -> Tensor:
        if self.settings.category_wise:
            state = self.buffers_by_class, self.cursors
            return select_and_push(losses, labels, *state, keep_rate, check_labels=False)
        has_label = labels != UNLABELLED
        ranks = losses.masked_fill(~has_label, torch.inf).argsort(stable=True).argsort()
        return has_label & (ranks < keep_rate * has_label.sum())


def train(
    target: Target,
    evidence: Evidence,
    settings: IterLNLSettings,
    trainer: Trainer,
    validation: Tensor | None = None,
) -> Student:
    """Algorithm 1. `validation` (n,) holds the labels of the "with Val" variant, or UNLABELLED."""
    is_paper = settings.recipe == "paper"
    schedule = schedule_for(settings.method, settings.recipe, target.regime, settings)
    first_head = refiner = None
    if is_paper:
        beliefs = evidence.given
    elif target.regime == "fine-tune":
        for_head = replace(with_recipe_schedule(settings), rounds=None)
        head_trainer = Trainer(trainer.world, trainer.seed)
        found = train(target.frozen(), evidence, for_head, head_trainer, validation)
        first_head, beliefs = found.head, (found.survey()[1] * found.head.sharpness).softmax(dim=1)
    else:
        refiner = Refiner(target.features, evidence, settings.without)
        beliefs = refiner.refine()

    for stage in range(trainer.first_stage, schedule.rounds):
        trainer.begin(stage)
        head = copy.deepcopy(first_head) or target.new_head(
            projected_size=_PROJECTED_SIZE if target.regime == "head" else None
        )
        student = target.student(head, schedule)
        is_unscored = is_paper and stage == 0 and evidence.label_only
        noise_rate = _noise_rate(beliefs, target, settings, validation, is_unscored)
        objective = SmallLosses(student, beliefs, noise_rate, settings)
        trainer.fit(objective, schedule, stage, f"Round {stage + 1} of {schedule.rounds}")
        trainer.history["noise_rates"].append(round(objective.noise_rate.item(), 5))

        if stage + 1 == schedule.rounds:
            break
        features, logits = student.survey()
        beliefs = logits.softmax(dim=1)  # line 13: the student becomes the next black box
        if not is_paper:
            if refiner is None or student.encoder is not None:  # its features have changed
                refiner = Refiner(features, evidence, settings.without)
            beliefs = refiner.refine(start=beliefs)
    if objective.beliefs is not None:
        # Training on its own labels leaves a student overconfident; the refined beliefs are not.
        wanted = objective.beliefs.amax(dim=1).mean().item()
        head.sharpness.fill_(sharpness_for(student.survey()[1], wanted))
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
    if validation is not None and (is_checked := has_label & (validation != UNLABELLED)).any():
        return (labels != validation)[is_checked].float().mean().item()  # eq. 7
    if is_unscored:  # eq. 8 would call every bare label clean, so its neighbours vouch for it
        graph = Neighbourhoods(target.features[has_label], beliefs.shape[1]).near
        confident_share = graph.agreement(labels[has_label])
    else:
        confident_share = (confidence[has_label] > settings.gamma).float().mean().item()  # eq. 8
    noise_rate = estimate_noise_rate(confident_share, settings.kappa)
    if settings.recipe == "paper":
        return noise_rate
    # Refined beliefs are calibrated, so no more labels are wrong than they themselves expect.
    return min(noise_rate, 1 - confidence.mean().item())
