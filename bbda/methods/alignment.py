"""The space in which images count as neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bbda.methods.evidence import Evidence, balance, effective_class_count
from bbda.methods.graph import Neighbourhoods, kappa
from bbda.models.projection import principal_features

_LEAST_SIZE, _MOST_SIZE = 128, 256
_RIDGE = 0.3
_LEAST_ANSWERS = 8
_HARMLESS_GAP, _FULL_GAP = 0.06, 0.25
_MOST_WEIGHT = 0.9


class Neighbours(NamedTuple):
    """Unit-length features (n, d) in which near images tend to share a class, and their graphs."""

    space: Tensor
    graphs: Neighbourhoods
    among_asked: Neighbourhoods
    """The graphs of the answered images alone."""
    plain: Tensor
    """`space` before any answer has shaped it."""


def find_neighbours(features: Tensor, evidence: Evidence, answers: Tensor) -> Neighbours:
    """The space for these `features` (n, D) and tempered `answers`.

    Usually it holds the leading principal components. But the classes may cut across what the
    backbone sees first: damaged against whole, say, among many kinds of product. Then a linear
    map predicts held-out `answers` far better than neighbours do, and its outputs are mixed in.
    """
    class_count = effective_class_count(answers)
    size = min(max(_LEAST_SIZE, round(class_count)), _MOST_SIZE)
    plain = principal_features(features, size)

    def within(space: Tensor) -> Neighbours:
        graphs = among_asked = Neighbourhoods(space, class_count)
        if not evidence.is_whole:
            among_asked = Neighbourhoods(space[evidence.answered], class_count)
        return Neighbours(space, graphs, among_asked, plain)

    usual = within(plain)
    if len(answers) < _LEAST_ANSWERS:
        return usual

    answers, asked = balance(answers, strength=0.5), plain[evidence.answered]
    centred = answers - answers.mean(dim=0)
    scatter = asked.T @ asked
    scatter.diagonal().add_(_RIDGE * scatter.diagonal().mean() + 1e-6)
    solved = torch.linalg.solve(scatter, asked.T)
    linear_map, leverage = solved @ centred, (asked * solved.T).sum(dim=1, keepdim=True)
    held_out = (asked @ linear_map - leverage * centred) / (1 - leverage)  # leave one out, exactly

    labels = answers.argmax(dim=1)
    by_map = kappa((held_out + answers.mean(dim=0)).argmax(dim=1), labels)
    by_neighbours = kappa(usual.among_asked.wide.spread(answers).argmax(dim=1), labels)
    # Each kappa is uncertain by about 1 / sqrt(n).
    gap = by_map - by_neighbours - max(_HARMLESS_GAP, 2 / len(answers) ** 0.5)
    if gap <= 0:
        return usual
    weight = _MOST_WEIGHT * min(1, gap / (_FULL_GAP - _HARMLESS_GAP))
    predicted = functional.normalize(plain @ linear_map)
    mixed = torch.cat([(1 - weight) ** 0.5 * plain, weight**0.5 * predicted], dim=1)
    return within(principal_features(mixed, size))
