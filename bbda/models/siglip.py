"""SigLIP 2 (Tschannen et al., 2025), which scores how well a text describes an image.

Images and texts become unit vectors in one space. Their cosine times LOGIT_SCALE is a logit.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bbda import progress
from bbda.files.caches import Store
from bbda.models import default_vits
from bbda.models.devices import compute_dtype
from bbda.models.encoder import Encoder, published_encoder
from bbda.models.inference.layers import uses_onednn
from bbda.models.inference.vit import fused_blocks
from bbda.models.inference.workers import workers_for
from bbda.models.weights import mapped_weights, published_file

NAME = "SigLIP 2 B/16"
LOGIT_SCALE = 112.7

_WEIGHTS = ("timm/ViT-B-16-SigLIP2", "open_clip_model.safetensors")
_VOCABULARY = ("google/siglip2-base-patch16-224", "tokenizer.model")
_DEPTH, _NORM_EPS = 12, 1e-6
_TOKENS = 64
"""Every text is padded to this length, as in training: the last position holds the result."""
_TEXTS_A_WRITE = 96
_TIMM_NAMES = {
    "in_proj_": "qkv.",
    "out_proj": "proj",
    "ln_": "norm",
    "c_fc": "fc1",
    "c_proj": "fc2",
}


def fetch() -> None:
    """Download what is not on this computer yet, or raise `WeightsUnavailable`."""
    published_file(*_VOCABULARY)
    published_file(*_WEIGHTS)


def image_encoder() -> Encoder:
    return published_encoder(default_vits.SIGLIP, published_file(*_WEIGHTS), "visual.trunk.")


def text_features(texts: Sequence[str], cache_dir: Path | None) -> Tensor:
    """(len(texts), 768) unit rows, on the CPU. They are cached by text."""
    store = Store(cache_dir, "features", _WEIGHTS, "text")
    found = {texts[index]: value for index, value in store.read(texts)}
    if missing := [text for text in dict.fromkeys(texts) if text not in found]:
        tower = _TextTower()
        with progress.track("Reading the class names", len(missing)) as advance:
            for start in range(0, len(missing), _TEXTS_A_WRITE):
                batch = missing[start : start + _TEXTS_A_WRITE]
                rows = dict(zip(batch, map(bytes, tower(batch).numpy()), strict=True))
                store.write(rows)
                found |= rows
                advance(len(batch))
    return torch.from_numpy(np.stack([np.frombuffer(found[text], np.float32) for text in texts]))


class _TextTower:
    """Its blocks have the image tower's design, and run as fast in the same way."""

    def __init__(self) -> None:
        from sentencepiece import SentencePieceProcessor

        self._tokenizer = SentencePieceProcessor(model_file=str(published_file(*_VOCABULARY)))
        self._weights = mapped_weights(published_file(*_WEIGHTS), "text.")
        cpu = torch.device("cpu")
        self._workers = workers_for(cpu)
        self._blocks = fused_blocks(
            *(list(map(self._block, range(_DEPTH))), cpu, compute_dtype(cpu), self._workers.map),
            int8=uses_onednn(cpu),
            reads_first_token=True,
        )

    def _block(self, depth: int) -> nn.Module:
        with torch.device("meta"):
            block = default_vits.Block(default_vits.DESIGNS[default_vits.SIGLIP])
        block.mlp.act = nn.GELU("tanh")
        state = {}
        for name, weight in self._weights.items():
            if (own := name.removeprefix(f"transformer.resblocks.{depth}.")) != name:
                for published, timms in _TIMM_NAMES.items():
                    own = own.replace(published, timms)
                state[own] = weight
        block.load_state_dict(state, assign=True)
        return block

    def __call__(self, texts: list[str]) -> Tensor:
        return torch.cat(list(self._workers.map(self._read, self._tokenizer.encode(texts))))

    @torch.no_grad()
    def _read(self, ids: list[int]) -> Tensor:
        weights = self._weights
        ending = [self._tokenizer.eos_id(), *[self._tokenizer.pad_id()] * _TOKENS]
        tokens = [*ids[: _TOKENS - 1], *ending][:_TOKENS]
        x = weights["token_embedding.weight"][tokens] + weights["positional_embedding"]
        # The blocks ignore the tokens' order, and the last of them computes only the first token.
        x = self._blocks(x.flip(0)[None])[0].float()
        norm = weights["ln_final.weight"], weights["ln_final.bias"]
        projection = weights["text_projection.weight"], weights["text_projection.bias"]
        x = functional.layer_norm(x, x.shape[1:], *norm, _NORM_EPS)
        return functional.normalize(functional.linear(x, *projection))
