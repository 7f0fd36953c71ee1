"""`bbda.query`: try a black box, estimate what asking it will cost, fill the cache and export."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bbda.errors import InputError
from bbda.files.storage import default_cache_dir, refuse_overwrite, user_path
from bbda.images import ImageSet
from bbda.images.gathering import gather
from bbda.images.in_memory import Images
from bbda.settings.querying import QuerySettings
from bbda.sources import Answers, Source, SourceSpec, open_sources
from bbda.sources.saved.export import export_answers

logger = logging.getLogger(__name__)

_EXAMPLE_CLASSES = 3


@dataclass(frozen=True)
class Estimate:
    """What asking about the remaining images would take. None where nothing is known yet."""

    images: int
    calls: int
    bytes: int | None
    seconds: float | None
    cost: float | None
    tokens: dict[str, int] | None = None
    """The `input` and `output` tokens of a chat model."""


@dataclass(frozen=True)
class SourceReport:
    answers: Answers
    examples: list[dict[str, Any]]
    """A few images' `path` and best `scores`."""
    estimate: Estimate


@dataclass(frozen=True)
class QueryReport:
    images: ImageSet
    sources: list[SourceReport]
    exported_rows: int | None

    def to_dict(self) -> dict[str, Any]:
        sources = [
            report.answers.description
            | {
                "class_names": list(report.answers.classes),
                "examples": report.examples,
                "estimate": asdict(report.estimate),
            }
            for report in self.sources
        ]
        return {"images": len(self.images), "sources": sources, "exported": self.exported_rows}


def query(
    source_api: SourceSpec | Sequence[SourceSpec],
    target_dir: Images,
    *,
    probe: int = 5,
    fill: bool = False,
    out: str | Path | None = None,
    price: float | None = None,
    force: bool = False,
    **options: Any,
) -> QueryReport:
    """Ask about a few images, or with `fill` about all, and estimate the rest.

    Args:
        source_api: One black box, or a list of them.
        probe: Images are sent until this many have an answer, cached ones included.
        out: A .csv, .jsonl or .json file for all the answers at hand. It sends no further image.
        price: What 1,000 images cost, in any currency.
        options: The fields of `QuerySettings`.
    """
    settings = QuerySettings.from_options(options)
    if not (probe >= 0 and 0 <= (price or 0) < math.inf):
        raise InputError("--probe and --price must be 0 or more.")
    sources = open_sources(source_api, settings, will_map=True)
    file = None if out is None else user_path(out)
    if file:
        refuse_overwrite(file, force)
        if len(sources) > 1:
            raise InputError("--out holds one source's answers. Export one source at a time.")
    images = gather(target_dir, settings.cache_dir or default_cache_dir())

    reports = [_ask(source, images, probe, fill, price) for source in sources]
    if file is None:
        return QueryReport(images, reports, None)
    answers, unsent = reports[0].answers, reports[0].estimate.images
    if not answers.answered.any():
        raise InputError("There are no answers to export yet. Pass --all to ask for them.")
    if unsent:
        logger.warning(f"{file} lacks {unsent:,} images that were never sent. Pass --all.")
    return QueryReport(images, reports, export_answers(answers, images, file))


def _ask(
    source: Source, images: ImageSet, probe: int, fill: bool, price: float | None
) -> SourceReport:
    if fill:
        answers = source.ask(images)
    else:
        known_first = np.argsort(~source.known(images), kind="stable")
        answers = source.ask(images, known_first[:probe], with_known=True)
    unsent = 0 if source.protocol == "saved" else len(images) - answers.description["asked"]
    estimate = _estimate(source, answers.description, unsent, price)
    return SourceReport(answers, _examples(answers, images, probe), estimate)


def _estimate(source: Source, facts: dict[str, Any], images: int, price: float | None) -> Estimate:
    calls = math.ceil(images / facts.get("images_per_call", 1))
    cost = None if price is None else images * price / 1000
    if not facts.get("seconds_per_image"):
        return Estimate(images, calls, None, None, cost)
    seconds = images * facts["seconds_per_image"] / facts["concurrency"]
    seconds = max(seconds, calls / (source.settings.rate or math.inf))
    tokens = {way: round(images * mean) for way, mean in facts.get("tokens_per_image", {}).items()}
    size = round(images * facts["bytes_per_image"])
    return Estimate(images, calls, size, seconds, cost, tokens or None)


def _examples(answers: Answers, images: ImageSet, count: int) -> list[dict[str, Any]]:
    examples = []
    for row in np.flatnonzero(answers.answered)[:count].tolist():
        scores = answers.probabilities()[row]
        best = [column for column in np.argsort(-scores) if answers.seen[row, column]]
        named = {answers.classes[at]: float(scores[at]) for at in best[:_EXAMPLE_CLASSES]}
        examples.append({"path": images.path(row), "scores": named})
    return examples
