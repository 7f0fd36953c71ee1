import pytest
import torch

from bbda.errors import InputError
from bbda.models.devices import compute_dtype, resolve_device


def test_auto_prefers_a_gpu():
    assert resolve_device("auto").type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert resolve_device("CPU") == torch.device("cpu")


@pytest.mark.parametrize(("name", "message"), [("gpu", "must be auto"), ("cuda:99", "cuda:99")])
def test_a_wrong_device_is_named(name, message):
    with pytest.raises(InputError, match=message):
        resolve_device(name)


def test_a_cpu_without_the_instructions_stays_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert compute_dtype(torch.device("cpu")) == torch.float32
