"""Plain training on labels (eq. 3 of IterLNL), which makes a source model."""

import torch
from torch import Tensor

from bbda.methods.target import Target
from bbda.training.loop import Trainer
from bbda.training.schedule import Schedule
from bbda.training.steps import Objective
from bbda.training.students import Student


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss (B,) and its gradient by the logits (B, K), for target distributions."""
    log_probabilities = logits.log_softmax(dim=1)
    return (log_probabilities * targets).sum(dim=1).neg_(), log_probabilities.exp_().sub_(targets)


def one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Float (B, K); a negative label gives a row of zeros."""
    return (labels[:, None] == torch.arange(class_count, device=labels.device)).float()


class CrossEntropy(Objective):
    curves = ("loss",)

    def __init__(self, student: Student, labels: Tensor) -> None:
        super().__init__()
        self.student, self.labels = student, labels

    def gradients(
        self, indices: Tensor, view: Tensor, progress: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        _, logits, backward = self.student.learn(view)
        losses, slopes = cross_entropy(logits, one_hot(self.labels[indices], logits.shape[1]))
        return backward(slopes / len(slopes), None), losses.mean(dim=0, keepdim=True)


def train(target: Target, labels: Tensor, schedule: Schedule, trainer: Trainer) -> Student:
    trainer.begin(0)
    student = target.student(target.new_head(), schedule)
    trainer.fit(CrossEntropy(student, labels.to(target.world.device)), schedule, 0, "Training")
    return student
