"""`bbda predict`"""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import bbda
from bbda_cli import display
from bbda_cli.options import CacheDir, Device, Force, Json, UnknownThreshold


def predict(
    run: Annotated[Path, typer.Argument(help="A run folder, or its model.safetensors.")],
    images: Annotated[Path, typer.Argument(help="A folder of images, or a file of embeddings.")],
    out: Annotated[
        Path | None, typer.Option(help="The CSV file. Default: standard output.")
    ] = None,
    links: Annotated[
        Path | None, typer.Option(help="Also write the labels here, as class folders of links.")
    ] = None,
    unknown_threshold: UnknownThreshold = None,
    device: Device = "auto",
    cache_dir: CacheDir = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Label new images, with no black box."""
    predictions = bbda.predict(
        run,
        images,
        out,
        links=links,
        unknown_threshold=unknown_threshold,
        device=device,
        cache_dir=cache_dir,
        force=force,
    )
    if as_json:
        summary = {"images": len(predictions), "counts": Counter(predictions.labels)}
        where = {"predictions": predictions.records()} if out is None else {"out": str(out)}
        display.print_json(summary | where)
    elif out is None and links is None:
        predictions.write_csv(sys.stdout)
    else:
        display.stdout.print(f"Labelled {len(predictions):,} images: {out or links}")
