"""`bbda review`"""

from pathlib import Path
from typing import Annotated

import typer

import bbda
from bbda.evaluation.commands import Commands
from bbda_cli import display
from bbda_cli.commands.evaluate import Against
from bbda_cli.options import Force, Json, LatestRun, UnknownThreshold


def review(
    run: LatestRun = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The page to write, or a .csv to fill in. Default: RUN/review.html."),
    ] = None,
    count: Annotated[int, typer.Option(help="How many images to label.")] = 60,
    against: Against = None,
    unknown_threshold: UnknownThreshold = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a page for labelling a small sample, which gives the accuracy and the verdict."""
    made = bbda.review(
        run, out, count=count, against=against, unknown_threshold=unknown_threshold, force=force
    )
    if as_json:
        page = str(made.page)
        display.print_json({"page": page, "paths": made.paths, "disagreements": made.disagreements})
        return
    task = f"Open {made.page} in a browser, label them and save the CSV."
    if made.labels == made.page:
        task = f"Fill in the `label` column of {made.page}, with `unknown` for no class."
    command = Commands(run, unknown_threshold, against).line("eval", "--labels", made.labels)
    display.stdout.print(f"Drew {len(made.paths):,} images. {task} Then run:\n  {command}")
