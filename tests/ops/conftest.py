import pytest
import torch

from bbda.ops import extension


@pytest.fixture(scope="module", params=[*extension.compiled.instruction_sets, "cuda"])
def device(request):
    """Every back end that this machine can run, not only the one that bbda would choose."""
    if request.param == "cuda":
        if not (torch.cuda.is_available() and extension.has_cuda_kernels()):
            pytest.skip("needs a GPU and nvcc")
        yield "cuda"
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "cpu_kernels", getattr(extension.compiled, request.param))
        yield "cpu"
