"""The prototype regulariser (UB²DA, eqs. 7 to 9)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bbda.ops.extension import compiled, kernels_for

SumAcrossRanks = Callable[[Tensor], object]


def prototype_loss(
    similarities: Tensor,
    temperature: float = 1.0,
    *,
    sum_across_ranks: SumAcrossRanks | None = None,
) -> Tensor:
    """The mean over rows of CE(q, p), with the gradient flowing through q as well as p.

    p is the softmax of ``similarities / temperature``; q is p divided by the square root of its
    column sums, with each row renormalised.

    Args:
        similarities: float32 (B, M), samples by prototypes.
        temperature: Positive.
        sum_across_ranks: Adds an (M,) tensor up over all ranks, in place. It is called once in
            the forward pass and once in the backward pass. With equal batches on every rank, the
            mean of the ranks' gradients is then that of one process given all the rows.
    """
    return _PrototypeLoss.apply(similarities.contiguous(), temperature, sum_across_ranks)


def prototype_loss_and_gradient(
    similarities: Tensor,
    temperature: float,
    weight: Tensor,
    *,
    sum_across_ranks: SumAcrossRanks | None = None,
) -> tuple[Tensor, Tensor]:
    """``prototype_loss`` and the (B, M) gradient of ``weight`` times it, without autograd.

    ``weight`` is a float32 scalar tensor on the same device. At small sizes autograd's
    bookkeeping takes longer than the kernels.
    """
    if not (
        weight.dtype is torch.float32 and weight.ndim == 0 and weight.device == similarities.device
    ):
        raise ValueError(f"Expected a float32 scalar on {similarities.device}; got {weight!r}.")
    similarities = similarities.contiguous()
    loss, workspace = _forward(similarities, temperature, sum_across_ranks)
    return loss, _backward(similarities, workspace, temperature, weight, sum_across_ranks)


def _forward(
    similarities: Tensor, temperature: float, sum_across_ranks: SumAcrossRanks | None
) -> tuple[Tensor, Tensor]:
    """The loss, and a workspace: M column sums, M column slopes and a summary of each row."""
    shape = similarities.shape
    if similarities.dtype is not torch.float32 or len(shape) != 2 or 0 in shape:
        raise ValueError(
            "Expected float32 similarities (B, M) with B > 0 and M > 0; "
            f"got {similarities.dtype} {tuple(shape)}."
        )
    if not temperature > 0:
        raise ValueError(f"The temperature must be positive; got {temperature}.")
    rows, columns = shape
    kernels, device, stream = kernels_for(similarities)
    workspace = similarities.new_empty(2 * columns + compiled.floats_per_row * rows)
    loss = similarities.new_empty(())
    problem = similarities.data_ptr(), workspace.data_ptr(), rows, columns, temperature
    kernels.sum_columns(*problem, device, stream)
    if sum_across_ranks:
        sum_across_ranks(workspace[:columns])
    kernels.cross_entropy(*problem, loss.data_ptr(), device, stream)
    return loss, workspace


def _backward(
    similarities: Tensor,
    workspace: Tensor,
    temperature: float,
    upstream: Tensor,
    sum_across_ranks: SumAcrossRanks | None,
) -> Tensor:
    rows, columns = similarities.shape
    kernels, device, stream = kernels_for(similarities)
    gradient = torch.empty_like(similarities)
    slopes_address = 0
    if sum_across_ranks:
        global_slopes = workspace[columns : 2 * columns] * upstream
        sum_across_ranks(global_slopes)
        slopes_address = global_slopes.data_ptr()
    kernels.differentiate(
        similarities.data_ptr(),
        workspace.data_ptr(),
        rows,
        columns,
        temperature,
        upstream.data_ptr(),
        slopes_address,
        gradient.data_ptr(),
        device,
        stream,
    )
    return gradient


class _PrototypeLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, similarities: Tensor, temperature: float, sum_across_ranks: SumAcrossRanks | None
    ) -> Tensor:
        loss, workspace = _forward(similarities, temperature, sum_across_ranks)
        ctx.save_for_backward(similarities)
        ctx.rest = workspace, temperature, sum_across_ranks
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("prototype_loss has no second derivative.")
        (similarities,) = ctx.saved_tensors
        workspace, temperature, sum_across_ranks = ctx.rest
        gradient = _backward(
            similarities.contiguous(), workspace, temperature, upstream, sum_across_ranks
        )
        return gradient, None, None
