"""Both methods on very many made-up embeddings: 384 dimensions, 345 classes, top-5 answers.

python -m benchmarks.scale [--sizes 100000 1000000]
"""

import argparse
import json
import multiprocessing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.processes import run_bbda
from benchmarks.timing import print_table

FEATURES, CLASSES, TOP = 384, 345, 5
UNKNOWN_CLASSES = 100
_ROWS_A_CHUNK = 50_000


def write_target(folder: Path, count: int, true_classes: int) -> None:
    """One cluster for each class. The source is noisy and biased, and knows the first CLASSES."""
    torch.manual_seed(0)
    centres, bias = torch.randn(true_classes, FEATURES), 0.5 * torch.randn(CLASSES)
    truth = torch.randint(true_classes, (count,))
    paths = [f"class{label}/{row}" for row, label in enumerate(truth.tolist())]
    features = np.empty((count, FEATURES), np.float32)
    with (folder / "answers.csv").open("w") as answers:
        answers.write("path,label,score\n")
        for start in range(0, count, _ROWS_A_CHUNK):
            labels = truth[start : start + _ROWS_A_CHUNK]
            rows = slice(start, start + len(labels))
            features[rows] = (centres[labels] + 2.5 * torch.randn(len(labels), FEATURES)).numpy()
            signal = 3.5 * (labels[:, None] == torch.arange(CLASSES))
            top = (2 * (signal + bias + torch.randn(len(labels), CLASSES))).softmax(dim=1).topk(TOP)
            for path, names, scores in zip(
                paths[rows], top.indices.tolist(), top.values.tolist(), strict=True
            ):
                answers.writelines(
                    f"{path},class{k},{p:.4g}\n" for k, p in zip(names, scores, strict=True)
                )
    np.savez(folder / "embeddings.npz", embeddings=features, paths=paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--methods", nargs="+", default=["iterlnl", "universal"])
    options, rows = parser.parse_args(), []
    for method in options.methods:
        is_universal = method == "universal"
        for count in options.sizes:
            with TemporaryDirectory() as scratch:
                folder = Path(scratch)
                # In a process of its own, so that its memory is not counted as the command's.
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    pool.apply(
                        write_target, (folder, count, CLASSES + is_universal * UNKNOWN_CLASSES)
                    )
                seconds, gigabytes, _ = run_bbda(
                    *("adapt", method, "--source-api", folder / "answers.csv", "--device", "cpu"),
                    *("--target-dir", folder / "embeddings.npz", "--out", folder / "run"),
                    *(("--prototypes", 1000) if is_universal else ()),
                )
                scores = json.loads(run_bbda("eval", folder / "run", "--json").output)
            metric = "h_score" if is_universal else "accuracy"
            change = f"{100 * scores['source'][metric]:.1f} → {100 * scores[metric]:.1f}"
            rows.append((method, f"{count:,}", f"{seconds:.0f}", f"{gigabytes:.1f}", change))
    print_table(["Method", "Embeddings", "Seconds", "Peak GB", "Accuracy or H-score"], rows)


if __name__ == "__main__":
    main()
