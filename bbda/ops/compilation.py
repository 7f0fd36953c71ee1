"""Compiles the CUDA kernels on first use, for an installation that was built without nvcc."""

import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock
from torch.utils import cpp_extension

from bbda.errors import BbdaError
from bbda.files.storage import default_cache_dir

logger = logging.getLogger(__name__)


def compile_with_cuda(sources: Path) -> ModuleType:
    """Build the C++ and CUDA files under `sources`, or reuse an earlier build of them."""
    folder = default_cache_dir() / "kernels" / f"{sys.implementation.cache_tag}-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    patterns = ("*.cpp", "cpu/*.cpp", "cuda/*.cu")
    files = sorted(str(file) for pattern in patterns for file in sources.glob(pattern))
    try:
        cpp_extension.CUDA_HOME = _toolkit_folder()
        logger.info("Preparing bbda's CUDA kernels; the first time, they are compiled")
        with FileLock(folder / "bbda.lock"):
            # Some versions of torch wait for ever on the lock file of a build that was killed.
            (folder / "lock").unlink(missing_ok=True)
            return cpp_extension.load(
                "bbda_kernels",
                files,
                extra_cflags=["-O2", "-DBBDA_WITH_CUDA"],
                build_directory=str(folder),
            )
    except (OSError, RuntimeError, ImportError) as error:
        raise BbdaError(
            "bbda was installed without its CUDA kernels and could not compile them. Put nvcc "
            f"(from the CUDA toolkit) and ninja on PATH. The cause: {error}"
        ) from error


def _toolkit_folder() -> str:
    """Torch takes the folder above nvcc, which is wrong for a wrapper script, so nvcc is asked."""
    guess = cpp_extension.CUDA_HOME
    nvcc = shutil.which("nvcc", path=guess and Path(guess, "bin"))
    if not nvcc:
        raise FileNotFoundError("nvcc was not found.")
    plan = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True)
    top = re.search(r"^#\$ TOP=(.+)$", plan.stderr, re.MULTILINE)
    return top[1] if top else str(guess)
