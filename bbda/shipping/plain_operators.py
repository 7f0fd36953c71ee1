"""Spelling a few of PyTorch's operators, for export, in ways that OpenCV can load.

OpenCV 5.1 crashes on GELU as the exporter writes it. OpenCV 4 cannot read a tensor's shape while
the batch size is open, which the exporter's attention and normalisation do.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class WithPlainOperators(nn.Module):
    """The same function as `network`, but for rounding."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        with _Respelling():
            return self.network(inputs)


class _Respelling(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        match args:
            case [x] if function is functional.gelu and options.get("approximate") != "tanh":
                return x * (torch.erf(x / math.sqrt(2)) + 1) * 0.5
            case [x] if function is functional.normalize:  # which passes on all of its options
                lengths = x.norm(options["p"], options["dim"], keepdim=True)
                return x / lengths.clamp(min=options["eps"])
            case [query, key, value] if (
                function is functional.scaled_dot_product_attention and not options
            ):
                return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(dim=-1) @ value
        return function(*args, **options)
