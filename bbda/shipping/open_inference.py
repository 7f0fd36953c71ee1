"""Open Inference Protocol v2 over HTTP, with Triton's binary and classification extensions."""

import json
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from bbda.errors import InputError
from bbda.shipping.payloads import image_file, json_object, parameters_of, positive_integer
from bbda.shipping.scoring import Scored, Scorer, TooLarge
from bbda.version import __version__

MAX_IMAGES_A_REQUEST = 256

_HEADER_LENGTH = "Inference-Header-Content-Length"
_LENGTH = struct.Struct("<I")
_OUTPUTS = {"scores": "FP32", "label": "BYTES", "confidence": "FP32", "unknown_score": "FP32"}
_OUTPUTS_WITH_ACCEPTED = _OUTPUTS | {"accepted": "BOOL"}


class _WantedOutput(NamedTuple):
    name: str
    is_binary: bool
    top_k: int | None
    """If set, the scores are sent as the classification extension's strings."""


def routes(scorer: Scorer) -> list[web.RouteDef]:
    """The one model answers to every name and version, so that clients need no change."""
    datatypes = _OUTPUTS if scorer.acceptance is None else _OUTPUTS_WITH_ACCEPTED

    def describing(description: dict[str, Any]) -> Handler:
        async def describe(request: web.Request) -> web.Response:
            name = request.match_info.get("name", "bbda")
            return web.json_response({"name": name, **description})

        return describe

    async def infer(request: web.Request) -> web.Response:
        content = await request.read()
        split = positive_integer(request.headers.get(_HEADER_LENGTH, len(content)), _HEADER_LENGTH)
        body = json_object(content[:split])
        wanted = _wanted_outputs(body, list(datatypes))
        scored = await scorer.score(_files(body, content[split:]))
        reply = {"model_name": request.match_info["name"], "model_version": scorer.version}
        return _reply(reply | ({"id": body["id"]} if "id" in body else {}), scored, wanted)

    server = {"version": __version__, "extensions": ["binary_tensor_data", "classification"]}
    shapes = {"scores": [-1, len(scorer.classes)]}
    metadata = {
        "versions": [scorer.version],
        "platform": "bbda",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [
            {"name": name, "datatype": kind, "shape": shapes.get(name, [-1])}
            for name, kind in datatypes.items()
        ],
        "parameters": {"classes": scorer.classes},
    }
    table = [web.get("/v2", describing(server))]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        table += [
            web.get(model, describing(metadata)),
            web.get(f"{model}/ready", describing({"ready": True})),
            web.get(f"{model}/config", describing({"max_batch_size": MAX_IMAGES_A_REQUEST})),
            web.get(f"{model}/infer", describing(metadata)),
            web.post(f"{model}/infer", infer),
        ]
    return table


def _files(body: dict[str, Any], binary: bytes) -> list[bytes]:
    """The request's images, each as the bytes of a file."""
    match body.get("inputs"):
        case [{"datatype": "BYTES" | "UINT8" as datatype, "shape": [_, *_] as shape} as tensor]:
            shape = [positive_integer(side, "shape") for side in shape]
        case _:
            raise InputError(
                "Send one input with a shape: BYTES [n] of image files, or UINT8 "
                "[n, height, width, 3] of RGB pixels."
            )
    if datatype == "UINT8" and (len(shape) != 4 or shape[3] != 3):
        raise InputError(f"UINT8 pixels must have the shape [n, height, width, 3], not {shape}.")
    count = math.prod(shape) if datatype == "BYTES" else shape[0]
    if count > MAX_IMAGES_A_REQUEST:
        raise TooLarge(f"A request may hold {MAX_IMAGES_A_REQUEST} images, not {count}.")
    is_binary = "binary_data_size" in parameters_of(tensor)
    try:
        if datatype == "UINT8":
            # `bytes` refuses fractions and values past 255, which NumPy would round or wrap.
            raw = binary if is_binary else bytes(np.ravel(tensor["data"]).tolist())
            # As files, pixels of any size take the same resizing as every other image.
            header = f"P6 {shape[2]} {shape[1]} 255\n".encode()
            return [header + rgb.tobytes() for rgb in np.frombuffer(raw, np.uint8).reshape(shape)]
        elements = _unpack(binary) if is_binary else tensor["data"]
        files = np.array(elements, dtype=object).reshape(count).tolist()
    except (KeyError, TypeError, ValueError, struct.error) as error:
        raise InputError(f"The input's data is not {datatype} of the shape {shape}.") from error
    return files if is_binary else list(map(image_file, files))


def _unpack(binary: bytes) -> list[bytes]:
    elements: list[bytes] = []
    end = 0
    while end < len(binary) and len(elements) <= MAX_IMAGES_A_REQUEST:
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(binary, end)[0]
        elements.append(binary[start:end])
    return elements


def _wanted_outputs(body: dict[str, Any], names: list[str]) -> list[_WantedOutput]:
    all_binary = parameters_of(body).get("binary_data_output", False)
    outputs = body.get("outputs") or [{"name": name} for name in names]
    wanted = {}
    for output in outputs if isinstance(outputs, list) else [None]:
        if not isinstance(output, dict) or str(output.get("name")) not in names:
            raise InputError(f"`outputs` must list objects named {', '.join(names)}.")
        name, parameters = output["name"], parameters_of(output)
        count = parameters.get("classification") if name == "scores" else None
        top_k = positive_integer(count, "classification") if count else None
        wanted[name] = _WantedOutput(name, bool(parameters.get("binary_data", all_binary)), top_k)
    return list(wanted.values())


def _reply(reply: dict[str, Any], scored: Scored, wanted: list[_WantedOutput]) -> web.Response:
    predictions = scored.predictions
    tensors = {
        "scores": scored.probabilities,
        "label": np.array(predictions.labels, dtype=object),
        "confidence": predictions.confidence,
        "unknown_score": predictions.unknown_score,
    }
    if (accepted := predictions.accepted) is not None:
        tensors["accepted"] = accepted
    outputs, binaries = [], []
    for name, is_binary, top_k in wanted:
        tensor = tensors[name] if top_k is None else _classification(scored, top_k)
        datatype = _OUTPUTS_WITH_ACCEPTED[name] if top_k is None else "BYTES"
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": tensor.shape}
        if is_binary:
            binaries.append(_pack(tensor))
            output["parameters"] = {"binary_data_size": len(binaries[-1])}
        else:
            output["data"] = tensor.ravel().tolist()
        outputs.append(output)
    header = json.dumps({**reply, "outputs": outputs}).encode()
    if not binaries:
        return web.Response(body=header, content_type="application/json")
    return web.Response(
        body=b"".join([header, *binaries]), headers={_HEADER_LENGTH: str(len(header))}
    )


def _classification(scored: Scored, top_k: int) -> np.ndarray:
    """(n, top_k) strings `score:index:class`, best first."""
    classes = scored.predictions.classes
    rows = [
        [f"{row[at]:.10f}:{at}:{classes[at]}" for at in np.argsort(-row, kind="stable")[:top_k]]
        for row in scored.probabilities
    ]
    return np.array(rows, dtype=object)


def _pack(tensor: np.ndarray) -> bytes:
    if tensor.dtype == bool:
        return tensor.tobytes()
    if tensor.dtype != object:
        return tensor.astype("<f4").tobytes()
    texts = [text.encode() for text in tensor.ravel()]
    return b"".join(_LENGTH.pack(len(text)) + text for text in texts)
