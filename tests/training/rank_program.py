"""What each process runs in test_ranks.py, with or without torchrun."""

import os
import sys
from pathlib import Path

import numpy as np
import torch

import bbda
from bbda.training import students


def ask(image):
    with (Path(sys.argv[1]) / f"calls-{sys.argv[2]}").open("a") as calls:
        print(os.environ.get("RANK", "0"), file=calls)
    means = np.asarray(image).mean(axis=(0, 1))
    return dict(zip("rgb", (np.exp(means / 40) / np.exp(means / 40).sum()).tolist(), strict=True))


if __name__ == "__main__":
    folder, name = Path(sys.argv[1]), sys.argv[2]
    students.compute_dtype = lambda device: torch.float32  # bfloat16 would hide small errors
    for method, own in (
        ("iterlnl", {"rounds": 2, "buffer_length": 5}),
        ("universal", {"prototypes": 6}),
    ):
        for tune in ("head", "full"):
            run = bbda.adapt(
                method,
                ask,
                folder / "images",
                folder / f"{name}-{method}-{tune}",
                recipe="paper",
                tune=tune,
                backbone="test_vit",
                weights=folder / "weights.safetensors",
                image_size=48,
                epochs=3,
                batch_size=12,
                device="cpu",
                cache_dir=folder / f"cache-{name}",
                model_version="1",
                **own,
            )
            assert len(run.predictions) == 37
