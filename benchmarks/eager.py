"""The kernels' baselines: the fastest vectorised PyTorch found, with the signatures of bbda.ops.

Like the kernels, they never wait for the GPU. Unlike them, they check nothing and assume that no
loss is NaN.
"""

import torch
from torch import Tensor


def select_and_push(
    losses: Tensor,
    labels: Tensor,
    buffers: Tensor,
    cursors: Tensor,
    keep_rate: Tensor,
    *,
    check_labels: bool = False,
) -> Tensor:
    batch, (classes, length) = len(losses), buffers.shape
    rank = (keep_rate * (length * (1 - 2**-22))).ceil_().clamp_(1, length)
    if losses.is_cpu and batch > 16 * classes and not torch.compiler.is_compiling():
        keep = losses <= buffers.kthvalue(int(rank), dim=1).values.index_select(0, labels)
    else:  # counting beats sorting until a class has many samples in the batch
        smaller = buffers.index_select(0, labels).lt_(losses.unsqueeze(1))
        keep = smaller.sum(dim=1) < rank

    sorted_labels, order = labels.sort(stable=True)
    counts = labels.new_zeros(classes).index_add_(0, labels, torch.ones_like(labels))
    ends = counts.cumsum(0)
    cursors.copy_((cursors + counts) % length)
    from_end = ends.index_select(0, sorted_labels) - torch.arange(batch, device=labels.device)
    slots = (cursors.index_select(0, sorted_labels) - from_end) % length
    if batch > length:  # writers to one slot must agree, so all take the last one's loss
        skipped = (from_end - 1) // length * length
        order = order.index_select(0, torch.arange(batch, device=labels.device) + skipped)
    buffers.index_put_((sorted_labels, slots), losses.index_select(0, order))
    return keep


def prototype_loss(
    similarities: Tensor, temperature: float = 1.0, *, sum_across_ranks: None = None
) -> Tensor:
    log_p = (similarities / temperature).log_softmax(dim=1)
    p = log_p.exp()
    weighted = p * p.sum(dim=0).rsqrt()
    return -((weighted * log_p).sum(dim=1) / weighted.sum(dim=1)).mean()


def prototype_loss_and_gradient(
    similarities: Tensor, temperature: float, weight: Tensor, *, sum_across_ranks: None = None
) -> tuple[Tensor, Tensor]:
    """The gradient derived by hand, with matrix-vector products and in-place updates."""
    log_p = (similarities / temperature).log_softmax(dim=1)
    p = log_p.exp()
    sums = p.sum(dim=0)
    weights = sums.rsqrt()
    q = p * weights
    q /= q.sum(dim=1, keepdim=True)
    pull = log_p.mul_(q)
    mean_log_p = pull.sum(dim=1, keepdim=True)
    pull.addcmul_(q, mean_log_p, value=-1)
    slopes = pull.sum(dim=0) / (2 * sums)
    gradient = q.add_(pull).addcmul_(p, slopes + 1, value=-1).addcmul_(p, (p @ slopes)[:, None])
    return -mean_log_p.mean(), gradient.mul_(weight / (-temperature * len(p)))
