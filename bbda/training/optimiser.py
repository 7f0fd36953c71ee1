"""SGD and AdamW as one call of torch's fused kernels a parameter group.

`torch.optim` spends longer in Python than a whole head step takes, and imports the compiler.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bbda.training.schedule import Schedule


class Optimiser(nn.Module):
    """A module, so that its state is saved and restored with `state_dict`."""

    steps_taken: Tensor

    def __init__(
        self, schedule: Schedule, backbone: Sequence[Tensor], rest: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.trained = (*backbone, *rest)
        self.register_buffer("steps_taken", torch.zeros((), device=rest[0].device))
        self._is_adam, self._weight_decay = schedule.optimiser == "adamw", schedule.weight_decay
        self._momenta = self._state("momentum")
        self._squares = self._state("square") if self._is_adam else []
        self._groups = [(slice(len(backbone), None), 1.0)]
        if backbone:
            self._groups.append((slice(len(backbone)), schedule.backbone_rate_share))

    def step(self, gradients: list[Tensor], learning_rate: Tensor) -> None:
        """Call it without autograd. The rate is a tensor, so that a CUDA graph can hold it."""
        # The fused kernels walk raw memory, so each gradient must be laid out as its parameter is.
        for index, (gradient, value) in enumerate(zip(gradients, self.trained, strict=True)):
            if gradient.stride() != value.stride():
                gradients[index] = torch.empty_like(value).copy_(gradient)
        steps_taken = self.steps_taken.add_(1)
        for group, share in self._groups:
            tensors = self.trained[group], gradients[group], self._momenta[group]
            rate = learning_rate if share == 1 else learning_rate * share
            options: dict[str, Any] = {
                "lr": rate,
                "weight_decay": self._weight_decay,
                "maximize": False,
            }
            if self._is_adam:
                squares = self._squares[group]
                torch._fused_adamw_(
                    *tensors, squares, [], [steps_taken] * len(squares), **options | _ADAM
                )
            else:
                torch._fused_sgd_(*tensors, **options | _NESTEROV)

    def _state(self, name: str) -> list[Tensor]:
        state = [torch.zeros_like(value, requires_grad=False) for value in self.trained]
        for index, tensor in enumerate(state):
            self.register_buffer(f"{name}_{index}", tensor)
        return state


_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False}
_NESTEROV: dict[str, Any] = {
    "momentum": 0.9,
    "dampening": 0.0,
    "nesterov": True,
    "is_first_step": False,
}
