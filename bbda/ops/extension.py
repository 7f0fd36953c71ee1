"""Finds the compiled kernels for a tensor's device."""

import functools
import importlib
import logging
from pathlib import Path
from types import ModuleType

import torch  # before the extension, which then shares torch's OpenMP threads
from torch import Tensor

from bbda.errors import BbdaError, InputError

logger = logging.getLogger(__name__)

try:
    compiled = importlib.import_module("bbda.ops._kernels")
except ImportError as error:
    raise BbdaError(
        f"bbda's compiled core could not be loaded ({error}). "
        "Build it with `pip install .` in bbda's source folder."
    ) from error

cpu_kernels: ModuleType = getattr(compiled, compiled.instruction_sets[0])
sources = Path(str(compiled.__file__)).with_name("csrc")


def kernels_for(tensor: Tensor) -> tuple[ModuleType, int, int]:
    """The kernels for the tensor's device, with the device's index and torch's current stream."""
    if tensor.is_cpu:
        return cpu_kernels, 0, 0
    if not tensor.is_cuda:
        raise InputError(f"bbda has no kernels for {tensor.device}. Use --device cpu or cuda.")
    index = tensor.get_device()
    # The public current_stream() builds a Python object, which takes as long as a launch.
    return cuda_kernels(), index, torch._C._cuda_getCurrentRawStream(index)


@functools.cache
def cuda_kernels() -> ModuleType:
    """The installed CUDA kernels or, if bbda was built without nvcc, ones compiled now."""
    if hasattr(compiled, "cuda"):
        return compiled.cuda
    from bbda.ops.compilation import compile_with_cuda

    return compile_with_cuda(sources).cuda


@functools.cache
def has_cuda_kernels() -> bool:
    """Without them the operators take their small inputs to the CPU, and the GPU does the rest."""
    try:
        cuda_kernels()
    except BbdaError as error:
        logger.warning(f"Two operators run on the CPU, which slows training on the GPU. {error}")
        return False
    return True
