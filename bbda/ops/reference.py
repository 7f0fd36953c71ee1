"""The papers' equations, slowly and plainly, in float64. The kernels are checked against these."""

import math
from collections import deque

import torch
from torch import Tensor


def select_and_push(
    losses: list[float], labels: list[int], queues: list[deque[float]], keep_rate: float
) -> list[bool]:
    """IterLNL's eq. 11. Each class has a full queue of fixed ``maxlen``, oldest loss first."""
    keep = []
    for loss, label in zip(losses, labels, strict=True):
        queue = queues[label]
        rank = max(1, math.ceil(round(keep_rate * len(queue), 9)))
        keep.append(loss <= sorted(queue)[rank - 1])
    for loss, label in zip(losses, labels, strict=True):
        if not math.isnan(loss):
            queues[label].append(loss)
    return keep


def prototype_loss(similarities: Tensor, temperature: float = 1.0) -> Tensor:
    """UB²DA's eqs. 7 to 9, in logarithms so that no column sum underflows."""
    log_p = (similarities.double() / temperature).log_softmax(dim=1)  # eq. 7
    q = (log_p - 0.5 * torch.logsumexp(log_p, dim=0)).softmax(dim=1)  # eq. 8
    return -(q * log_p).sum(dim=1).mean()  # eq. 9
