"""The space in which images count as neighbours."""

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


def neighbour_space(
    features: Tensor, evidence: Evidence, answers: Tensor
) -> tuple[Tensor, Neighbourhoods]:
    """Unit-length features (n, d) in which near images tend to share a class, and their graphs.

    Usually these are the leading principal components. But the classes may cut across what the
    backbone sees first: damaged against whole, say, among many kinds of product. Then a linear
    map predicts held-out `answers` far better than neighbours do, and its outputs are mixed in.
    """
    class_count = effective_class_count(answers)
    size = min(max(_LEAST_SIZE, round(class_count)), _MOST_SIZE)
    space = principal_features(features, size)
    graphs = Neighbourhoods(space, class_count)
    if len(answers) < _LEAST_ANSWERS:
        return space, graphs

    answers, asked = balance(answers, strength=0.5), space[evidence.answered]
    centred = answers - answers.mean(dim=0)
    scatter = asked.T @ asked
    scatter.diagonal().add_(_RIDGE * scatter.diagonal().mean() + 1e-6)
    solved = torch.linalg.solve(scatter, asked.T)
    linear_map, leverage = solved @ centred, (asked * solved.T).sum(dim=1, keepdim=True)
    held_out = (asked @ linear_map - leverage * centred) / (1 - leverage)  # leave one out, exactly

    among_asked = graphs if evidence.is_whole else Neighbourhoods(asked, class_count)
    labels = answers.argmax(dim=1)
    by_map = kappa((held_out + answers.mean(dim=0)).argmax(dim=1), labels)
    by_neighbours = kappa(among_asked.wide.spread(answers).argmax(dim=1), labels)
    # Each kappa is uncertain by about 1 / sqrt(n).
    gap = by_map - by_neighbours - max(_HARMLESS_GAP, 2 / len(answers) ** 0.5)
    if gap <= 0:
        return space, graphs
    weight = _MOST_WEIGHT * min(1, gap / (_FULL_GAP - _HARMLESS_GAP))
    predicted = functional.normalize(space @ linear_map)
    space = principal_features(
        torch.cat([(1 - weight) ** 0.5 * space, weight**0.5 * predicted], dim=1), size
    )
    return space, Neighbourhoods(space, class_count)
