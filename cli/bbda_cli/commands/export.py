"""`bbda export`"""

from pathlib import Path
from typing import Annotated

import typer

import bbda
from bbda_cli import display
from bbda_cli.options import Force, Json, LatestRun


def export(
    run: LatestRun = None,
    out: Annotated[
        Path | None, typer.Option(help="The file to write. Default: model.onnx in the run folder.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a run's model as one ONNX file, checked against PyTorch."""
    made = bbda.export(run, out, force=force)
    if as_json:
        display.print_json({"file": str(made.file), "largest_difference": made.largest_difference})
    else:
        display.stdout.print(
            f"Wrote {made.file}. Its scores are within {made.largest_difference:.0e} of PyTorch's."
        )
