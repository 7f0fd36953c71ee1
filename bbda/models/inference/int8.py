"""A linear layer in 8-bit integers that needs no calibration data.

Transformers' activations have outliers, which would take up an integer's whole range. A change of
basis removes them, and the weights undo it: each input channel is scaled so that it shares its
range with its weights (SmoothQuant, Xiao et al. 2023), and groups of channels are then mixed by a
Hadamard matrix, which spreads an outlier over its group (QuaRot, Ashkboos et al. 2024).
"""

import torch
from torch import Tensor, nn

from bbda.models.inference.layers import TYPICAL_ROWS
from bbda.ops import transformer

_TINY = 1e-12


class Int8Linear(nn.Module):
    """`FusedLinear` for float32 tokens (T, width). Each token is rounded on a scale of its own.

    `gelu` serves for GELU's tanh form too: the two differ by 0.0005, far less than a step.
    """

    def __init__(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> None:
        super().__init__()
        self.bias, self.gelu = bias.detach().clone(), gelu
        self.smoothing = weight.square().sum(dim=0).pow(0.25).clamp(min=_TINY)  # (inputs,)
        # Mixing both the weights and the inputs multiplies their product by the group's size.
        weight = transformer.mixed(weight / (transformer.MIXED_CHANNELS * self.smoothing))

        # Without VNNI, the products of two neighbouring channels are added in 16 bits, which
        # saturate. They cannot if the two weights' sum fits in a byte, as each weight does.
        peak = torch.maximum(_peak(weight), _peak(weight[:, ::2] + weight[:, 1::2]))
        weight = weight.mul_(transformer.LARGEST_INTEGER / peak).round_()
        self.steps = peak.flatten() / transformer.LARGEST_INTEGER  # (outputs,)
        self.offset = -transformer.ZERO_POINT * weight.sum(dim=1) * self.steps
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self.weight = torch.ops.onednn.qlinear_prepack(
            weight.to(torch.int32).to(torch.int8), [TYPICAL_ROWS, weight.shape[1]]
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        integers, token_steps = transformer.quantise(x, self.smoothing)
        operands = (integers, 1.0, 0, self.weight, self.steps, self.zero_points, self.offset)
        product = torch.ops.onednn.qlinear_pointwise.default(
            *operands, 1.0, 0, torch.float32, "none", [], ""
        )
        return transformer.dequantise_(product, token_steps, self.bias, self.gelu, residual)


def _peak(x: Tensor) -> Tensor:
    """The largest magnitude in each row, with no copy of `x`."""
    highest, lowest = x.amax(dim=-1, keepdim=True), x.amin(dim=-1, keepdim=True)
    return torch.maximum(highest, lowest.neg_()).clamp_(min=_TINY)
