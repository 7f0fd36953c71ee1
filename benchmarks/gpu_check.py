"""Everything that needs a GPU, in order: sanitizers, CUDA tests, then benchmarks.

python -m benchmarks.gpu_check [--only sanitizers|tests|benchmarks]
"""

import argparse
import os
import subprocess
import sys

_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "cuda"]
_KERNEL_TESTS = [f"tests/ops/test_{name}.py" for name in ("selection", "assignment", "ranks")]
_SANITIZER = ["compute-sanitizer", "--kernel-name", "kns=bbda", "--error-exitcode", "9", "--tool"]
_BENCHMARK = [sys.executable, "-m"]

STAGES = {
    "sanitizers": [
        [*_SANITIZER, tool, *_PYTEST, *_KERNEL_TESTS]
        for tool in ("memcheck", "racecheck", "synccheck")
    ],
    "tests": [[*_PYTEST, f"tests/{folder}"] for folder in ("ops", "models", "training")],
    "benchmarks": [
        [*_BENCHMARK, "benchmarks.kernels", "--device", "cuda"],
        [*_BENCHMARK, "benchmarks.steps", "--device", "cuda"],
        [*_BENCHMARK, "benchmarks.embedding", "--device", "cuda", "--random-weights"],
    ],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=STAGES)
    only = parser.parse_args().only
    for stage in [only] if only else STAGES:
        print(f"== {stage}", flush=True)
        if stage == "benchmarks":  # one at a time, alone on the GPU
            codes = [subprocess.call(command) for command in STAGES[stage]]
        else:
            # With torch's memory pool, a stray access would land inside an allocation.
            uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if stage == "sanitizers" else {}
            running = [
                subprocess.Popen(command, env=os.environ | uncached) for command in STAGES[stage]
            ]
            codes = [process.wait() for process in running]
        if any(codes):
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
