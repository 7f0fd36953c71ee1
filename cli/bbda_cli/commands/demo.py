"""`bbda demo`"""

from pathlib import Path
from typing import Annotated

import typer

import bbda
from bbda_cli.commands.evaluate import show_evaluation
from bbda_cli.options import Device, Json


def demo(
    out: Annotated[
        Path | None, typer.Option(help="Keep the images, the source and the run in this folder.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the training.")] = 0,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Adapt a printed-digit API to handwriting, with nothing to download."""
    show_evaluation(bbda.demo(out, seed=seed, device=device), as_json)
