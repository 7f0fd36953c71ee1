"""Training steps: bbda's loop against the same step in plain PyTorch.

python -m benchmarks.steps [--device cuda] [--only head|full]
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision import datasets, transforms

from bbda import progress
from bbda.images import scan
from bbda.methods.iterlnl import SmallLosses
from bbda.methods.recipes import schedule_for
from bbda.methods.target import Target
from bbda.methods.universal import RegularisedSelfTraining
from bbda.models.devices import resolve_device
from bbda.models.encoder import create_encoder
from bbda.models.pixels import load_pixels
from bbda.settings.adaptation import IterLNLSettings, UniversalSettings
from bbda.training.loop import Trainer
from bbda.training.schedule import Schedule
from bbda.training.steps import Objective
from bbda.training.students import Pixels
from bbda.training.world import World
from benchmarks import eager
from benchmarks.timing import best_seconds, print_table

IMAGES, FEATURES, CLASSES = 2048, 384, 31
BACKBONE = "resnet50.tv_in1k"


def seconds_a_step(objective: Objective, schedule: Schedule, world: World, steps: int) -> float:
    """bbda's own loop, timed over the later two thirds of its steps."""
    marks: list[float] = []
    done, first = 0, steps // 3

    def mark() -> None:
        nonlocal done
        done += 1
        if done in (first, steps):
            if world.device.type == "cuda":
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

    with progress.checking(mark):
        Trainer(world, 0).fit(
            objective, replace(schedule, least_steps=steps, most_steps=steps), 0, ""
        )
    return (marks[1] - marks[0]) / (steps - first)


def eager_step(
    objective: Objective, schedule: Schedule, loss: Callable[[Tensor], Tensor]
) -> Callable[[], None]:
    """`loss(indices)` under autograd and torch.optim, with the schedule's optimiser."""
    optimiser = torch.optim.AdamW(objective.parameters(), schedule.learning_rate, weight_decay=0.01)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 10**6)
    order = torch.randperm(IMAGES, device=objective.student.index_device)
    batches = cycle(order.view(-1, schedule.batch_size))

    def step() -> None:
        optimiser.zero_grad()
        loss(next(batches)).backward()
        optimiser.step()
        rates.step()

    return step


def eager_iterlnl_loss(state: SmallLosses, indices: Tensor) -> Tensor:
    _, logits, _ = state.student.head.classify(state.student.view(indices))
    losses = functional.cross_entropy(logits, state.beliefs[indices], reduction="none")
    keep_rate = 1 - 0.5 * state.noise_rate
    buffers = state.buffers_by_class, state.cursors
    kept = eager.select_and_push(losses.detach(), state.labels[indices], *buffers, keep_rate)
    return (losses * kept).sum() / kept.sum().clamp(min=1)


def eager_universal_loss(state: RegularisedSelfTraining, indices: Tensor) -> Tensor:
    features, logits, _ = state.student.head.classify(state.student.view(indices))
    distillation = functional.cross_entropy(logits, state.targets[indices])
    entropy = -(logits.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1)
    low, high = entropy < math.log(CLASSES) / 2 - 0.5, entropy > math.log(CLASSES) / 2 + 0.5
    separation = sum(
        sign * (entropy * band).sum() / band.sum().clamp(min=1)
        for sign, band in ((1, low), (-1, high))
    )
    regulariser = eager.prototype_loss(features @ functional.normalize(state.prototypes).T, 0.05)
    return 0.5 * (distillation + separation + regulariser)


