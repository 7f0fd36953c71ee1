"""The steps of a vision transformer that lie between its 8-bit matrix products.

They take float32 tokens (T, width) on the CPU, and have no gradient. Where no kernel was compiled
for the processor, tensor operations stand in; the tests compare the two.
"""

from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from bbda.ops.extension import compiled

MIXED_CHANNELS = 32  # as in csrc/transformer.h
HEAD_WIDTH = 64
LARGEST_INTEGER = 127
ZERO_POINT = 128  # the processor multiplies unsigned activations by signed weights


def kernels_of(instruction_set: str) -> ModuleType | None:
    if instruction_set not in compiled.instruction_sets:
        return None
    return getattr(getattr(compiled, instruction_set), "transformer", None)


# Torch's choice follows ATEN_CPU_CAPABILITY, which restricts it to older instructions.
kernels = kernels_of(torch.backends.cpu.get_cpu_capability().lower())


def standardise(tokens: Tensor, epsilon: float) -> Tensor:
    """Each token at mean 0 and variance 1: layer normalisation without its weights."""
    operand = _checked(tokens)
    if kernels is None:
        return functional.layer_norm(tokens, tokens.shape[1:], eps=epsilon)
    result = torch.empty_like(tokens)
    kernels.standardise(*operand, epsilon, result.data_ptr())
    return result


def quantise(tokens: Tensor, smoothing: Tensor) -> tuple[Tensor, Tensor]:
    """uint8 `integers` (T, width) and `steps` (T,), such that `steps * (integers - ZERO_POINT)`
    is close to `mixed(tokens * smoothing)`. `smoothing` is (width,)."""
    operand, smoothing_address = _checked(tokens), address_of(smoothing, tokens.shape[1])
    if kernels is None:
        exact = mixed(tokens * smoothing)
        steps = exact.abs().amax(dim=1).clamp_(min=1e-12) / LARGEST_INTEGER
        return exact.div_(steps[:, None]).add_(ZERO_POINT + 0.5).to(torch.uint8), steps
    integers, steps = torch.empty_like(tokens, dtype=torch.uint8), tokens.new_empty(len(tokens))
    kernels.quantise(*operand, smoothing_address, integers.data_ptr(), steps.data_ptr())
    return integers, steps


def dequantise_(
    tokens: Tensor, steps: Tensor, bias: Tensor, gelu: bool, residual: Tensor | None
) -> Tensor:
    """In place: `tokens` times `steps` (T,) plus `bias` (width,), then GELU, then the residual."""
    operand, (count, width) = _checked(tokens), tokens.shape
    factors = address_of(steps, count), address_of(bias, width)
    residual_address = 0 if residual is None else address_of(residual, count, width)
    if kernels is not None:
        kernels.dequantise(*operand, *factors, gelu, residual_address)
        return tokens
    torch.addcmul(bias, tokens, steps[:, None], out=tokens)
    if gelu:
        torch.ops.aten.gelu_(tokens)
    return tokens if residual is None else tokens.add_(residual)


def attend(tokens: Tensor, query_count: int) -> Tensor:
    """softmax(Q Kᵀ) V for the first `query_count` tokens, in heads of HEAD_WIDTH channels.

    `tokens` (T, 3 width) holds Q, K and V side by side. The result is (query_count, width).
    """
    operand = _checked(tokens, 3 * HEAD_WIDTH)
    if not 0 < query_count <= len(tokens):
        raise ValueError(f"Expected from 1 to {len(tokens)} queries; got {query_count}.")
    if kernels is None:
        query, key, value = tokens.view(1, len(tokens), 3, -1, HEAD_WIDTH).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(
            query[:, :, :query_count], key, value, scale=1.0
        )
        return heads[0].transpose(0, 1).flatten(1).contiguous()
    result = tokens.new_empty(query_count, tokens.shape[1] // 3)
    kernels.attend(*operand, query_count, result.data_ptr())
    return result


def mixed(rows: Tensor) -> Tensor:
    """Each group of MIXED_CHANNELS neighbouring channels times Sylvester's Hadamard matrix."""
    matrix = torch.ones(1, 1)
    while len(matrix) < MIXED_CHANNELS:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (rows.reshape(-1, MIXED_CHANNELS) @ matrix).view(rows.shape)


def _checked(tokens: Tensor, multiple: int = MIXED_CHANNELS) -> tuple[int, int, int]:
    """The address, count and width that the kernels take."""
    count, width = tokens.shape
    if width % multiple:
        raise ValueError(f"Expected a width that is a multiple of {multiple}; got {width}.")
    return address_of(tokens, count, width), count, width


def address_of(tensor: Tensor, *shape: int) -> int:
    is_plain = tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()
    if not is_plain or tensor.shape != shape:
        raise ValueError(
            f"Expected contiguous float32 {shape} on the CPU; "
            f"got {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}."
        )
    return tensor.data_ptr()
