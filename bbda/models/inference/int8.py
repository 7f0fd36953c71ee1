"""A linear layer in 8-bit integers that needs no calibration data.

Transformers' activations have outliers, which would take up an integer's whole range. A change of
basis removes them, and the weights undo it: each input channel is scaled so that it shares its
range with its weights (SmoothQuant, Xiao et al. 2023), and groups of channels are then mixed by a
Hadamard matrix, which spreads an outlier over its group (QuaRot, Ashkboos et al. 2024).
"""

from torch import Tensor, nn

from bbda.ops import transformer
from bbda.ops.linear import fastest_product


class Int8Linear(nn.Module):
    """`FusedLinear` for float32 tokens (T, width). Each token is rounded on a scale of its own.

    `gelu` serves for GELU's tanh form too: the two differ by 0.0005, far less than a step.
    """

    def __init__(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> None:
        super().__init__()
        smoothing = weight.square().sum(dim=0).pow(0.25).clamp(min=1e-12)  # (inputs,)
        # Mixing both the weights and the inputs multiplies their product by the group's size.
        weight = transformer.mixed(weight / (transformer.MIXED_CHANNELS * smoothing))
        self.product = fastest_product()(weight, smoothing, bias.detach().clone(), gelu)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.product(x, residual)
