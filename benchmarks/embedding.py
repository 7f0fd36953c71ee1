"""Embedding a folder from a cold cache, against plain timm and the libraries that speed it up.

python -m benchmarks.embedding [FOLDER] [--device cuda] [--backbone NAME] [--random-weights]

bbda's time includes scanning, hashing, preparing the network and writing the cache. The others are
exported, compiled and warmed up beforehand, and read images through a DataLoader. Plain timm runs
in float32 on a CPU, and in mixed precision with a worker a core on a GPU.

A CPU with AVX-512 is measured a second time with torch restricted to AVX2. ONNX Runtime and
OpenVINO cannot be restricted in the same way, so they are left out there. For OpenVINO's column,
`pip install --no-deps openvino` (its one other dependency sends usage statistics).
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from bbda.images import Preprocessing, scan
from bbda.images.threads import core_count
from bbda.models import siglip, timm_backbones
from bbda.models.default_vits import DINOV2, SIGLIP
from bbda.models.devices import compute_dtype, resolve_device
from bbda.models.embedding import embed
from bbda.models.encoder import Encoder, create_encoder
from bbda.models.weights import skipping_random_init
from benchmarks.decoding import write_photos
from benchmarks.timing import print_table

Network = Callable[[Tensor], Tensor]

AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
COLUMNS = ("Plain timm", "Autocast", "ONNX Runtime int8", "OpenVINO", "bbda")
CPU_BATCH = 8  # with few workers, the baseline's fastest setting
CPU_SAMPLE = 32  # the images that the slower contenders are timed on


class Photos(Dataset):
    def __init__(self, files: list[Path], settings: Preprocessing) -> None:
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

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(Image.open(self.files[index]).convert("RGB"))


@torch.inference_mode()
def plain_loop(network: Network, photos: Photos, device: torch.device) -> Tensor:
    on_gpu = device.type == "cuda"
    batch_size, workers = (64, core_count()) if on_gpu else (CPU_BATCH, core_count() // 4)
    loader = DataLoader(photos, batch_size, num_workers=workers, pin_memory=on_gpu)
    with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
        return torch.cat([network(batch.to(device, non_blocking=True)) for batch in loader]).cpu()


def encoder_for(backbone: str, random_weights: bool) -> Encoder:
    if backbone == SIGLIP and not random_weights:
        return siglip.image_encoder()
    torch.manual_seed(0)
    return create_encoder(backbone, pretrained=not random_weights)


def timm_model(encoder: Encoder) -> nn.Module:
    with skipping_random_init():
        network, _ = timm_backbones.create(encoder.backbone, encoder.preprocessing.size, False)
    network.load_state_dict(encoder.network.state_dict())
    return network.eval()


def onnx_runtime(exported: Path) -> Network:
    """Dynamic int8, per channel: the quantisation that, like bbda's, needs no calibration."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    quantised = exported.with_suffix(".int8")
    quantize_dynamic(exported, quantised, ["MatMul"], per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(quantised, options)
    return lambda batch: torch.from_numpy(session.run(None, {"images": batch.numpy()})[0])


def openvino(exported: Path) -> Network:
    """In bfloat16 where the CPU has it. OpenVINO's int8 needs calibration images."""
    from openvino import Core

    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = Core().compile_model(exported, "CPU", options)
    return lambda batch: torch.from_numpy(model(batch.numpy())[0])


def contenders(
    encoder: Encoder, device: torch.device, scratch: Path
) -> Iterator[tuple[str, Network]]:
    network = timm_model(encoder).to(device)
    yield "Plain timm", network
    if device.type != "cpu":
        return
    if compute_dtype(device) == torch.bfloat16:  # emulated, it is slower than float32
        yield "Autocast", torch.autocast("cpu", torch.bfloat16)(network.forward)
    if os.environ.get("ATEN_CPU_CAPABILITY"):
        return
    exported, size = scratch / f"{encoder.backbone}.onnx", encoder.preprocessing.size
    example = (torch.zeros(CPU_BATCH, 3, size, size),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, example, exported, input_names=["images"], dynamo=False)
    yield "ONNX Runtime int8", onnx_runtime(exported)
    if importlib.util.find_spec("openvino"):
        yield "OpenVINO", openvino(exported)


def compare(
    encoder: Encoder, device: torch.device, scratch: Path, read_seconds: Callable[[], float]
) -> list[str]:
    """One row of the table."""
    images = scan(scratch / "photos")
    sample = warm_up = len(images)
    if device.type == "cpu":
        sample, warm_up = min(sample - sample % CPU_BATCH, CPU_SAMPLE), CPU_BATCH
    files = [images.file(index) for index in range(sample)]
    rates, features = {}, {}
    with tempfile.TemporaryDirectory() as cache:
        start = read_seconds()
        found, _ = embed(encoder, scan(images.root, Path(cache)), device, Path(cache))
        rates["bbda"], features["bbda"] = len(images) / (read_seconds() - start), found[:sample]
    for name, network in contenders(encoder, device, scratch):
        plain_loop(network, Photos(files[:warm_up], encoder.preprocessing), device)
        start = read_seconds()
        features[name] = plain_loop(network, Photos(files, encoder.preprocessing), device)
        rates[name] = sample / (read_seconds() - start)

    def cell(name: str) -> str:
        cosine = torch.cosine_similarity(features[name].float(), features["Plain timm"].float())
        return f"{rates[name]:.1f} ({rates[name] / rates['Plain timm']:.1f}×, {cosine.mean():.3f})"

    others = [cell(name) if name in rates else "–" for name in COLUMNS[1:]]
    return [encoder.backbone, f"{rates['Plain timm']:.1f}", *others]


def collect_photos(arguments: argparse.Namespace, folder: Path, count: int) -> None:
    folder.mkdir()
    if arguments.folder is None:
        write_photos(folder, count, tuple(arguments.photo_size))
        return
    found = scan(arguments.folder)
    for index in range(min(count, len(found))):
        shutil.copy(found.file(index), folder / f"{index}{found.file(index).suffix}")


def measure(arguments: argparse.Namespace, device: torch.device, scratch: Path) -> None:
    read_seconds = time.process_time if arguments.cpu_time else time.perf_counter
    rows = [
        compare(encoder_for(backbone, arguments.random_weights), device, scratch, read_seconds)
        for backbone in arguments.backbone or (DINOV2, SIGLIP)
    ]
    place = torch.backends.cpu.get_cpu_capability() if device.type == "cpu" else device.type
    print_table([f"Images a second on {place} (speed-up, cosine to plain)", *COLUMNS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: generated JPEGs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backbone", action="append")
    parser.add_argument("--images", type=int, help="default: 200 on a CPU, 16,384 on a GPU")
    parser.add_argument("--photo-size", type=int, nargs=2, default=(640, 480))
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--prepared", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    if arguments.prepared:
        measure(arguments, device, arguments.prepared)
        return
    with tempfile.TemporaryDirectory() as scratch:
        count = arguments.images or (200 if device.type == "cpu" else 16_384)
        collect_photos(arguments, Path(scratch) / "photos", count)
        measure(arguments, device, Path(scratch))
        if device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512":
            # The libraries read these variables once, when they are loaded.
            again = [sys.executable, "-m", "benchmarks.embedding", *sys.argv[1:]]
            subprocess.run([*again, "--prepared", scratch], env=os.environ | AVX2_ONLY, check=True)


if __name__ == "__main__":
    main()
