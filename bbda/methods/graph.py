"""The nearest-neighbour graph of the images, and label propagation over it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from bbda.methods.search import nearest_neighbours


@dataclass(frozen=True, eq=False)
class Graph:
    """A symmetric graph as edges sorted by their start, with weights D^-1/2 W D^-1/2."""

    starts: Tensor
    ends: Tensor
    weights: Tensor
    offsets: Tensor
    """(n,) where each node's edges begin."""

    @classmethod
    def from_neighbours(cls, neighbours: Tensor, strengths: Tensor) -> Self:
        """Join node i to `neighbours[i]`; an edge found from both ends takes the greater strength."""
        count = len(neighbours)
        nodes = torch.arange(count, device=neighbours.device)
        own, other = nodes.repeat_interleave(neighbours.shape[1]), neighbours.flatten()
        keys, edge = torch.cat([own * count + other, other * count + own]).unique(
            return_inverse=True
        )
        weights = strengths.new_full(keys.shape, 1e-6)
        weights.scatter_reduce_(0, edge, strengths.flatten().repeat(2), "amax")
        starts, ends = keys // count, keys % count
        scale = weights.new_zeros(count).index_add_(0, starts, weights).rsqrt()
        weights = weights * scale[starts] * scale[ends]
        return cls(starts, ends, weights, torch.searchsorted(starts, nodes))

    def smooth(self, values: Tensor, spread: float, steps: int) -> Tensor:
        """Label propagation of (n, C) values: Z <- spread * G Z + (1 - spread) * values.

        The result is a weighted mean of the rows of `values`.
        """
        smoothed = values = torch.cat([values, torch.ones_like(values[:, :1])], dim=1)
        weights = spread * self.weights
        for _ in range(steps):
            # A sparse matrix product: the weighted sum of each node's neighbours.
            smoothed = functional.embedding_bag(
                self.ends, smoothed, self.offsets, mode="sum", per_sample_weights=weights
            ).add_(values, alpha=1 - spread)
        return smoothed[:, :-1] / smoothed[:, -1:]

    def agreement(self, labels: Tensor) -> float:
        """Cohen's kappa between the labels at the two ends of an edge: 0 by chance, 1 at best."""
        shares = self.weights / self.weights.sum()
        observed = shares[labels[self.starts] == labels[self.ends]].sum().item()
        chance = torch.bincount(labels[self.starts], shares).square().sum().item()
        return max(0.0, (observed - chance) / max(1 - chance, 1e-6))


class Neighbourhoods:
    """One neighbour search, seen at two ranges.

    Attributes:
        near: Strengths fall with the distance beyond the nearest neighbour, so that small
            classes stay apart.
        wide: More neighbours, weighted by cosine alone, to reach across a class.
    """

    def __init__(self, features: Tensor, class_count: float) -> None:
        # A neighbourhood wider than a class would mix classes.
        most = max(1, min(len(features) - 1, round(REACH * len(features) / class_count)))
        cosines, neighbours = nearest_neighbours(features, min(WIDE, most))
        near = min(NEAR, most)
        gaps = cosines[:, :1] - cosines[:, :near]
        strengths = torch.exp(-FALL * gaps / gaps.mean(dim=1, keepdim=True).clamp(min=1e-6))
        self.near = Graph.from_neighbours(neighbours[:, :near], strengths)
        self.wide = Graph.from_neighbours(neighbours, cosines.clamp(min=0) ** POWER)


REACH, WIDE, NEAR, FALL, POWER = 0.5, 10, 7, 3.0, 5.0