def head_rows(world: World) -> Iterator[tuple[str, float, float]]:
    target = Target(torch.randn(IMAGES, FEATURES, device=world.device), CLASSES, world)
    beliefs = torch.randn(IMAGES, CLASSES, device=world.device).mul(3).softmax(dim=1)

    def measure(
        objective: Objective, schedule: Schedule, loss: Callable[..., Tensor]
    ) -> tuple[float, float]:
        ours = min(seconds_a_step(objective, schedule, world, 900) for _ in range(3))
        return best_seconds(
            eager_step(objective, schedule, partial(loss, objective)), calls=300
        ), ours

    closed = IterLNLSettings()
    schedule = schedule_for("iterlnl", "default", "head", closed)
    student = target.student(target.new_head(projected_size=256), schedule)
    objective = SmallLosses(student, beliefs, 0.2, closed)
    yield "Head, IterLNL", *measure(objective, schedule, eager_iterlnl_loss)

    for count in (100, 1000):
        settings = UniversalSettings(prototypes=count)
        schedule = schedule_for("universal", "default", "head", settings)
        head = target.new_head(projected_size=128, hidden_size=128, is_cosine=True)
        student, prototypes = target.student(head, schedule), torch.randn(count, head.width)
        regularised = RegularisedSelfTraining(student, beliefs, prototypes, settings)
        yield (
            f"Head, UB²DA, {count:,} prototypes",
            *measure(regularised, schedule, eager_universal_loss),
        )


def write_photos(folder: Path, count: int) -> None:
    """JPEGs of 640 by 480 with about as much detail as a photograph."""
    random = np.random.default_rng(0)
    (folder / "class").mkdir(parents=True)
    for index in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (60, 80, 3), dtype=np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"class/{index}.jpg")


def plain_full_step(folder: Path, device: torch.device, batch_size: int) -> Callable[[], None]:
    """A DataLoader and torch.optim: float32 on a CPU, mixed precision on a GPU."""
    on_gpu = device.type == "cuda"
    views = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
    ]
    images = datasets.ImageFolder(folder, transforms.Compose(views))
    endless = torch.utils.data.RandomSampler(images, replacement=True, num_samples=10**7)
    workers = torch.get_num_threads() if on_gpu else 0
    batches = iter(
        torch.utils.data.DataLoader(
            images, batch_size, sampler=endless, num_workers=workers, pin_memory=on_gpu
        )
    )
    network: nn.Module = timm.create_model(BACKBONE, num_classes=CLASSES).to(device)
    optimiser = torch.optim.SGD(network.parameters(), 1e-3, momentum=0.9, nesterov=True)

    def step() -> None:
        pixels, labels = (part.to(device, non_blocking=True) for part in next(batches))
        optimiser.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = functional.cross_entropy(network(pixels), labels)
        loss.backward()
        optimiser.step()

    return step


def full_rows(world: World) -> Iterator[tuple[str, float, float]]:
    on_gpu = world.device.type == "cuda"
    settings = IterLNLSettings(batch_size=64 if on_gpu else 32)
    schedule = schedule_for("iterlnl", "default", "fine-tune", settings)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch) / "photos"
        write_photos(folder, 256)
        step = plain_full_step(folder, world.device, schedule.batch_size)
        plain = best_seconds(step, repeats=2, calls=60 if on_gpu else 1)
        del step

        encoder = create_encoder(BACKBONE, pretrained=False)
        cached, _ = load_pixels(scan(folder), encoder.preprocessing, Path(scratch))
        pixels = Pixels(cached, np.arange(len(cached)), world.device)
        target = Target(torch.empty(0), CLASSES, world, encoder, pixels)
        beliefs = torch.randn(len(cached), CLASSES, device=world.device).softmax(dim=1)
        objective = SmallLosses(target.student(target.new_head(), schedule), beliefs, 0.2, settings)
        ours = seconds_a_step(objective, schedule, world, 150 if on_gpu else 9)
    yield f"Full, ResNet-50, batch {schedule.batch_size}", plain, ours


def main() -> None:
    parts = {"head": head_rows, "full": full_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    world = World(resolve_device(options.device))
    rows = [
        (name, f"{1000 * plain:,.3f}", f"{1000 * ours:,.3f}", f"{plain / ours:.1f}×")
        for part in ([options.only] if options.only else parts)
        for name, plain, ours in parts[part](world)
    ]
    print_table(["Step", "Plain PyTorch, ms", "bbda, ms", "Speed-up"], rows)


if __name__ == "__main__":
    main()
