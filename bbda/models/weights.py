"""A network's weights: loading them from a file, and naming them by a hash."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bbda.errors import InputError

_RANDOM_FILLS = frozenset(
    {"uniform_", "normal_", "trunc_normal_", "erfinv_", "kaiming_uniform_", "kaiming_normal_"}
)


class skipping_random_init(TorchFunctionMode):
    """Modules built inside this block have zeros for random weights; the caller loads real ones.

    Building on the meta device would also lose the buffers that a checkpoint leaves out.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", None) in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                # Left as it was allocated, it could keep trunc_normal_'s rejection loop spinning.
                tensor.detach().zero_()
                return tensor
        return func(*args, **(kwargs or {}))


def weights_digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in network.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def load_local_weights(network: nn.Module, file: Path, backbone: str) -> None:
    """Load every weight of `network` from a safetensors file, or refuse the file.

    The file may also hold a classifier, and its names may share a prefix, such as `module.`.
    """
    if not file.is_file():
        raise InputError(f"The weights file {file} does not exist.")
    try:
        state = load_file(file)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{file} is not a safetensors file ({error}). Pickled checkpoints can run code, so "
            "they are not read: convert yours with safetensors.torch.save_file."
        ) from error
    misfit = f"The weights in {file} do not fit {backbone}: {{}}. Name their model with --backbone."
    state = _without_prefix(state, next(iter(network.state_dict())))
    try:
        # timm's adapter for each family renames old keys and resizes position embeddings.
        adapt = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
        missing, extra = network.load_state_dict(
            adapt(state, network) if adapt else state, strict=False
        )
    except (RuntimeError, KeyError, ValueError, AssertionError) as error:
        detail = str(error).splitlines()[-1].strip(" \t.")
        raise InputError(misfit.replace("{}", detail)) from error
    classifiers = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    extra = [name for name in extra if not name.startswith(classifiers)]
    if missing or extra:
        detail = f"they lack {missing[0]}" if missing else f"it has no place for {extra[0]}"
        raise InputError(misfit.replace("{}", detail))


def _without_prefix(state: dict[str, Tensor], first_name: str) -> dict[str, Tensor]:
    matches = [name for name in state if f".{name}".endswith(f".{first_name}")]
    prefix = min(matches, key=len, default=first_name).removesuffix(first_name)
    return {name.removeprefix(prefix): w for name, w in state.items() if name.startswith(prefix)}
