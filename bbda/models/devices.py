"""Where to compute, and in which precision."""

import re

import torch

from bbda.errors import InputError


def resolve_device(name: str | torch.device) -> torch.device:
    """The device for "auto", "cpu", "cuda" or "cuda:N". A CUDA device always has its index."""
    name = str(name).strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this torch was built without CUDA"
        raise InputError(f"Cannot use --device {name}: {cause}. Use --device cpu.")
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    if index >= (count := torch.cuda.device_count()):
        raise InputError(f"There is no device {name}: the last GPU is cuda:{count - 1}.")
    return torch.device("cuda", index)


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies in it; elsewhere it is emulated, and slower."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_native = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32
