"""Option values from `bbda.toml` in the current folder and from `BBDA_*` variables."""

import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bbda.errors import InputError
from bbda.files.text import read_text
from bbda.names import suggestion

CONFIG_FILE = Path("bbda.toml")

# `out` is a folder to one command and a file to another, so a bare `out` means the run folder.
_ONLY_FOR_ADAPT = {"out", "force"}
# To `shrink` these describe the small network, and a bare one is meant for the large.
_NOT_FOR_SHRINK = {"backbone", "weights", "image_size", "epochs"}
# A bare `labels` is the truth that `eval` scores against, which must never teach by accident.
_TEACHING_COMMANDS = ("adapt", "label")
_MAY_HOLD_SECRETS = {"source_api", "token"}


def add_environment_variables(root: Any) -> None:
    """Let `BBDA_TARGET_DIR` stand for `--target-dir`, and so on, in every command."""
    for names, command in _commands(root):
        for key, option in _options(command).items():
            if key in _MAY_HOLD_SECRETS:  # --help would show the value in bbda.toml
                option.show_default = False
            if _is_shared(key, names):
                option.envvar, option.show_envvar = f"BBDA_{key.upper()}", False
                if option.multiple:  # Typer would split at spaces, which paths and names hold
                    lines = os.environ.get(option.envvar, "").splitlines()
                    option.value_from_envvar = lambda _, lines=lines: lines or None


def read_defaults(root: Any) -> dict[str, Any]:
    """bbda.toml as nested defaults. Bare keys serve every command; `[adapt.universal]` only one."""
    if not CONFIG_FILE.is_file():
        return {}
    try:
        config = tomllib.loads(read_text(CONFIG_FILE))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{CONFIG_FILE}: {error}. Put text in quotes, and Windows paths in single quotes."
        ) from error
    return _defaults(root, (), config, {})


def _defaults(
    command: Any, names: tuple[str, ...], table: dict[str, Any], inherited: dict[str, Any]
) -> dict[str, Any]:
    children = getattr(command, "commands", {})
    known = {key for _, leaf in _commands(command) for key in _options(leaf)}
    is_group_member = len(names) > 1  # `[adapt]` serves both methods, whatever it sets
    values = {
        key: value for key, value in inherited.items() if is_group_member or _is_shared(key, names)
    }
    for written, value in table.items():
        if written in children and isinstance(value, dict):
            continue
        key = written.replace("-", "_").lower()
        if key not in known or isinstance(value, dict):
            hint = suggestion(key, [*known, *children])
            raise InputError(f"{CONFIG_FILE}: there is no option or command {written!r}.{hint}")
        if not all(str(item).isprintable() for item in _items(value)):
            raise InputError(
                f"{CONFIG_FILE}: a backslash in {written} = {value!r} was read as an escape. "
                "Put Windows paths in single quotes."
            )
        values[key] = value
    if children:
        sections = {name: table[name] for name in children if isinstance(table.get(name), dict)}
        return {
            name: _defaults(child, (*names, name), sections.get(name, {}), values)
            for name, child in children.items()
        }
    return {
        option.name: _as_typed(key, values[key], option.multiple)
        for key, option in _options(command).items()
        if key in values
    }


def _as_typed(key: str, value: Any, repeatable: bool) -> list[str] | str:
    """A TOML value as text, so that it is checked just as it would be on the command line."""
    texts = [str(item) for item in _items(value)]
    if not repeatable and len(texts) != 1:
        raise InputError(f"{CONFIG_FILE}: {key} takes one value, not {value!r}.")
    return texts if repeatable else texts[0]


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_shared(key: str, command_names: tuple[str, ...]) -> bool:
    if command_names == ("shrink",) and key in _NOT_FOR_SHRINK:
        return False
    if key == "labels" and command_names and command_names[0] in _TEACHING_COMMANDS:
        return False
    return key not in _ONLY_FOR_ADAPT or command_names[:1] == ("adapt",)


def _options(command: Any) -> dict[str, Any]:
    return {
        option.opts[0].removeprefix("--").replace("-", "_"): option
        for option in command.params
        if option.opts[0].startswith("--")
    }


def _commands(command: Any, names: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not hasattr(command, "commands"):
        yield names, command
    for name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, (*names, name))
