"""Choosing the label model's constants, and scoring that choice on data sets that it never saw.

python -m benchmarks.constants DATA [--candidates 30] [--write docs/benchmarks.md]

Candidates are drawn at random around the shipped constants, which are not among them. For each
data set in turn, the best candidate on the other data sets is scored on this one. The weights of
the clues for confidence and for unknown images are fitted in the same way. The last lines give what
all data sets together choose, for bbda/labelling/constants.py.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bbda.labelling.confidence import sharpness_clues
from bbda.labelling.constants import CONSTANTS, Constants
from bbda.labelling.unknowns import unknown_clues
from bbda.models.heads import certainty
from benchmarks import folders
from benchmarks.accuracy import table_parser, write_into
from benchmarks.cases import Case
from benchmarks.suites import Data
from benchmarks.timing import markdown_table
from benchmarks.trials import Laboratory

_SPREAD = 0.15
"""The deviation of a candidate's log constants."""
_OPEN_GROUPS = ("Office-31 universal", "A third unknown")


@dataclass(frozen=True, eq=False)
class Item:
    """`group` is a row of the table, and `names` is "real", "made-up" or "none"."""

    data_set: str
    group: str
    names: str
    case: Case


def gather(data: Data) -> list[Item]:
    items = []

    def add(group: str, tasks: Sequence, variants: Sequence[str] = ("real", "none")) -> None:
        for task in tasks:
            data_set = "office31" if task.images.parent.name == "office31" else task.images.name
            for names in variants:
                named = folders.with_made_up_names(task) if names == "made-up" else task
                items.append(Item(data_set, group, names, Case.of(named, names != "none")))

    add("Field tasks", data.field)
    add("Office-31", data.closed)
    add("PACS cartoon", data.cartoons, ["real"])
    # Other seeds than those of benchmarks.field.
    drawn = [
        folders.skewed(task, skew, seed)
        for task in data.skew_sources
        for skew in folders.SKEWS
        for seed in range(100, 103)
    ]
    add("Skewed folders", drawn[::3], ["made-up"])
    add("Skewed folders", drawn)
    add("Office-31 universal", data.universal)
    with_unknown = [task for task in data.field if len(task.classes) > 2]
    for seed in range(100, 108):
        tasks = with_unknown + [*data.closed[:3], *data.cartoons] * (seed < 102)
        opened = [folders.without_a_third(task, seed) for task in tasks]
        add("A third unknown", opened, ["real", "none"] if seed == 100 else ["real"])
    return items


def candidates(count: int) -> list[Constants]:
    random = np.random.default_rng(0)
    varied = {  # no task here has given labels, or a source's labels to map
        name: value
        for name, value in asdict(CONSTANTS).items()
        if isinstance(value, float) and not name.startswith("label_")
    }
    return [
        replace(
            CONSTANTS,
            **{
                k: round(v * np.exp(random.normal(scale=_SPREAD)).item(), 2)
                for k, v in varied.items()
            },
        )
        for _ in range(count)
    ]


def merit(changes: np.ndarray, items: Sequence[Item]) -> float:
    """The mean gain of each kind of task, less heavy penalties for every loss."""
    total = 0.0
    for kind in {(item.group, item.names) for item in items}:
        rows = [row for row, item in enumerate(items) if (item.group, item.names) == kind]
        own, sizes = changes[rows], [len(items[row].case.truth) for row in rows]
        if kind[0] == "Skewed folders":
            penalty = 30 * folders.harm(own, sizes).mean() + 6 * (-own - 10).clip(min=0).mean()
            total += (own.mean() - penalty) * (1 if kind[1] == "none" else 0.3)
        else:
            total += own.mean() - 8 * (-own - 1).clip(min=0).mean()
    return total


class Clues:
    """What the two small logistic models are fitted on: a sample of an item's images."""

    def __init__(self, item: Item, constants: Constants) -> None:
        case, class_count = item.case, item.case.answers.shape[1]
        truth, (closed, _, graph) = case.truth, case.weigh(constants)
        self.item, self.scores, self.sharpness = item, closed.scores, sharpness_clues(closed, graph)
        weighing, teachers, _ = case.weigh(constants, finds_unknown=True)
        self.unknown = unknown_clues(weighing, teachers, case.space, graph)
        self.is_right = (weighing if item.group in _OPEN_GROUPS else closed).scores.argmax(
            1
        ) == truth
        self.is_unknown = truth == class_count
        is_rejected = (certainty(item.case.answers) < 0.5).float()
        self.source_h = self.h_score(is_rejected, item.case.answers.argmax(dim=1) == truth)

    def h_score(self, rejected: Tensor, is_right: Tensor | None = None) -> Tensor:
        is_right = self.is_right if is_right is None else is_right
        known = ((1 - rejected) * is_right)[~self.is_unknown].mean()
        unknown = rejected[self.is_unknown].mean()
        return 200 * known * unknown / (known + unknown + 1e-6)

    def confidence(self, weights: Tensor, step: int = 1) -> Tensor:
        sharpness = (self.sharpness[::step] @ weights).exp()
        return (self.scores[::step] * sharpness[:, None]).softmax(dim=1).amax(dim=1)

    def confidence_cost(self, weights: Tensor) -> Tensor:
        step = 1 + len(self.scores) // 300
        confidence, is_right = self.confidence(weights, step), self.is_right[::step].float()
        gap = confidence.mean() - is_right.mean()
        return functional.binary_cross_entropy(confidence.clamp(1e-3, 0.999), is_right) + 4 * gap**2

    def rejection_cost(self, weights: Tensor) -> Tensor:
        """Convex, to find a start for `unknown_cost`."""
        costs = functional.binary_cross_entropy_with_logits(
            self.unknown @ weights, self.is_unknown.float(), pos_weight=torch.tensor(2.0)
        )
        return 100 * costs

    def unknown_cost(self, weights: Tensor) -> Tensor:
        """Without names, few false alarms and never falling below SO++ cannot both be had, and
        doing no harm to folders with nothing unknown comes first."""
        rejected = torch.sigmoid(2 * self.unknown @ weights)
        if self.item.group not in _OPEN_GROUPS:
            return (68 if self.item.names == "none" else 45) * rejected.mean()
        h_score = self.h_score(rejected)
        shortfall = functional.softplus(self.source_h + 5 - h_score)
        importance = 2 if self.item.group == "Office-31 universal" else 1
        return 30 * (self.item.names == "real") * shortfall - importance * h_score


