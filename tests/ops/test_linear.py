import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from bbda.models.inference.layers import uses_onednn
from bbda.ops import linear, transformer

pytestmark = pytest.mark.skipif(not uses_onednn(torch.device("cpu")), reason="needs an x86 CPU")
needs_avx2 = pytest.mark.skipif(not transformer.kernels_of("avx2"), reason="needs the AVX2 kernels")


@pytest.fixture(params=[linear.OneDnnProduct, pytest.param(linear.Avx2Product, marks=needs_avx2)])
def product(request):
    torch.manual_seed(0)
    return request.param


def multiply(product, weight, mixed_tokens):
    """The product for the tokens that mixing turns into these."""
    layer = product(weight, torch.ones(weight.shape[1]), torch.zeros(len(weight)), False)
    return layer(transformer.mixed(mixed_tokens) / transformer.MIXED_CHANNELS, None)


@pytest.mark.parametrize(("gelu", "has_residual"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("shape", [(1, 64, 32), (6, 192, 96), (13, 384, 64), (257, 1536, 384)])
def test_a_product_matches_its_definition(product, shape, gelu, has_residual):
    count, inputs, outputs = shape
    tokens = torch.randn(count, inputs) * torch.logspace(0, 2, count)[:, None]
    weight = torch.randn(outputs, inputs) * torch.linspace(0.5, 2, outputs)[:, None] / inputs
    smoothing, bias = torch.rand(inputs) + 0.1, torch.randn(outputs)
    residual = torch.randn(count, outputs) if has_residual else None
    expected = transformer.mixed(tokens * smoothing) @ weight.T + bias
    expected = functional.gelu(expected) if gelu else expected
    found = product(weight, smoothing, bias, gelu)(tokens, residual)
    errors = found - expected - (residual if has_residual else 0)
    assert (errors.norm(dim=1) < 0.03 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("density", [0.02, 0.1, 0.5, 1.0])
@pytest.mark.parametrize("inputs", [64, 384])
def test_no_sum_overflows_when_tokens_line_up_with_the_weights(product, inputs, density):
    rows = torch.randn(96, inputs).sign() * (torch.rand(96, inputs) < density)
    rows[:32] = rows[:32].abs()
    rows[32:64, 1::2] = -rows[32:64, ::2]  # the pairs' sums then leave the weights their range
    rows[:, 0] = 1
    tokens = torch.cat([rows, -rows])
    lengths = tokens.norm(dim=1, keepdim=True) * rows.norm(dim=1)
    assert ((multiply(product, rows, tokens) - tokens @ rows.T).abs() < 0.04 * lengths).all()


@needs_avx2
@pytest.mark.parametrize(
    ("weight", "tokens", "residual"),
    [
        ((16, 96), (2, 96), None),
        ((8, 64), (2, 64), None),
        ((16, 64), (2, 128), None),
        ((16, 64), (2, 64), (1, 16)),
    ],
)
def test_a_tensor_that_the_kernel_would_misread_is_refused(weight, tokens, residual):
    operands = torch.ones(weight), torch.ones(weight[1]), torch.ones(weight[0])
    with pytest.raises(ValueError, match="Expected"):
        linear.Avx2Product(*operands, False)(torch.ones(tokens), residual and torch.ones(residual))


@needs_avx2
@pytest.mark.parametrize(
    ("kernels", "has_vnni", "restriction", "expected"),
    [
        ("avx2", False, "", linear.Avx2Product),
        ("avx2", True, "", linear.OneDnnProduct),
        ("avx2", True, "AVX2", linear.Avx2Product),
        ("portable", False, "", linear.OneDnnProduct),
    ],
)
def test_the_kernel_is_chosen_where_vnni_is_not_to_be_had(
    kernels, has_vnni, restriction, expected, monkeypatch
):
    monkeypatch.setattr(transformer, "kernels", transformer.kernels_of(kernels))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx_vnni": has_vnni})
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", restriction)
    assert linear.fastest_product() is expected


# Mixing spreads one channel evenly, so every input and every weight is as large as it can be.
EVERY_PRODUCT_AT_ITS_LARGEST = """
import torch
from bbda.ops.linear import OneDnnProduct
x = torch.zeros(64, 32)
x[..., 0] = 1
layer = OneDnnProduct(torch.ones(64, 32) / 32, torch.ones(32), torch.zeros(64), False)
print(layer(x, None).min().item())
"""


def test_onednns_sums_do_not_saturate_without_vnni():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    command = [sys.executable, "-c", EVERY_PRODUCT_AT_ITS_LARGEST]
    assert float(subprocess.check_output(command, env=environment)) == pytest.approx(1, abs=0.02)
