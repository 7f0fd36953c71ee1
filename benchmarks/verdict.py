"""How often a review's interval covers the true gain, and how often it finds a real one.

    python -m benchmarks.verdict RUN [RUN...]

Each run's images must lie in class folders. The simulated reviewer answers with the true label.
Runs that gain more than 10 points are then cut down to exactly that in two ways: with fewer labels
changed, and, the hard case, with as many changed but more of them for the worse.
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import bbda
from bbda.evaluation.verdict import Tally, estimate_gain
from benchmarks.timing import print_table

HEADER = ("Disagreements", "True gain", "Coverage", "Says better", "Mean interval width")
TARGET_GAIN = 0.10


def simulate(name: str, folder: Tally, count: int, reviews: int) -> list[str]:
    """One row of the table, from `reviews` samples drawn without replacement."""
    true_gain, count = (folder.wins - folder.losses) / folder.images, min(count, folder.labelled)
    outcomes = [folder.wins, folder.losses, folder.labelled - folder.wins - folder.losses]
    draws = np.random.default_rng(0).multivariate_hypergeometric(outcomes, count, reviews)
    covered = found = width = 0.0
    for (wins, losses, _), times in Counter(map(tuple, draws.tolist())).items():
        gain = estimate_gain(replace(folder, labelled=count, wins=wins, losses=losses), True)
        covered += times * (gain.low <= true_gain <= gain.high)
        found += times * (gain.verdict == "better")
        width += times * (gain.high - gain.low)
    return [
        name,
        f"{folder.disagreements:,} of {folder.images:,}",
        f"{100 * true_gain:+.1f}",
        f"{covered / reviews:.1%}",
        f"{found / reviews:.1%}",
        f"{100 * width / reviews:.1f}",
    ]


def with_fewer_changes(folder: Tally) -> Tally:
    kept = TARGET_GAIN * folder.images / (folder.wins - folder.losses)
    losses, disagreements = round(kept * folder.losses), round(kept * folder.disagreements)
    wins = losses + round(TARGET_GAIN * folder.images)
    disagreements = max(disagreements, wins + losses)
    return replace(
        folder, disagreements=disagreements, labelled=disagreements, wins=wins, losses=losses
    )


def with_worse_changes(folder: Tally) -> Tally:
    turned = round((folder.wins - folder.losses - TARGET_GAIN * folder.images) / 2)
    return replace(folder, wins=folder.wins - turned, losses=folder.losses + turned)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=60, help="images in a review")
    parser.add_argument("--reviews", type=int, default=20_000)
    arguments = parser.parse_args()
    gains = {run.name: bbda.evaluate(run).gain for run in arguments.runs}
    tallies = {name: gain.tally for name, gain in gains.items() if gain}
    large = [(n, t) for n, t in tallies.items() if t.wins - t.losses > TARGET_GAIN * t.images]
    tables = {
        "As run": tallies,
        "Fewer changes": {name: with_fewer_changes(tally) for name, tally in large},
        "Worse changes": {name: with_worse_changes(tally) for name, tally in large},
    }
    for title, table in tables.items():
        rows = [simulate(*task, arguments.count, arguments.reviews) for task in table.items()]
        print_table((title, *HEADER), rows)


if __name__ == "__main__":
    main()
