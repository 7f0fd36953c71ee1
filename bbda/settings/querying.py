"""How a black box is asked, and how its answers are read."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from bbda.settings.base import option
from bbda.settings.window import WindowSettings

ScoreScale = Literal[
    "auto",
    "probability",
    "percent",
    "logit",
    "log-probability",
    "independent",
    "independent-percent",
]


def _option(default: Any, help: str, **limits: float) -> Any:
    return option(default, help, group="The black box", **limits)


@dataclass(frozen=True, kw_only=True)
class QuerySettings(WindowSettings):
    """A TOML description may set any of these. Only `api_key_command` may hold a secret."""

    protocol: str | None = _option(
        None, "A built-in protocol or a TOML description. Default: from the URL, else hf."
    )
    classes: tuple[str, ...] = _option(
        (),
        "Your classes, as a,b,c or a file. They name a bare vector or restrict named answers. "
        "If the API has other labels, a class map is worked out.",
    )
    class_map: Path | dict | None = _option(
        None, "A CSV of label,class that merges the API's labels into your classes."
    )
    scale: ScoreScale = _option(
        "auto", "What the scores are. auto settles it once from all answers."
    )
    top_k: int | None = _option(
        None, "Classes to ask for; 0 leaves the option out. Default: all.", at_least=0
    )
    api_model: str | None = _option(None, "The model to name in requests, where the API needs one.")
    model_version: str | None = _option(
        None, "Use only this version's answers. Change it when the model behind the API changes."
    )
    api_key_env: str | None = _option(
        None, "The environment variable that holds the key. Default: BBDA_API_KEY."
    )
    api_key_command: str | None = _option(
        None, "A shell command that prints the key. It runs again when the key has expired."
    )
    client_cert: Path | None = _option(None, "A client certificate in PEM, for mutual TLS.")
    client_key: Path | None = _option(None, "Its private key, if that is in a file of its own.")
    concurrency: int | None = _option(
        None, "Calls at once. Default: 8, or 1 for a Python callable.", at_least=1, at_most=512
    )
    images_per_call: int | None = _option(
        None, "For APIs that take several. Default: the protocol's.", at_least=1, at_most=1024
    )
    rate: float | None = _option(None, "The most calls a second.", above=0)
    timeout: float = _option(60.0, "Seconds to wait for one reply.", above=0)
    retries: int = _option(10, "Further tries after a passing failure.", at_least=0, at_most=100)
    max_upload_side: int = _option(
        1024, "Longer images are scaled down to this many pixels for upload.", at_least=16
    )
    max_reply_mb: float = _option(32.0, "Larger replies are refused.", above=0, at_most=4096)
    cache_dir: Path | None = option(None, "Where answers and features are kept.")

    def __post_init__(self) -> None:
        for name in ("protocol", "classes"):
            if isinstance(getattr(self, name), Path):
                object.__setattr__(self, name, str(getattr(self, name)))
        if isinstance(self.class_map, Mapping) or hasattr(self.class_map, "to_dict"):
            from bbda.files.class_files import read_class_map  # --help does not need it

            object.__setattr__(self, "class_map", read_class_map(self.class_map))
        super().__post_init__()

    def chosen_query_options(self) -> dict[str, Any]:
        """The options of this class, not of a subclass, that differ from their defaults."""
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(QuerySettings)
            if getattr(self, field.name) != field.default
        }
