import pytest
import torch

from bbda.images import Preprocessing


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture
def decoded(monkeypatch):
    """A list that grows by one for each image decoded."""
    calls, pixels = [], Preprocessing.pixels

    def counted(self, file):
        calls.append(file)
        return pixels(self, file)

    monkeypatch.setattr(Preprocessing, "pixels", counted)
    return calls
