"""The fast inference path from pixels to features."""

import torch
from torch import Tensor

from bbda.models.devices import compute_dtype
from bbda.models.encoder import SMALL_CNN, Encoder
from bbda.models.inference import frozen_copy
from bbda.models.inference.workers import workers_for

_PIXELS_PER_GPU_PASS = 64 * 224**2
_DIGITS_PER_CPU_PASS = 64
_MOBILE_PHOTOS_PER_CPU_PASS = 4
_MOST_MOBILE_WEIGHTS = 5_000_000


class Embedder:
    """A frozen snapshot of an encoder, which any thread may call.

    On the CPU every pass has one shape and one thread, so an image's features are the same to the
    bit whatever the batch or the number of cores.

    Attributes:
        images_per_pass: How many images go through the network together.
    """

    def __init__(self, encoder: Encoder, device: torch.device) -> None:
        self.device = device
        self.dtype = compute_dtype(device)
        self.images_per_pass = _images_per_pass(encoder, device)
        self._workers = workers_for(device)
        self._encoder = frozen_copy(encoder, device, self.dtype, self._workers.map)

    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 (B, S, S, 3), on any device, to float32 (B, D) on this one."""
        if len(pixels) == 0:
            return torch.empty(0, self._encoder.feature_size, device=self.device)
        return torch.cat(list(self._workers.map(self._run, pixels.split(self.images_per_pass))))

    def _run(self, pixels: Tensor) -> Tensor:
        count = len(pixels)
        pixels = pixels.to(self.device)
        if pixels.is_cpu and count < self.images_per_pass:
            padding = pixels.new_zeros(self.images_per_pass - count, *pixels.shape[1:])
            pixels = torch.cat([pixels, padding])
        is_mixed = self.dtype != torch.float32
        with torch.inference_mode(), torch.autocast(self.device.type, self.dtype, is_mixed):
            return self._encoder(pixels)[:count].float()


def _images_per_pass(encoder: Encoder, device: torch.device) -> int:
    if device.type != "cpu":
        return max(1, _PIXELS_PER_GPU_PASS // encoder.preprocessing.size**2)
    if encoder.backbone == SMALL_CNN:
        return _DIGITS_PER_CPU_PASS
    weights = sum(weight.numel() for weight in encoder.parameters())
    if encoder.backbone.startswith("mobilenet") and weights < _MOST_MOBILE_WEIGHTS:
        return _MOBILE_PHOTOS_PER_CPU_PASS  # for one, calling the layers costs more than their work
    # One photo keeps a core's matrix units full while its activations still fit in the cache.
    # Batched attention would also round differently from one position in the batch to the next.
    return 1
