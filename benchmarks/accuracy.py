"""Accuracy of the source, the paper recipe and the default recipe, beside published figures.

python -m benchmarks.accuracy DATA [--suite closed ...] [--write docs/benchmarks.md]
python -m benchmarks.accuracy OfficeHome --any-dataset --split office-home
"""

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import datasets, suites
from benchmarks.suites import Row
from benchmarks.timing import markdown_table
from benchmarks.trials import Laboratory, Trial

_SHORT_NAMES = {
    "vit_small_patch14_dinov2.lvd142m": "DINOv2-S",
    "vit_base_patch14_dinov2.lvd142m": "DINOv2-B",
    "resnet50.tv_in1k": "ResNet-50",
}


def trials(row: Row, recipe: str, seeds: int) -> list[list[Trial]]:
    """One list for each seed, with one trial for each task."""
    return [
        [
            Trial(task, row.method, row.options | {"recipe": recipe, "seed": seed})
            for task in row.tasks
        ]
        for seed in range(seeds)
    ]


def table(rows: Sequence[Row], laboratory: Laboratory, seeds: int) -> str:
    """Percentages: the mean over seeds ± their standard deviation. Empty columns are left out."""
    lines = []
    for row in rows:
        line = {
            "Task": row.label,
            "Backbone": "",
            "Source": "",
            "Paper recipe": "",
            "Default recipe": "",
        }
        line |= {"Worst task against its source": "", "Published": row.published}
        for recipe in row.recipes:
            grid = trials(row, recipe, seeds)
            found = [[laboratory.scores[trial.key] for trial in tasks] for tasks in grid]
            # A task without a single error has no error ranking.
            scored = [[scores.get(row.score, np.nan) for scores in tasks] for tasks in found]
            adapted = 100 * np.ma.masked_invalid(scored)
            source = 100 * np.array(
                [scores["source"].get(row.score, np.nan) for scores in found[0]]
            )
            spread = f" ± {adapted.mean(axis=1).std():.1f}" if seeds > 1 else ""
            line[f"{recipe.title()} recipe"] = f"{adapted.mean():.1f}{spread}"
            line["Backbone"] = _SHORT_NAMES.get(grid[0][0].backbone, grid[0][0].backbone)
            # Under a budget the source is scored on the few images that it was asked about.
            if not np.isnan(source).any() and "query_budget" not in row.options:
                line["Source"] = f"{source.mean():.1f}"
                if recipe == "default" and len(row.tasks) > 1 and row.metric is None:
                    line["Worst task against its source"] = (
                        f"{(adapted.mean(axis=0) - source).min():+z.1f}"
                    )
        lines.append(line)
    header = [name for name in lines[0] if any(line[name] for line in lines)]
    return markdown_table(header, ([line[name] for name in header] for line in lines))


def table_parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments of a benchmark that makes tables from the tasks in a data folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--write", type=Path, help="A document whose marked tables to replace.")
    return parser


def write_into(document: Path, name: str, content: str) -> None:
    """Replace what stands between `<!-- NAME -->` and `<!-- end -->`."""
    marked = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    text, count = marked.subn(
        lambda match: f"{match[1]}{content}\n{match[2]}", document.read_text(encoding="utf-8")
    )
    if count:
        document.write_text(text, encoding="utf-8")


def main(arguments: Sequence[str] | None = None) -> None:
    every_suite = suites.QUICK | suites.SLOW
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, help="The folder that suites.py describes.")
    parser.add_argument("--suite", nargs="+", choices=every_suite, default=list(suites.QUICK))
    parser.add_argument("--any-dataset", action="store_true", help="DATA is DOMAIN/CLASS/ folders.")
    parser.add_argument("--domains", nargs="+", default=[], help="Default: all of them.")
    parser.add_argument("--split", choices=datasets.SPLITS, help="Adds the universal tasks.")
    parser.add_argument("--no-names", action="store_true", help="Go without SigLIP in every row.")
    parser.add_argument("--rows", default="", help="Only rows whose label matches this pattern.")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="Runs at once, with one thread each.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--weights", type=Path, help="A folder of BACKBONE.safetensors files.")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path("build/accuracy"),
        help="Kept between calls; delete scores.jsonl there to measure afresh.",
    )
    parser.add_argument("--write", type=Path, help="A document whose marked tables to replace.")
    options = parser.parse_args(arguments)

    laboratory = Laboratory(options.work, options.device, options.weights)
    if options.any_dataset:
        tables = {
            options.data.name: datasets.rows(
                options.data, options.domains, options.split, laboratory
            )
        }
    else:
        data = suites.Data(options.data, laboratory)
        tables = {name: every_suite[name](data) for name in options.suite}
    for name, rows in tables.items():
        if not (rows := [row for row in rows if re.search(options.rows, row.label)]):
            continue
        if options.no_names:
            rows = [replace(row, options=row.options | suites.NO_NAMES) for row in rows]
        grids = [trials(row, recipe, options.seeds) for row in rows for recipe in row.recipes]
        laboratory.run((trial for grid in grids for tasks in grid for trial in tasks), options.jobs)
        content = table(rows, laboratory, options.seeds)
        print(f"{name}\n\n{content}\n", flush=True)
        if options.write:
            write_into(options.write, name, content)


if __name__ == "__main__":
    main()
