"""`bbda serve`"""

import sys
from dataclasses import asdict

import bbda
from bbda.settings.serving import ServeSettings
from bbda_cli import display
from bbda_cli.options import Json, LatestRun, with_settings


@with_settings(ServeSettings)
def serve(run: LatestRun = None, as_json: Json = False, *, settings: ServeSettings) -> None:
    """Serve a model over HTTP, in the Hugging Face form and as Open Inference v2."""

    def announce(url: str) -> None:
        display.print_json({"url": url})
        sys.stdout.flush()

    bbda.serve(run, on_ready=announce if as_json else None, **asdict(settings))
