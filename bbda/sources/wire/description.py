"""TOML descriptions of an API: its transport, its request and its reply.

The built-in protocols, in the TOML files here, are such descriptions. A user's file may extend one.
"""

import functools
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bbda.errors import InputError
from bbda.files.text import read_text
from bbda.names import suggestion
from bbda.settings.base import Settings
from bbda.settings.querying import QuerySettings
from bbda.sources.wire.templates import holds_image, merged, without

_PROTOCOL_FILES = ("chat_protocols.toml", "protocols.toml")
_DEFAULT_PROTOCOL = "hf"
_OF_THE_SOURCE = ("api_key_env", "api_key_command", "api_model", "classes", "class_map")
_ALIASES = {
    "huggingface": "hf",
    "azure": "azure-openai",
    "bedrock-converse": "bedrock",
    "responses": "openai-responses",
    "v2": "open-inference",
    "kserve": "open-inference",
    "kserve-v2": "open-inference",
    "triton": "open-inference",
    "kserve-v1": "tf-serving",
    "tfserving": "tf-serving",
}


@dataclass(frozen=True, kw_only=True)
class Transport(Settings):
    """Where a request goes and how it is signed. docs/your-api.md explains each key."""

    headers: dict = field(default_factory=dict)
    query: dict = field(default_factory=dict)
    key_header: str = "Authorization"
    key_prefix: str = "Bearer "
    key_query: str = ""
    token_pattern: str = ""
    vendor_keys: dict = field(default_factory=dict)
    aws_service: str | None = None
    url_rewrite: tuple[str, ...] = ()
    throttled: str = ""
    bad_image: str = ""
    fatal: str = ""


@dataclass(frozen=True, kw_only=True)
class Request(Settings):
    """How images become a request's body."""

    body: Literal["bytes", "base64", "multipart", "json", "open-inference"] = "bytes"
    content_type: str | None = None
    content_type_refused: str = ""
    form_field: str = "file"
    json: dict | list | None = None
    item: dict | list | str | None = None
    omit: tuple[str, ...] = ()
    optional: dict = field(default_factory=dict)
    prompt: str | None = None
    input_name: str | None = None
    binary: bool | None = None
    min_side: int = 1
    max_bytes: int = 4_000_000


@dataclass(frozen=True, kw_only=True)
class TensorInput(Settings):
    """The preprocessing of a model that takes numbers and not image files."""

    size: int
    resize: int | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    channels: Literal["rgb", "bgr", "grey"] = "rgb"
    divide_by: float = 255.0
    mean: list = field(default_factory=lambda: [0.0])
    std: list = field(default_factory=lambda: [1.0])
    layout: Literal["chw", "hwc"] = "chw"
    datatype: Literal["FP32", "FP16", "FP64", "UINT8"] = "FP32"


@dataclass(frozen=True, kw_only=True)
class ReplyPaths(Settings):
    """Where things are in a JSON reply, as JMESPath expressions."""

    shape: Literal["auto", "records", "open-inference", "chat"] = "auto"
    items: str | None = None
    answer: str | None = None
    labels: str | None = None
    scores: str | None = None
    ids: str | None = None
    output_name: str | None = None
    text: str | None = None
    finish_reason: str | None = None
    tokens: str | None = None
    usage: str | None = None
    error: str = "error"
    item_error: str = "error"
    version: str | None = None
    version_header: str = "X-Model-Version"
    may_be_empty: bool = False


@dataclass(frozen=True)
class Description:
    protocol: str
    settings: QuerySettings
    transport: Transport
    request: Request
    tensor: TensorInput | None
    reply: ReplyPaths
    written: dict[str, Any]
    """What the user's own file says."""


_SECTIONS = {
    "transport": Transport,
    "request": Request,
    "tensor": TensorInput,
    "reply": ReplyPaths,
}


@functools.cache
def built_in() -> dict[str, dict[str, Any]]:
    """The protocols in the order in which a URL is tried on them, each with all that it extends."""
    protocols: dict[str, dict[str, Any]] = {}
    for file in _PROTOCOL_FILES:
        protocols |= tomllib.loads(Path(__file__).with_name(file).read_text(encoding="utf-8"))

    def whole(name: str) -> dict[str, Any]:
        own = dict(protocols[name])
        return merged(whole(own.pop("extends")), own) if "extends" in own else own

    return {name: whole(name) for name in protocols if not name.startswith("_")}


