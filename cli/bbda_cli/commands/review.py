"""`bbda review`"""

from pathlib import Path
from typing import Annotated

import typer

import bbda
from bbda_cli import display
from bbda_cli.options import Force, Json, LatestRun, UnknownThreshold


def review(
    run: LatestRun = None,
    out: Annotated[
        Path | None, typer.Option(help="The page to write. Default: review.html in the run folder.")
    ] = None,
    count: Annotated[int, typer.Option(help="How many images to label.")] = 60,
    unknown_threshold: UnknownThreshold = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a page for labelling a few images on which the model and its source disagree."""
    made = bbda.review(run, out, count=count, unknown_threshold=unknown_threshold, force=force)
    if as_json:
        page = made.page and str(made.page)
        display.print_json({"page": page, "paths": made.paths, "disagreements": made.disagreements})
    elif made.page is None:
        display.stdout.print("The model and its source agree on every image: nothing to review.")
    else:
        arguments = [] if run is None else [str(run)]
        if unknown_threshold is not None:
            arguments.append(f"--unknown-threshold {unknown_threshold}")
        display.stdout.print(
            f"Drew {len(made.paths):,} of {made.disagreements:,} disagreements. Open {made.page} "
            "in a browser, label them and save the CSV. Then run:\n"
            f"  bbda eval {' '.join([*arguments, '--labels review.csv'])}"
        )