def fitted(
    clues: Sequence[Clues], cost: Callable[[Clues, Tensor], Tensor], start: Tensor
) -> Tensor:
    """The parameters of least mean cost, in which every kind of task counts equally."""
    sizes = Counter((each.item.group, each.item.names) for each in clues)
    parameters = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([parameters], max_iter=30, line_search_fn="strong_wolfe")

    def total() -> Tensor:
        optimiser.zero_grad()
        costs = [cost(each, parameters) / sizes[each.item.group, each.item.names] for each in clues]
        value = torch.stack(costs).sum()
        value.backward()
        return value

    optimiser.step(total)
    return parameters.detach()


def fitted_weights(clues: Sequence[Clues]) -> tuple[Tensor, Tensor]:
    skewed = [each for each in clues if each.item.group == "Skewed folders"]
    sample = [each for each in clues if each.item.group != "Skewed folders"] + skewed[::5]
    closed = [each for each in sample if each.item.group not in _OPEN_GROUPS]
    sharpness = fitted(closed, Clues.confidence_cost, torch.zeros(len(CONSTANTS.sharpness)))
    # Fitting their logs keeps these weights negative: less familiar is always more likely unknown.
    logs = torch.zeros(len(CONSTANTS.unknown))
    for cost in (Clues.rejection_cost, Clues.unknown_cost):
        logs = fitted(
            sample,
            lambda each, logs, cost=cost: cost(each, -logs.exp()) + 0.01 * (2 * logs).exp().sum(),
            logs,
        )
    return sharpness, -logs.exp()


def figures(clues: Clues, sharpness: Tensor, unknown: Tensor) -> dict[str, float]:
    case, rejected = clues.item.case, (clues.unknown @ unknown > 0).float()
    if clues.item.group in _OPEN_GROUPS:
        return {"source": clues.source_h.item(), "score": clues.h_score(rejected).item()}
    score = case.accuracy(clues.scores)
    return {
        "source": case.accuracy(case.answers),
        "score": score,
        "gap": abs(100 * clues.confidence(sharpness).mean().item() - score),
        "rejected": 100 * rejected.mean().item(),
    }


def table(results: Sequence[tuple[Item, dict[str, float]]], items: Sequence[Item]) -> str:
    lines = []
    for group, names in dict.fromkeys((item.group, item.names) for item in items):
        own = [
            (item, found) for item, found in results if (item.group, item.names) == (group, names)
        ]
        columns = {key: np.array([found[key] for _, found in own]) for key in own[0][1]}
        changes = columns["score"] - columns["source"]
        harmed = folders.harm(changes, [len(item.case.truth) for item, _ in own]).mean()
        means = {key: f"{values.mean():.1f}" for key, values in columns.items()}
        lines.append(
            [
                *(f"{group} ({len(own)})", names, means["source"], means["score"]),
                *(f"{harmed:.1%}", f"{changes.min():+z.1f}"),
                *(means.get("gap", ""), means.get("rejected", "")),
            ]
        )
    header = ["Tasks", "Names", "Source", "Label model", "Harmed", "Worst"]
    return markdown_table([*header, "Confidence gap", "Called unknown"], lines)


def main() -> None:
    parser = table_parser(__doc__)
    parser.add_argument("--candidates", type=int, default=30)
    options = parser.parse_args()
    items = gather(Data(options.data, Laboratory(options.work)))
    closed = [item for item in items if item.group not in _OPEN_GROUPS]
    pool = [CONSTANTS, *candidates(options.candidates)]
    changes = np.array(
        [[item.case.accuracy(item.case.weigh(each)[0].scores) for item in closed] for each in pool]
    ) - [item.case.accuracy(item.case.answers) for item in closed]

    results = []
    for data_set in dict.fromkeys(item.data_set for item in items):
        rows = [row for row, item in enumerate(closed) if item.data_set != data_set]
        merits = [merit(each[rows], [closed[row] for row in rows]) for each in changes[1:]]
        clues = [Clues(item, pool[1 + int(np.argmax(merits))]) for item in items]
        weights = fitted_weights([each for each in clues if each.item.data_set != data_set])
        results += [(c.item, figures(c, *weights)) for c in clues if c.item.data_set == data_set]
    print(content := table(results, items))
    if options.write:
        write_into(options.write, "left_out", content)

    best = pool[int(np.argmax([merit(each, closed) for each in changes]))]
    clues = [Clues(item, best) for item in items]
    weights = fitted_weights(clues)
    print("\nChosen on all data sets:\n")
    print(table([(each.item, figures(each, *weights)) for each in clues], items))
    sharpness, unknown = (tuple(round(value, 2) for value in each.tolist()) for each in weights)
    print(replace(best, sharpness=sharpness, unknown=unknown))


if __name__ == "__main__":
    main()
