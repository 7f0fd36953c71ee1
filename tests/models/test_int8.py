import pytest
import torch

from bbda.models.inference.int8 import Int8Linear
from bbda.models.inference.layers import uses_onednn

pytestmark = pytest.mark.skipif(not uses_onednn(torch.device("cpu")), reason="needs an x86 CPU")

WIDTH = 128


def worst_token_error(weight, x, has_residual):
    bias = torch.linspace(-1, 1, len(weight))
    expected = x @ weight.T
    residual = torch.ones_like(expected) if has_residual else None
    found = Int8Linear(weight, bias)(x, residual) - bias
    found -= float(has_residual)
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_channel_of_outliers_leaves_the_others_their_precision(seed, has_residual):
    torch.manual_seed(seed)
    weight, x = torch.randn(96, WIDTH), torch.randn(50, WIDTH)
    x[..., seed] *= 100
    weight[:, seed] /= 100
    assert worst_token_error(weight, x, has_residual) < 0.03


@pytest.mark.parametrize("has_residual", [False, True])
def test_a_huge_token_leaves_the_others_their_precision(has_residual):
    torch.manual_seed(0)
    x = torch.randn(50, WIDTH)
    x[7] *= 1000
    assert worst_token_error(torch.randn(96, WIDTH), x, has_residual) < 0.02


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(("weight", "x"), [(0.0, 1.0), (1.0, 0.0)])
def test_zeros_give_the_bias(weight, x, has_residual):
    bias = torch.arange(32.0)
    layer = Int8Linear(torch.full((32, WIDTH), weight), bias)
    found = layer(torch.full((3, WIDTH), x), torch.zeros(3, 32) if has_residual else None)
    torch.testing.assert_close(found, bias.expand(3, 32))