def read_toml(file: Path) -> dict[str, Any]:
    """A description as written. The files that it names are relative to its own folder."""
    try:
        written = _with_underscores(tomllib.loads(read_text(file)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file}: {error}.") from None
    for name in _SECTIONS:
        if not isinstance(written.get(name, {}), dict):
            raise InputError(f"{file}: {name} must be a table, written [{name}].")
    for key in ("source", "classes", "class_map", "client_cert", "client_key"):
        value = written.get(key)
        if isinstance(value, str) and len(value) < 255 and (file.parent / value).is_file():
            written[key] = str(file.parent / value)
    return written


def own_settings(written: dict[str, Any], given: QuerySettings, origin: str) -> QuerySettings:
    """A source's options. The command overrides its description, except in what the source is."""
    options = {key: value for key, value in written.items() if key not in _SECTIONS}
    its_own = {key: options[key] for key in _OF_THE_SOURCE if key in options}
    return _checked(QuerySettings, options | given.chosen_query_options() | its_own, origin)


def describe(url: str, written: dict[str, Any], given: QuerySettings, origin: str) -> Description:
    """Lay a user's description, which may be empty, over the protocol that it extends."""
    protocol, request = written.get("protocol"), written.get("request", {})
    chosen = None if str(given.protocol).endswith(".toml") else given.protocol
    has_model = bool(written.get("api_model") or given.api_model)
    if protocol is None and ("body" in request or holds_image(request.get("json"))):
        protocol = "custom"  # whatever the URL resembles
    elif protocol is None and {"request", "reply"} & written.keys():
        protocol = _infer_protocol(url, has_model) or "custom"
    elif protocol is None:
        protocol = chosen or _infer_protocol(url, has_model) or _DEFAULT_PROTOCOL
    protocol = _ALIASES.get(str(protocol), str(protocol))
    if protocol != "custom" and protocol not in built_in():
        raise InputError(
            f"There is no protocol {protocol!r}.{suggestion(protocol, built_in())} "
            f"Choose from {', '.join(built_in())}, or name a .toml description."
        )
    base = {
        key: value for key, value in built_in().get(protocol, {}).items() if key != "url_pattern"
    }
    sections: dict[str, Any] = {}
    for name, kind in _SECTIONS.items():
        own = _with_underscores(written.get(name, {}))
        if kind is Request:
            keys = _request_keys(base.get(name, {}), own)
        else:
            keys = merged(base.get(name, {}), own)
        is_absent = kind is TensorInput and not keys
        if kind is TensorInput and keys and "size" not in keys:
            raise InputError(f"{origin}, [{name}]: size is missing.")
        sections[name] = None if is_absent else _checked(kind, keys, f"{origin}, [{name}]")
    settings = own_settings(base | written, given, origin)
    return Description(protocol, settings, **sections, written=written)


def _request_keys(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    keys = merged(base, own)
    for template in ("json", "item"):
        theirs, ours = base.get(template), own.get(template)
        if isinstance(theirs, dict) and isinstance(ours, dict) and holds_image(ours):
            # The image goes where the user puts it, and not also where the protocol would.
            rest = {key: value for key, value in theirs.items() if not holds_image(value)}
            keys[template] = merged(rest, ours)
    if "json" in own and keys.get("body") != "json":
        keys |= {"body": "json", "content_type": None} | own
    omitted = keys.get("omit", [])
    keys["json"] = without(keys.get("json"), [omitted] if isinstance(omitted, str) else omitted)
    return keys


def _infer_protocol(url: str, has_model: bool) -> str | None:
    address = url.partition("?")[0]
    patterns = [(name, table.get("url_pattern")) for name, table in built_in().items()]
    if has_model:  # the base URL that OpenAI's clients take
        patterns.insert(list(built_in()).index(_DEFAULT_PROTOCOL), ("openai", r"/v1/?$"))
    return next((name for name, found in patterns if found and re.search(found, address)), None)


def _with_underscores(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _checked(kind: Any, keys: dict[str, Any], origin: str) -> Any:
    try:
        return kind.from_options(keys)
    except InputError as error:
        message = re.sub(r"^--([\w-]+)", lambda match: match[1].replace("-", "_"), str(error))
        raise InputError(f"{origin}: {message}") from None
