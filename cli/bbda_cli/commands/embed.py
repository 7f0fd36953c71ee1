"""`bbda embed`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import bbda
from bbda.settings.training import EncoderSettings
from bbda_cli import display
from bbda_cli.options import Json, with_settings


@with_settings(EncoderSettings)
def embed(
    settings: EncoderSettings,
    images: Annotated[Path, typer.Argument(help="A folder of images.")],
    out: Annotated[Path, typer.Option(help="The .npz file to write.")],
    as_json: Json = False,
) -> None:
    """Write a folder's features to a file that adapt and predict take in its place."""
    found = bbda.embed(images, out, **asdict(settings))
    if as_json:
        display.print_json(
            {"out": str(out), "images": len(found.paths), "skipped": len(found.skipped)}
        )
    else:
        display.stdout.print(f"Embedded {len(found.paths):,} images: {out}")
