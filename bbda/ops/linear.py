"""The products of an 8-bit linear layer: oneDNN's, and a faster one for processors without VNNI.

Both take float32 tokens (T, inputs) on the CPU, and round each token on a scale of its own. They
return `transformer.mixed(tokens * smoothing) @ weight.T + bias`, then GELU, then the residual.
"""

import os

import torch
from torch import Tensor

from bbda.ops import transformer
from bbda.ops.transformer import LARGEST_INTEGER, ZERO_POINT, address_of

TYPICAL_ROWS = 256  # guides oneDNN's packed layout; any number of rows still works

_TINY = 1e-12
_PARTS, _OUTPUTS_A_TILE, _INPUTS_A_STEP = 8, 16, 64  # as in csrc/avx/linear.cpp
# Their product is below 2^15. The weights get less, as the limit on pairs shortens them anyway.
_LONGEST_TOKEN_RUN, _LONGEST_WEIGHT_RUN = 200, 163
_ROUNDING_SLACK = 2  # the length of 16 errors of 1/2

_avx2 = transformer.kernels_of("avx2")


class OneDnnProduct:
    """Three passes: bbda rounds the tokens, oneDNN multiplies, and bbda scales the result back."""

    def __init__(self, weight: Tensor, smoothing: Tensor, bias: Tensor, gelu: bool) -> None:
        self.smoothing, self.bias, self.gelu = smoothing, bias, gelu
        peak = _peak_of_pairs(weight)
        weight = (weight * (LARGEST_INTEGER / peak)).round_()
        self.steps = peak.flatten() / LARGEST_INTEGER  # (outputs,)
        self.offset = -ZERO_POINT * weight.sum(dim=1) * self.steps
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self.weight = torch.ops.onednn.qlinear_prepack(
            weight.to(torch.int32).to(torch.int8), [TYPICAL_ROWS, weight.shape[1]]
        )

    def __call__(self, tokens: Tensor, residual: Tensor | None) -> Tensor:
        integers, token_steps = transformer.quantise(tokens, self.smoothing)
        operands = (integers, 1.0, 0, self.weight, self.steps, self.zero_points, self.offset)
        product = torch.ops.onednn.qlinear_pointwise.default(
            *operands, 1.0, 0, torch.float32, "none", [], ""
        )
        return transformer.dequantise_(product, token_steps, self.bias, self.gelu, residual)


class Avx2Product:
    """One kernel, which adds up runs of 16 products in 16 bits before it widens them to 32.

    By the Cauchy-Schwarz inequality, a run's sum is at most the length of its 16 inputs times the
    length of its 16 weights. Both are scaled so that this stays below 2^15, whatever the tokens.
    A run takes its channels from all over the row, so that it is seldom much longer than another.
    """

    def __init__(self, weight: Tensor, smoothing: Tensor, bias: Tensor, gelu: bool) -> None:
        outputs, inputs = weight.shape
        if inputs % _INPUTS_A_STEP or outputs % _OUTPUTS_A_TILE:
            raise ValueError(
                f"Expected outputs and inputs that are multiples of {_OUTPUTS_A_TILE} and "
                f"{_INPUTS_A_STEP}; got {outputs} and {inputs}."
            )
        self.smoothing, self.bias, self.gelu, self.inputs = smoothing, bias, gelu, inputs
        longest = _sums_of_runs(weight.square()).amax(dim=1, keepdim=True).sqrt_()
        steps = torch.maximum(
            _peak_of_pairs(weight) / LARGEST_INTEGER,
            longest / (_LONGEST_WEIGHT_RUN - _ROUNDING_SLACK),
        )
        weight, self.steps = (weight / steps).round_(), steps.flatten()

        # Each int32 holds four weights of one output, or the starts of its two runs.
        starts = (-ZERO_POINT * _sums_of_runs(weight)).int().short().view(torch.int32)
        lanes, blocks = weight.int().char().view(torch.int32), starts.shape[1]
        parts = torch.cat([starts, lanes], dim=1).view(-1, _OUTPUTS_A_TILE, 1 + _PARTS, blocks)
        self.weight = parts.transpose(1, 3).contiguous()  # (tiles, blocks, 1 + parts, outputs)

    def __call__(self, tokens: Tensor, residual: Tensor | None) -> Tensor:
        count, inputs, outputs = len(tokens), self.inputs, len(self.steps)
        result = torch.empty(count, outputs, dtype=torch.float32)
        assert _avx2 is not None
        _avx2.linear(
            *(address_of(tokens, count, inputs), count, inputs),
            *(self.weight.data_ptr(), address_of(self.smoothing, inputs)),
            *(address_of(self.steps, outputs), address_of(self.bias, outputs), outputs),
            *(_LONGEST_TOKEN_RUN - _ROUNDING_SLACK, self.gelu),
            0 if residual is None else address_of(residual, count, outputs),
            result.data_ptr(),
        )
        return result


def fastest_product() -> type[OneDnnProduct | Avx2Product]:
    """oneDNN's where it can use AVX-512 or VNNI, which adds in 32 bits at no cost."""
    is_restricted = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() == "AVX2"
    has_vnni = torch.cpu.get_capabilities().get("avx_vnni") and not is_restricted
    uses_avx2 = _avx2 is not None and transformer.kernels is _avx2
    return Avx2Product if uses_avx2 and not has_vnni else OneDnnProduct


def _sums_of_runs(values: Tensor) -> Tensor:
    """(outputs, inputs) to (outputs, inputs / 16)"""
    pairs = values.unflatten(1, (_PARTS, -1)).sum(dim=1)
    return pairs[:, ::2] + pairs[:, 1::2]


def _peak_of_pairs(weight: Tensor) -> Tensor:
    """(outputs, 1) the magnitude that must fit in a byte.

    Without VNNI, the products of two neighbouring channels are added in 16 bits, which saturate.
    They cannot if the two weights' sum fits in a byte, as each weight does.
    """
    return torch.maximum(_peak(weight), _peak(weight[:, ::2] + weight[:, 1::2]))


def _peak(x: Tensor) -> Tensor:
    """The largest magnitude in each row, with no copy of `x`."""
    highest, lowest = x.amax(dim=-1, keepdim=True), x.amin(dim=-1, keepdim=True)
    return torch.maximum(highest, lowest.neg_()).clamp_(min=_TINY)
