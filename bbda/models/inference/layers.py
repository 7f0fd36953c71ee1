"""Linear and convolution layers whose weights are cast and laid out once.

On x86 they call oneDNN as torch.compile would, without its start-up time: the weights are packed
for the matrix kernel, and bias, activation and residual are applied while a tile is in registers.
"""

from typing import Literal, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from bbda.ops.linear import TYPICAL_ROWS

Activation = Literal["none", "gelu", "gelu_tanh"]

_onednn = torch.ops.mkldnn


def uses_onednn(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


class FusedLinear(nn.Module):
    """`activation(x @ weight.T + bias)`, or with no activation `x @ weight.T + bias + residual`."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        activation: Activation = "none",
    ) -> None:
        super().__init__()
        self.activation, _, form = activation.partition("_")
        self.gelu_form = form or "none"
        self.is_packed = uses_onednn(weight.device)
        self.bias = None if bias is None else bias.detach().to(dtype, copy=True)
        self.weight = weight.detach().to(dtype, copy=not self.is_packed).contiguous()
        if self.is_packed:
            self.weight = _onednn._reorder_linear_weight(self.weight, TYPICAL_ROWS)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        operands = (self.weight, self.bias)
        x = x.to(self.weight.dtype)
        if not self.is_packed:
            y = functional.linear(x, *operands)
            y = y if residual is None else y.add_(residual)
            return (
                y if self.activation == "none" else functional.gelu(y, approximate=self.gelu_form)
            )
        if residual is not None:
            return _onednn._linear_pointwise.binary(x, residual, *operands, "add")
        return _onednn._linear_pointwise.default(x, *operands, self.activation, [], self.gelu_form)


class FusedConv(nn.Module):
    """`activation(norm(conv(x)) + residual)`, channels last, with the batch norm folded in."""

    def __init__(
        self,
        conv: nn.Conv2d,
        norm: nn.BatchNorm2d | None,
        dtype: torch.dtype,
        activation: Literal["none", "relu"] = "none",
    ) -> None:
        super().__init__()
        conv = conv if norm is None else nn.utils.fuse_conv_bn_eval(conv, norm)
        self.activation = activation
        self.is_packed = uses_onednn(conv.weight.device)
        self.padding, self.stride, self.rest = (
            conv.padding,
            conv.stride,
            (conv.dilation, conv.groups),
        )
        self.bias = None if conv.bias is None else conv.bias.detach().to(dtype)
        self.weight = conv.weight.detach().to(dtype, memory_format=torch.channels_last)
        self._packed_by_shape: dict[torch.Size, Tensor] = {}

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.to(self.weight.dtype).contiguous(memory_format=torch.channels_last)
        if not self.is_packed:
            y = functional.conv2d(x, self.weight, self.bias, self.stride, self.padding, *self.rest)
            y = y if residual is None else y.add_(residual)
            return y.relu_() if self.activation == "relu" else y
        geometry = (self.padding, self.stride, *self.rest)
        # The best layout depends on the input's shape, so packing waits for the first input.
        if (weight := self._packed_by_shape.get(x.shape)) is None:
            weight = _onednn._reorder_convolution_weight(self.weight, *geometry, x.shape)
            self._packed_by_shape[x.shape] = weight
        operands = (weight, self.bias, *geometry)
        if residual is None:
            return _onednn._convolution_pointwise.default(x, *operands, self.activation, [], "")
        return _onednn._convolution_pointwise_.binary(
            residual, x, *operands, "add", None, self.activation, [], ""
        )


def freeze_remaining_layers(network: nn.Module, dtype: torch.dtype) -> None:
    """The general path: speed up every plain linear and convolution layer where it stands.

    Only `forward` is swapped, because some models read their layers' attributes.
    """
    for layer in list(network.modules()):
        if type(layer) is nn.Linear:
            vars(layer)["forward"] = FusedLinear(layer.weight, layer.bias, dtype).forward
        elif is_plain_conv(layer):
            vars(layer)["forward"] = FusedConv(layer, None, dtype).forward


def is_plain_conv(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    is_conv = type(layer) is nn.Conv2d
    return is_conv and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def active_layers(block: nn.Module) -> dict[str, type]:
    """The type, by name, of each innermost layer that does something in evaluation mode.

    Comparing this with what a fused block computes leaves every variant to the general path.
    """
    return {
        name: type(layer)
        for name, layer in block.named_modules()
        if not list(layer.children()) and type(layer).__name__ not in _IDLE_LAYERS
    }


_IDLE_LAYERS = ("Identity", "Dropout", "DropPath")
