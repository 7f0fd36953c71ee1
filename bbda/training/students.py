"""Students turn a batch of indices into features and logits. Methods see nothing else."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bbda import progress
from bbda.models.augment import RANDOMS_PER_IMAGE, Style, plain_views, random_views
from bbda.models.devices import compute_dtype
from bbda.models.encoder import Encoder
from bbda.models.heads import Head
from bbda.training.world import World

_PIXELS_A_SURVEY_BATCH = {"cpu": 2**19, "cuda": 2**24}
_GPU_SHARE_FOR_PIXELS = 0.4


class Lesson(NamedTuple):
    """A student's pass over a batch: float32 features (B, D) and logits (B, K), without autograd.

    `backward(by_logits, by_features)` turns a loss's gradients by these into its gradients by
    `Student.trained`, averaged over the ranks.
    """

    features: Tensor
    logits: Tensor
    backward: Callable[[Tensor, Tensor | None], list[Tensor]]


class Student(nn.Module):
    head: Head
    encoder: Encoder | None
    image_count: int
    world: World

    @property
    def trained(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters of the backbone, and those of the head."""
        backbone = self.encoder.parameters() if self.encoder else ()
        return [value for value in backbone if value.requires_grad], [*self.head.parameters()]

    @property
    def index_device(self) -> torch.device:
        """Where `fetch` wants its indices."""
        return self.world.device

    def fetch(self, indices: Tensor) -> Tensor:
        """What `view` needs from the host for these images; a CUDA graph cannot hold this part."""
        return indices

    def view(self, fetched: Tensor) -> Tensor:
        """The input of `learn` and `infer` for one training step."""
        raise NotImplementedError

    def learn(self, view: Tensor) -> Lesson:
        raise NotImplementedError

    def infer(self, view: Tensor) -> tuple[Tensor, Tensor]:
        """Features and logits, without dropout or batch statistics."""
        raise NotImplementedError

    def survey(self) -> tuple[Tensor, Tensor]:
        """`infer` on every image, unaugmented."""
        raise NotImplementedError


class HeadStudent(Student):
    """Trains the head alone, on features that were computed once."""

    def __init__(self, head: Head, projected: Tensor, world: World) -> None:
        super().__init__()
        self.head, self.encoder, self.world = head, None, world
        self.projected, self.image_count = projected, len(projected)

    def view(self, fetched: Tensor) -> Tensor:
        return self.projected.index_select(0, fetched)

    def learn(self, view: Tensor) -> Lesson:
        features, logits, backward = self.head.classify(view)
        average = self.world.average
        return Lesson(
            features, logits, lambda first, second: average(backward(first, second, False))
        )

    @torch.no_grad()
    def infer(self, view: Tensor) -> tuple[Tensor, Tensor]:
        return self.head.classify(view)[:2]

    def survey(self) -> tuple[Tensor, Tensor]:
        return self.infer(self.projected)


class Pixels:
    """Rows of the pixel cache: on the GPU if they fit, else read from the map batch by batch."""

    def __init__(self, cached: np.ndarray, rows: np.ndarray, device: torch.device) -> None:
        self.device = device
        self.values, self.rows = torch.from_numpy(cached), torch.from_numpy(rows)
        if device.type == "cuda":
            room = _GPU_SHARE_FOR_PIXELS * torch.cuda.mem_get_info(device)[0]
            if cached.nbytes < room:
                self.values, self.rows = self.values.to(device), self.rows.to(device)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Tensor) -> Tensor:
        batch = self.values.index_select(0, self.rows[indices])
        if batch.device == self.device:
            return batch
        return batch.pin_memory().to(self.device, non_blocking=True)


class FullStudent(Student):
    """Trains the encoder too, on batches that are augmented on the device."""

    encoder: Encoder

    def __init__(
        self, encoder: Encoder, head: Head, pixels: Pixels, style: Style, world: World
    ) -> None:
        super().__init__()
        self.encoder = encoder.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if world.size > 1 and world.device.type == "cuda":
            # torch's own converter would drop the activation that many timm norms hold.
            from timm.layers import convert_sync_batchnorm

            convert_sync_batchnorm(self.encoder)
        self.head, self.pixels, self.style, self.world = head, pixels, style, world
        self.image_count = len(pixels)
        self._backbone = self.trained[0]
        self._dtype = compute_dtype(world.device)

    @property
    def index_device(self) -> torch.device:
        return self.pixels.rows.device

    def fetch(self, indices: Tensor) -> Tensor:
        return self.pixels[indices]

    def view(self, fetched: Tensor) -> Tensor:
        # Drawn for the whole batch, so that the views do not depend on the number of ranks.
        shape = (len(fetched) * self.world.size, RANDOMS_PER_IMAGE)
        randoms = self.world.share(torch.rand(shape, device=fetched.device))
        return random_views(fetched, self.encoder.preprocessing.size, randoms, self.style)

    def learn(self, view: Tensor) -> Lesson:
        with torch.enable_grad():
            projected = self._project(self._replicated, view)
        features, logits, head_backward = self.head.classify(projected)

        def backward(by_logits: Tensor, by_features: Tensor | None) -> list[Tensor]:
            by_projected, *head_gradients = head_backward(by_logits, by_features, True)
            for value in self._backbone:
                value.grad = None
            projected.backward(by_projected)  # DDP averages these gradients as they appear
            backbone = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._backbone]
            return backbone + self.world.average(head_gradients)

        return Lesson(features, logits, backward)

    @torch.no_grad()
    def infer(self, view: Tensor) -> tuple[Tensor, Tensor]:
        was_training = self.encoder.training
        features, logits, _ = self.head.classify(self._project(self.encoder.eval(), view))
        self.encoder.train(was_training)
        return features, logits

    @cached_property
    def _replicated(self) -> nn.Module:
        if self.world.size == 1:
            return self.encoder
        return DistributedDataParallel(self.encoder, broadcast_buffers=False)

    def _project(self, encoder: nn.Module, view: Tensor) -> Tensor:
        is_mixed = self._dtype != torch.float32
        # Cast weights must not be cached: a pass without gradients may come first.
        with torch.autocast(view.device.type, self._dtype, is_mixed, cache_enabled=False):
            features = encoder(view)
        return self.head.project(features.float())

    def survey(self) -> tuple[Tensor, Tensor]:
        size = self.encoder.preprocessing.size
        batch_size = max(1, _PIXELS_A_SURVEY_BATCH[self.world.device.type] // size**2)
        per_rank = -(-self.image_count // self.world.size)
        padded = torch.arange(per_rank * self.world.size, device=self.index_device)
        results = []
        with progress.track("Labelling", per_rank) as advance:
            for indices in self.world.share(padded % self.image_count).split(batch_size):
                results.append(self.infer(plain_views(self.fetch(indices), size)))
                advance(len(indices))
        features, logits = (
            self.world.gather(torch.cat(part))[: self.image_count]
            for part in zip(*results, strict=True)
        )
        return features, logits
