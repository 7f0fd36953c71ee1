"""`bbda query`."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

import bbda
from bbda.settings.querying import QuerySettings
from bbda_cli import display
from bbda_cli.options import Force, Json, SourceApis, TargetDirs, with_settings

if TYPE_CHECKING:
    from bbda.workflows.querying import SourceReport

_CLASSES_SHOWN = 12


@with_settings(QuerySettings)
def query(
    settings: QuerySettings,
    source_api: SourceApis,
    target_dir: TargetDirs,
    probe: Annotated[int, typer.Option(help="How many images to try.")] = 5,
    fill: Annotated[
        bool, typer.Option("--all", help="Ask about every image, and fill the cache.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help="Export the answers at hand as .csv, .jsonl or .json.")
    ] = None,
    price: Annotated[
        float | None, typer.Option(help="What 1,000 images cost, for the estimate.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Try a black box on a few images, and estimate the calls, time and cost of the rest."""
    with display.guarding_stdout():
        report = bbda.query(
            source_api,
            target_dir,
            probe=probe,
            fill=fill,
            out=out,
            price=price,
            force=force,
            **settings.chosen_query_options(),
        )
    if as_json:
        display.print_json(report.to_dict())
        return
    for source in report.sources:
        display.stdout.print(source.answers.description["name"], style="bold")
        for label, text in _facts(source, len(report.images)):
            display.stdout.print(f"  {label:<10} {text}")
        display.stdout.print()
        for example in source.examples:
            scores = (f"{name} {score:.3f}" for name, score in example["scores"].items())
            display.stdout.print(f"  {example['path']}: {', '.join(scores)}")
    if report.exported_rows is not None:
        display.stdout.print(f"\nWrote {report.exported_rows:,} answers to {out}")


def _facts(source: "SourceReport", image_count: int) -> list[tuple[str, str]]:
    facts, classes, rest = source.answers.description, source.answers.classes, source.estimate
    rows = [("Protocol", facts["protocol"])]
    if facts.get("model_version"):
        rows.append(("Version", facts["model_version"]))
    if classes:
        names = ", ".join(classes[:_CLASSES_SHOWN]) + (", ..." * (len(classes) > _CLASSES_SHOWN))
        kind = f"top {facts['top_k']}" if facts["top_k"] else "every class"
        rows.append(("Classes", f"{len(classes):,}{' so far' * bool(facts['top_k'])}: {names}"))
        rows.append(
            ("Replies", "one label" if source.answers.label_only else f"{kind}, {facts['scale']}")
        )
    if source.answers.unmapped_classes:
        rows.append(("Class map", "these are not your classes, so `bbda adapt` will work one out"))
    if facts.get("seconds_per_image"):
        rows.append(("Latency", f"{facts['seconds_per_image'] * 1000:,.0f} ms an image"))
    answered = f"{facts.get('answered', 0):,} of {image_count:,} images"
    rows.append(("Answered", f"{answered}; {facts['calls']:,} calls made now"))
    if "tokens" in facts:
        each = _tokens(facts["tokens_per_image"])
        rows.append(("Tokens", f"{_tokens(facts['tokens'])} now; {each} for an image"))
    if rest.images:
        parts = [f"{rest.images:,} images in {rest.calls:,} calls"]
        parts += [decimal(rest.bytes)] if rest.bytes else []
        parts += [f"tokens {_tokens(rest.tokens)}"] if rest.tokens else []
        parts += [f"about {timedelta(seconds=round(rest.seconds + 0.5))}"] if rest.seconds else []
        parts += [] if rest.cost is None else [f"cost {rest.cost:,.2f}"]
        rows.append(("The rest", f"{', '.join(parts)}. Pass --all to ask."))
    return rows


def _tokens(counts: Mapping[str, float]) -> str:
    return f"{counts['input']:,.0f} in and {counts['output']:,.0f} out"
