import pytest
import torch
from scipy.linalg import hadamard
from torch.nn import functional

from bbda.ops import extension, transformer

WITH_KERNELS = [name for name in extension.compiled.instruction_sets if name.startswith("avx")]


@pytest.fixture(autouse=True, params=[*WITH_KERNELS, "tensor operations"])
def back_end(request, monkeypatch):
    kernels = transformer.kernels_of(request.param)
    assert (kernels is not None) == (request.param in WITH_KERNELS)
    monkeypatch.setattr(transformer, "kernels", kernels)
    torch.manual_seed(0)


def plain_attention(tokens):
    query, key, value = tokens.double().unflatten(1, (3, -1, 64)).permute(1, 2, 0, 3)
    return ((query @ key.mT).softmax(dim=-1) @ value).transpose(0, 1).flatten(1).float()


@pytest.mark.parametrize("width", [32, 384])
def test_standardising_survives_a_large_mean_and_a_constant_token(width):
    tokens = torch.randn(9, width) + 100
    tokens[3] = 2
    expected = functional.layer_norm(tokens.double(), [width], eps=1e-6).float()
    torch.testing.assert_close(transformer.standardise(tokens, 1e-6), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [32, 96, 1536])
def test_quantising_rounds_the_mixed_tokens_to_the_nearest_step(width):
    tokens = torch.randn(7, width) * torch.logspace(-3, 3, 7)[:, None]
    smoothing = torch.rand(width) + 0.1
    mixing = torch.block_diag(*[torch.from_numpy(hadamard(32, float))] * (width // 32))
    integers, steps = transformer.quantise(tokens, smoothing)
    signed = integers.double() - 128
    assert (signed - (tokens * smoothing).double() @ mixing / steps[:, None]).abs().max() < 0.501
    assert signed.abs().amax(dim=1).tolist() == [127] * 7


def test_a_token_of_zeros_is_quantised_to_the_zero_point():
    integers, steps = transformer.quantise(torch.zeros(2, 64), torch.ones(64))
    assert (integers == 128).all()
    assert steps.isfinite().all()


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("gelu", [False, True])
def test_dequantising_applies_step_bias_gelu_and_residual_in_order(gelu, has_residual):
    tokens, steps, bias = torch.randn(40, 96), torch.logspace(-2, 2, 40), torch.randn(96)
    residual = torch.randn(40, 96) if has_residual else None
    expected = tokens * steps[:, None] + bias
    expected = functional.gelu(expected) if gelu else expected
    expected = expected + residual if has_residual else expected
    assert transformer.dequantise_(tokens, steps, bias, gelu, residual) is tokens
    torch.testing.assert_close(tokens, expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 2, 7, 16, 17, 33, 196, 257, 1370])
@pytest.mark.parametrize("sharpness", [0.3, 2.0])
def test_attention_matches_its_definition(count, sharpness):
    tokens = torch.randn(count, 3 * 128) * sharpness
    found, expected = transformer.attend(tokens, count), plain_attention(tokens)
    assert (found - expected).norm() < 0.02 * expected.norm()
    torch.testing.assert_close(transformer.attend(tokens, 1), found[:1], atol=0.02, rtol=0)


@pytest.mark.parametrize("value", [0.0, 1000.0, -1000.0])
def test_attention_over_equal_tokens_neither_overflows_nor_counts_its_padding(value):
    tokens = torch.full((19, 3 * 64), value)
    tokens[:, :64] = abs(value)
    found = transformer.attend(tokens, 19)
    torch.testing.assert_close(found, tokens[:, :64] * torch.tensor(value).sign(), atol=1, rtol=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: transformer.standardise(torch.zeros(2, 40), 1e-6),
        lambda: transformer.standardise(torch.zeros(2, 32).double(), 1e-6),
        lambda: transformer.standardise(torch.zeros(32, 32).T, 1e-6),
        lambda: transformer.quantise(torch.zeros(2, 64), torch.ones(32)),
        lambda: transformer.dequantise_(
            torch.zeros(2, 32), torch.ones(2), torch.ones(32), False, torch.zeros(1, 32)
        ),
        lambda: transformer.attend(torch.zeros(2, 96), 1),
        lambda: transformer.attend(torch.zeros(2, 192), 3),
    ],
)
def test_a_tensor_that_the_kernels_would_misread_is_refused(call):
    with pytest.raises(ValueError, match="Expected"):
        call()
