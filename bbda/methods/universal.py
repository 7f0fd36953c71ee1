"""UB²DA: regularised self-training with unknown classes (Deng et al., 2021)."""

import math

import torch
from torch import Tensor, nn

from bbda.methods.evidence import Evidence
from bbda.methods.recipes import schedule_for, with_recipe_schedule
from bbda.methods.search import k_means
from bbda.methods.target import Target
from bbda.methods.unknowns import separate
from bbda.models.heads import COSINE_TEMPERATURE, Head, certainty, unit_rows
from bbda.ops import prototype_loss_and_gradient
from bbda.settings.adaptation import UniversalSettings
from bbda.training.loop import Trainer
from bbda.training.steps import Objective
from bbda.training.students import Student

_PAPER_RHO = 0.5
_NARROW = 128


class RegularisedSelfTraining(Objective):
    """Eq. 10, with α falling from 1 to 0 and, as in the authors' code, also weighting eq. 9."""

    curves = ("distillation", "self-training", "regulariser")
    targets: Tensor
    band_signs: Tensor
    band_edges: Tensor

    def __init__(
        self,
        student: Student,
        targets: Tensor,
        prototypes: Tensor,
        settings: UniversalSettings,
    ) -> None:
        """`targets` (n, K) are distilled; a row of zeros is an image without one."""
        super().__init__()
        self.student, self.settings = student, settings
        self.register_buffer("targets", targets.clone())
        self.prototypes = nn.Parameter(prototypes) if settings.regulariser else prototypes
        middle = math.log(targets.shape[1]) / 2
        # With the paper's ρ, both bands of eq. 6 are empty for two classes.
        fitting = _PAPER_RHO if settings.recipe == "paper" else min(_PAPER_RHO, middle / 3)
        rho = fitting if settings.rho is None else settings.rho
        self.register_buffer("band_signs", torch.tensor([1.0, -1.0]))
        self.register_buffer("band_edges", torch.tensor([middle - rho, -middle - rho]))

    def gradients(
        self, indices: Tensor, view: Tensor, progress: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        settings, alpha = self.settings, 1 - progress
        features, logits, backward = self.student.learn(view)
        log_p = logits.log_softmax(dim=1)
        p = log_p.exp()
        distillation = separation = regulariser = torch.zeros_like(progress)
        by_logits, by_features = torch.zeros_like(p), None
        own: list[Tensor] = []
        if settings.distillation:
            distillation, slopes = self._distillation(indices, p, log_p)
            by_logits.addcmul_(slopes, alpha, value=1 / len(p))
        if settings.self_training:
            separation, slopes = self._self_training(p, log_p)
            by_logits.addcmul_(slopes, progress)
        if settings.regulariser:
            regulariser, by_features, own = self._regulariser(features, alpha * settings.beta)
        diagnostics = torch.stack([distillation, separation, regulariser])
        return backward(by_logits, by_features) + own, diagnostics

    def _distillation(self, indices: Tensor, p: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 4, and each row's gradient by its logits."""
        targets = self.targets.index_select(0, indices)
        if self.settings.recipe == "paper":  # the authors level the classes within the batch
            targets *= (self.student.world.add_up(targets.sum(dim=0)) + 1e-12).rsqrt()
            totals = targets.sum(dim=1, keepdim=True)
            targets /= totals + 1e-12
            p = p * totals.sign()  # an unanswered image teaches nothing here
        return log_p.flatten().dot(targets.flatten()).div_(-len(p)), p - targets

    def _self_training(self, p: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        """Eqs. 5 and 6 and the gradient by the logits. Each band is averaged by itself, so that
        the larger does not drown the other."""
        world = self.student.world
        terms = p * log_p
        negentropy = terms.sum(dim=1, keepdim=True)
        # (B, 2): the confident band, then the uncertain one.
        bands = torch.addcmul(self.band_edges, negentropy, self.band_signs).gt_(0)
        sizes = world.add_up(bands.sum(dim=0)).clamp_(min=1)
        weights = bands.mv(self.band_signs.div(sizes).mul_(-world.size))
        slopes = terms.addcmul_(p, negentropy, value=-1).mul_(weights.unsqueeze(1))
        return negentropy.view(-1).dot(weights), slopes

    def _regulariser(self, features: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Eqs. 7 to 9, and the gradients of `weight` times it by the features and prototypes."""
        world = self.student.world
        prototypes, to_prototypes = unit_rows(self.prototypes)
        loss, slopes = prototype_loss_and_gradient(
            features @ prototypes.T,
            COSINE_TEMPERATURE,
            weight,
            sum_across_ranks=world.add_up if world.size > 1 else None,
        )
        return loss, slopes @ prototypes, world.average([to_prototypes(slopes.T @ features)])


def train(
    target: Target, evidence: Evidence, settings: UniversalSettings, trainer: Trainer
) -> Student:
    if settings.recipe == "paper":
        return _fit(target, evidence.given, settings, trainer)
    targets = separate(target.features, evidence, settings.without, settings.seed)
    head = None
    if target.regime == "fine-tune":
        head_trainer = Trainer(trainer.world, trainer.seed)
        head = _fit(target.frozen(), targets, with_recipe_schedule(settings), head_trainer).head
    student = _fit(target, targets, settings, trainer, head)
    # Entropy separation drives every score to an extreme; the targets kept their doubt.
    reached = (certainty(student.survey()[1].softmax(dim=1)) - 0.5).abs().mean()
    student.head.contrast.copy_(
        ((certainty(targets) - 0.5).abs().mean() / (reached + 1e-6)).clamp(0.1, 1)
    )
    return student


def _fit(
    target: Target,
    targets: Tensor,
    settings: UniversalSettings,
    trainer: Trainer,
    head: Head | None = None,
) -> Student:
    schedule = schedule_for(settings.method, settings.recipe, target.regime, settings)
    trainer.begin(0)
    if head is None and target.regime == "head":
        # The regulariser shapes features, so frozen ones get an adapter that it can train.
        width = _NARROW if target.class_count <= _NARROW // 2 else 2 * _NARROW
        head = target.new_head(projected_size=width, hidden_size=width, is_cosine=True)
    student = target.student(head or target.new_head(is_cosine=True), schedule)
    if settings.recipe == "paper" and student.encoder is not None:
        # Under SGD a cosine classifier's true rate depends on its length. The authors' is 1.
        weight = student.head.classifier.weight.detach()
        weight.copy_(unit_rows(weight)[0])
    count = min(settings.prototypes, student.image_count)
    prototypes, _ = k_means(student.survey()[0], count, settings.seed)
    objective = RegularisedSelfTraining(student, targets, prototypes, settings)
    trainer.fit(objective, schedule, 0, "Training")
    return student
