"""One ONNX file from pixels to scores, checked against PyTorch before it is kept."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bbda.errors import BbdaError, InputError
from bbda.evaluation.acceptance import Acceptance, read_acceptance
from bbda.evaluation.geometry import sample_rows
from bbda.files.storage import refuse_overwrite, replacing, user_path
from bbda.images import UnreadableImage
from bbda.models.model import Model, load_model
from bbda.runs import MODEL_FILE, Run, open_run
from bbda.shipping.compact import store_in_half
from bbda.shipping.plain_operators import WithPlainOperators
from bbda.version import __version__

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
TOLERANCE = 1e-3
"""The largest difference in any score that is accepted between ONNX Runtime and PyTorch."""

_ONNX_FILE = "model.onnx"
_OUTPUTS = ["scores", "unknown_score"]
_OPSET = 18
_IR_VERSION = 8  # the oldest that has this operator set; the exporter's own needs newer runtimes
_CHECKED_IMAGES = 6


@dataclass(frozen=True)
class Export:
    file: Path
    largest_difference: float


def export(
    run: Run | str | Path | None = None, out: str | Path | None = None, *, force: bool = False
) -> Export:
    """Write a run's model as ONNX, by default into the run folder.

    The input is `pixels`, uint8 (n, size, size, 3); or `embeddings`, float32 (n, D), for a model
    adapted on embeddings. The outputs are `scores` (n, K) and `unknown_score` (n,).
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError(
            "ONNX export needs more packages: pip install onnx onnxruntime onnxscript."
        )
    run = open_run(run)
    file = run.folder / _ONNX_FILE if out is None else user_path(out)
    refuse_overwrite(file, force or out is None)
    model = load_model(run.folder / MODEL_FILE, "cpu")
    network: nn.Module = model.head if model.encoder is None else model
    name, inputs = _example_inputs(model, run)
    with _quiet_exporter():
        try:
            program = torch.onnx.export(
                WithPlainOperators(network).eval(),
                (inputs[:2],),
                input_names=[name],
                output_names=_OUTPUTS,
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise BbdaError(
                f"PyTorch cannot export {run.record['backbone']} to ONNX ({cause}). "
                "Use `bbda serve`, or adapt with another --backbone."
            ) from error
    assert program is not None
    acceptance = read_acceptance(run.folder)
    if acceptance and acceptance.unknown_threshold != model.unknown_threshold:
        logger.warning(
            "The acceptance threshold is left out, since it was not checked at the model's own "
            "unknown threshold. Repeat `bbda eval --precision` without --unknown-threshold."
        )
        acceptance = None
    program.model.metadata_props.update(_metadata(model, acceptance))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which hold the user's paths
    program.model.ir_version = _IR_VERSION
    proto = program.model_proto
    store_in_half(proto.graph)
    with replacing(file) as scratch:
        scratch.write_bytes(proto.SerializeToString())
        difference = _largest_difference(scratch, network, name, inputs)
        if not difference <= TOLERANCE:
            raise BbdaError(
                f"ONNX Runtime's scores differ from PyTorch's by {difference:.2g}, so nothing was "
                "written. Upgrade onnxruntime and onnxscript, or use `bbda serve`."
            )
    return Export(file, difference)


def _example_inputs(model: Model, run: Run) -> tuple[str, Tensor]:
    """Three random inputs, and some of the run's own images if they are at hand."""
    random = np.random.default_rng(0)
    if model.encoder is None:
        embeddings = random.standard_normal((3, model.head.shape.feature_size), np.float32)
        return "embeddings", torch.from_numpy(embeddings)
    size = model.preprocessing.size
    pixels = list(random.integers(256, size=(3, size, size, 3), dtype=np.uint8))
    for row in sample_rows(len(run.paths), _CHECKED_IMAGES):
        with suppress(UnreadableImage):
            pixels.append(model.preprocessing.pixels(run.target_dir / run.paths[row]))
    return "pixels", torch.from_numpy(np.stack(pixels))


def _metadata(model: Model, acceptance: Acceptance | None) -> dict[str, str]:
    """Every value is JSON."""
    values = {
        "format_version": FORMAT_VERSION,
        "bbda_version": __version__,
        "classes": model.classes,
        "unknown_threshold": model.unknown_threshold,
        "acceptance": acceptance and asdict(acceptance),
        **model.describe_encoder(),
    }
    if isinstance(preprocessing := values["preprocessing"], dict):
        preprocessing["steps"] = (
            "Turn the image upright, convert it to RGB on white and resize all of it to size x "
            "size, bicubic with antialiasing. Pass uint8 (batch, size, size, 3); the graph itself "
            "applies mean and std. Scale a picture of more than 8 bits to 0..255 first: from the "
            "two values of `window` or, if that is null, as bbda's docs/images.md describes."
        )
    return {key: json.dumps(value) for key, value in values.items()}


@torch.no_grad()
def _largest_difference(file: Path, network: nn.Module, name: str, inputs: Tensor) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    differences = [
        np.abs(actual - expected.numpy()).max()
        for batch in (inputs[:1], inputs)  # neither is the size that was traced
        for actual, expected in zip(
            session.run(_OUTPUTS, {name: batch.numpy()}), network(batch), strict=True
        )
    ]
    return float(np.max(differences))


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns of its own internals, on which a user cannot act."""
    exporter = logging.getLogger("torch.onnx")
    level = exporter.level
    exporter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        exporter.setLevel(level)
