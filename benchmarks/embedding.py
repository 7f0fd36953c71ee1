"""Embedding a folder from a cold cache, against a plain timm and DataLoader loop.

python -m benchmarks.embedding [FOLDER] [--device cuda] [--backbone NAME] [--random-weights]

The baseline runs in float32 on a CPU, and in mixed precision with a worker a core on a GPU. bbda's
time includes scanning, hashing, preparing the network and writing the cache.
"""

import argparse
import copy
import shutil
import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from bbda.images import scan
from bbda.images.threads import core_count
from bbda.models.devices import compute_dtype, resolve_device
from bbda.models.embedding import embed
from bbda.models.encoder import Encoder, create_encoder
from bbda.settings.training import DEFAULT_BACKBONE
from benchmarks.decoding import write_photos
from benchmarks.timing import best_seconds, print_table


class Photos(Dataset):
    def __init__(self, files: list[Path], encoder: Encoder) -> None:
        settings = encoder.preprocessing
        self.files = files
        self.transform = transforms.Compose(
            [
                transforms.Resize((settings.size,) * 2, transforms.InterpolationMode.BICUBIC),
                transforms.ToTensor(),
                transforms.Normalize(settings.mean, settings.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.files[index]).convert("RGB"))


@torch.inference_mode()
def plain_loop(network: torch.nn.Module, photos: Photos, device: torch.device) -> torch.Tensor:
    on_gpu = device.type == "cuda"
    # On a CPU, small batches and few workers are the baseline's fastest settings.
    batch_size, workers = (64, core_count()) if on_gpu else (8, core_count() // 4)
    loader = DataLoader(photos, batch_size, num_workers=workers, pin_memory=on_gpu)
    with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
        return torch.cat([network(batch.to(device, non_blocking=True)) for batch in loader]).cpu()


def matmul_rate(device: torch.device) -> float:
    """The best FLOP/s over a few square products, in the precision that embedding uses."""
    rates = []
    for side in (4096, 8192) if device.type == "cuda" else (1024, 1536, 2048):
        matrix = torch.randn(side, side, device=device).to(compute_dtype(device))
        seconds = best_seconds(lambda matrix=matrix: torch.nn.functional.linear(matrix, matrix))
        rates.append(2 * side**3 / seconds)
    return max(rates)


def flops_per_image(encoder: Encoder) -> int:
    size = encoder.preprocessing.size
    with FlopCounterMode(display=False) as counter:  # on the meta device, attention counts too
        copy.deepcopy(encoder).to("meta")(torch.zeros(1, size, size, 3, device="meta"))
    return counter.get_total_flops()


def compare(encoder: Encoder, folder: Path, device: torch.device, sample: int) -> list[str]:
    """One row of the table. The baseline is timed on the first `sample` images."""
    images = scan(folder)
    photos = Photos([images.file(i) for i in range(min(sample, len(images)))], encoder)
    network = copy.deepcopy(encoder.network).to(device)
    features = {}

    def run_plain() -> None:
        features["plain"] = plain_loop(network, photos, device)

    def run_bbda() -> None:
        with tempfile.TemporaryDirectory() as cache:
            features["bbda"] = embed(encoder, scan(folder, Path(cache)), device, Path(cache))[0]

    plain = len(photos) / best_seconds(run_plain, repeats=1)
    ours = len(images) / best_seconds(run_bbda, repeats=1)
    cosine = torch.cosine_similarity(features["plain"].float(), features["bbda"][: len(photos)])
    rate, peak = ours * flops_per_image(encoder), matmul_rate(device)
    return [
        encoder.backbone,
        f"{plain:.1f}",
        f"{ours:.1f}",
        f"{ours / plain:.1f}×",
        f"{rate / peak:.0%} of {peak / 1e9:,.0f} GFLOP/s",
        f"{cosine.mean():.4f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: generated JPEGs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backbone", action="append")
    parser.add_argument("--images", type=int, help="default: 400 on a CPU, 16,384 on a GPU")
    parser.add_argument("--photo-size", type=int, nargs=2, default=(640, 480))
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    count = arguments.images or (400 if device.type == "cpu" else 16_384)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if arguments.folder:
            found = scan(arguments.folder)
            for index in range(min(count, len(found))):
                shutil.copy(found.file(index), folder / f"{index}{found.file(index).suffix}")
        else:
            write_photos(folder, count, tuple(arguments.photo_size))
        rows = [
            compare(
                create_encoder(backbone, pretrained=not arguments.random_weights),
                folder,
                device,
                sample=min(count // 4, 96) if device.type == "cpu" else count,
            )
            for backbone in arguments.backbone or (DEFAULT_BACKBONE, "resnet50.tv_in1k")
        ]
    header = ["Plain, images/s", "bbda, images/s", "Speed-up", "Matrix rate", "Cosine to plain"]
    print_table([f"Embedding on {device.type}", *header], rows)


if __name__ == "__main__":
    main()
