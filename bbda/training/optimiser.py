"""SGD and AdamW as one call of torch's fused kernels a parameter group.

`torch.optim` spends longer in Python than a whole head step takes, and imports the compiler.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bbda.training.schedule import Schedule


class Optimiser(nn.Module):
    """A module, so that its state is saved and restored with `state_dict`."""

    steps_taken: Tensor

    def __init__(
        self, schedule: Schedule, head: Sequence[Tensor], backbone: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.schedule = schedule
        self.trained = (*head, *backbone)
        self.register_buffer("steps_taken", torch.zeros((), device=head[0].device))
        self._momenta = self._state("momentum")
        self._squares = self._state("square") if schedule.optimiser == "adamw" else []
        self._groups = [(slice(len(head)), 1.0)]
        if backbone:
            self._groups.append((slice(len(head), None), schedule.backbone_rate_share))

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], learning_rate: Tensor) -> None:
        """`gradients` go with `trained`. The rate is a tensor, so that a CUDA graph can hold it."""
        # The fused kernels walk raw memory, so each gradient must be laid out as its parameter is.
        gradients = [
            gradient
            if gradient.stride() == value.stride()
            else torch.empty_like(value).copy_(gradient)
            for gradient, value in zip(gradients, self.trained, strict=True)
        ]
        if self._squares:
            self.steps_taken += 1
        for group, share in self._groups:
            tensors = self.trained[group], gradients[group], self._momenta[group]
            rate = learning_rate if share == 1 else learning_rate * share
            common = {"lr": rate, "weight_decay": self.schedule.weight_decay, "maximize": False}
            if self._squares:
                squares = self._squares[group]
                steps = [self.steps_taken] * len(squares)
                torch._fused_adamw_(*tensors, squares, [], steps, **common, **_ADAM)  # type: ignore[call-overload]
            else:
                torch._fused_sgd_(*tensors, **common, **_NESTEROV)  # type: ignore[call-overload]

    def _state(self, name: str) -> list[Tensor]:
        state = [torch.zeros_like(value, requires_grad=False) for value in self.trained]
        for index, tensor in enumerate(state):
            self.register_buffer(f"{name}_{index}", tensor)
        return state


_ADAM = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False}
_NESTEROV = {"momentum": 0.9, "dampening": 0.0, "nesterov": True, "is_first_step": False}
