"""Teaching a small pretrained network to answer as a large model does.

The small network regresses, by least squares, on three things that the large model says of each
image: its class probabilities, its unknown score and its leading features. The features say much
more about an image than its class does, which matters when there are few images.

The last layer is solved for first, so that fine-tuning does not begin by undoing the pretrained
features (Kumar et al., 2022, "Fine-tuning can distort pretrained features"). Fine-tuning is kept
only if it helps on images that are held back.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn import functional

from bbda.models.augment import MAX_GLYPH_SIZE
from bbda.models.heads import Head, HeadShape
from bbda.models.projection import principal_features
from bbda.models.small_model import SmallEncoder, SmallHead
from bbda.training.loop import Trainer
from bbda.training.schedule import Schedule
from bbda.training.steps import Objective
from bbda.training.students import FullStudent, Pixels

_FEATURES_COPIED = 128
_RIDGE_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_EARLY_STAGE_WEIGHT = 0.5
_DEFAULT_EPOCHS = 15
_MOST_DEFAULT_STEPS = 3000
_LARGEST_LOGIT_FACTOR = 100


@dataclass(frozen=True)
class LargeAnswers:
    """What the large model says of n images."""

    probabilities: Tensor
    """(n, K)"""
    unknown_scores: Tensor
    """(n,)"""
    features: Tensor
    """(n, D)"""
    unknown_threshold: float | None

    def regression_targets(self) -> Tensor:
        """(n, K + 1 + at most 128)"""
        features = principal_features(self.features, _FEATURES_COPIED)
        return torch.cat([self.probabilities, self.unknown_scores[:, None], features], dim=1)


def schedule_for(epochs: float | None, large_image_size: int) -> Schedule:
    return Schedule(
        optimiser="adamw",
        learning_rate=3e-4,
        backbone_rate_share=0.6,
        weight_decay=0.01,
        decay="cosine",
        batch_size=32,
        rounds=1,
        epochs=_DEFAULT_EPOCHS if epochs is None else epochs,
        most_steps=_MOST_DEFAULT_STEPS if epochs is None else Schedule.most_steps,
        # The large model answered for the whole image, so a view must keep much of it.
        augmentation="glyph" if large_image_size <= MAX_GLYPH_SIZE else "mild",
    )


def distil(
    encoder: SmallEncoder,
    pixels: np.ndarray,
    answers: LargeAnswers,
    is_held_back: np.ndarray,
    schedule: Schedule,
    trainer: Trainer,
) -> tuple[SmallHead, bool]:
    """Train `encoder` in place on `pixels` (n, T, T, 3). Returns its head, and whether
    fine-tuning was kept. The images that `is_held_back` (n,) marks only compare fits, and
    calibrate the scores."""
    world, class_count = trainer.world, answers.probabilities.shape[1]
    targets, is_training = answers.regression_targets(), torch.from_numpy(~is_held_back)

    def student_on(rows: np.ndarray, head: Head) -> FullStudent:
        images = Pixels(pixels, rows, world.device)
        return FullStudent(encoder, head.to(world.device), images, schedule.augmentation, world)

    def solve() -> _Fit:
        unused = Head(HeadShape(feature_size=encoder.feature_size, class_count=class_count))
        features = student_on(np.arange(len(pixels)), unused).infer_all()[0].cpu()
        return _ridge(features, encoder.part_sizes, targets, is_training, class_count + 1)

    fit, is_tuned = solve(), False
    if schedule.epochs:
        pretrained = copy.deepcopy(encoder.state_dict())
        student = student_on(np.flatnonzero(~is_held_back), _Regressor(fit))
        objective = _Regression(student, targets[is_training].to(world.device))
        trainer.begin(0)
        with _quick_depthwise_convolutions(encoder):
            trainer.fit(objective, schedule, 0, "Training")
        tuned = solve()
        if is_tuned := tuned.held_back_error < fit.held_back_error:
            fit = tuned
        else:
            encoder.load_state_dict(pretrained)
    encoder.eval()
    return _calibrated_head(fit, answers, ~is_training), is_tuned


class _Fit(NamedTuple):
    """outputs = ((features - centre) / spread) @ weight + bias"""

    centre: Tensor
    spread: Tensor
    weight: Tensor
    bias: Tensor
    held_back_outputs: Tensor
    held_back_error: float
    """The mean squared error of the probabilities and the unknown score."""


def _ridge(
    features: Tensor, part_sizes: list[int], targets: Tensor, is_training: Tensor, judged: int
) -> _Fit:
    """Ridge regression, with the penalty that suits the first `judged` targets when held back."""
    centre, bias = features[is_training].mean(dim=0), targets[is_training].mean(dim=0)
    spread = _spread(features[is_training] - centre, part_sizes)
    inputs = (features - centre) / spread
    training = inputs[is_training].double()
    variances, axes = torch.linalg.eigh(training.T @ training)
    along_axes = axes.T @ (training.T @ (targets[is_training] - bias).double())
    fits = []
    for penalty in _RIDGE_PENALTIES:
        weight = (axes @ (along_axes / (variances[:, None] + penalty))).float()
        outputs = inputs[~is_training] @ weight + bias
        error = (outputs - targets[~is_training])[:, :judged].square().sum(dim=1).mean()
        fits.append(_Fit(centre, spread, weight, bias, outputs, float(error)))
    return min(fits, key=lambda fit: fit.held_back_error)


def _spread(centred: Tensor, part_sizes: list[int]) -> Tensor:
    """(D,) divisors that bring rows to about unit length, each part by a measure of its own."""
    # The last two parts are the most abstract, and the earlier ones count for less.
    weights = torch.ones(len(part_sizes))
    weights[:-2] = _EARLY_STAGE_WEIGHT
    lengths = torch.stack([part.norm(dim=1).mean() for part in centred.split(part_sizes, dim=1)])
    divisors = lengths.clamp(min=1e-12) * weights.norm() / weights
    return divisors.repeat_interleave(torch.tensor(part_sizes))


class _Regressor(Head):
    """The last layer in fine-tuning. Its input is standardised, so one rate suits any network."""

    centre: Tensor
    spread: Tensor

    def __init__(self, fit: _Fit) -> None:
        super().__init__(HeadShape(feature_size=len(fit.weight), class_count=len(fit.bias)))
        self.register_buffer("centre", fit.centre.clone())
        self.register_buffer("spread", fit.spread.clone())
        _set(self.classifier, fit.weight, fit.bias)

    def project(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.spread


class _Regression(Objective):
    def __init__(self, student: FullStudent, targets: Tensor) -> None:
        super().__init__()
        self.student, self.targets = student, targets

    def train(self, mode: bool = True) -> Self:
        """Batch normalisation keeps its pretrained statistics, which the last layer was fit to."""
        return super().train(False)

    def forward(
        self, indices: Tensor, view: Tensor, progress: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        loss = (self.student(view)[1] - self.targets[indices]).square().sum(dim=1).mean()
        return loss, {"loss": loss}


@contextmanager
def _quick_depthwise_convolutions(network: nn.Module) -> Iterator[None]:
    """Avoid two gradients for which PyTorch has no fast CPU kernel, and which take half of a step.

    They are those of a large depthwise filter's weights, and of a strided one's input in bfloat16.
    """
    layers = [each for each in network.modules() if isinstance(each, nn.Conv2d) and each.groups > 1]
    for layer in layers:
        layer.requires_grad_(False)
        if layer.stride != (1, 1):
            vars(layer)["forward"] = partial(_in_float32, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            layer.requires_grad_(True)
            vars(layer).pop("forward", None)


def _in_float32(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return forward(inputs.float()).to(inputs.dtype)


def _calibrated_head(fit: _Fit, answers: LargeAnswers, is_held_back: Tensor) -> SmallHead:
    """Regression gives flat scores. Stretch them to the large model's, on the images held back."""
    count = answers.probabilities.shape[1]
    scores, unknown = fit.held_back_outputs[:, :count], fit.held_back_outputs[:, count]
    probabilities, unknown_scores = (
        each[is_held_back] for each in (answers.probabilities, answers.unknown_scores)
    )

    def loss(values: np.ndarray) -> float:
        sharpness, slope, offset = values.tolist()
        return float(
            functional.cross_entropy(sharpness * scores.double(), probabilities.double())
            + functional.binary_cross_entropy_with_logits(
                slope * unknown.double() + offset, unknown_scores.double()
            )
        )

    positive = (1, _LARGEST_LOGIT_FACTOR)
    sharpness, slope, offset = minimize(
        loss, [5, 4, -2], bounds=[positive, positive, (None,) * 2]
    ).x
    if (threshold := answers.unknown_threshold) is not None:
        # Regression draws scores to their mean, which would leave too few images unknown.
        known_share = float((unknown_scores <= threshold).double().mean())
        if 0 < known_share < 1:
            cut = np.quantile(unknown.numpy(), known_share, method="hazen")
            offset = np.log(threshold / (1 - threshold)) - slope * cut

    weight = fit.weight / fit.spread[:, None]
    bias = fit.bias - fit.centre @ weight
    head = SmallHead(HeadShape(feature_size=len(weight), class_count=count))
    _set(head.classifier, sharpness * weight[:, :count], sharpness * bias[:count])
    _set(head.unknown, slope * weight[:, count : count + 1], slope * bias[count] + offset)
    return head


@torch.no_grad()
def _set(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    layer.weight.copy_(weight.T)
    layer.bias.copy_(bias)
