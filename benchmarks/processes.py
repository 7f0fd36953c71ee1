"""Running the command line as a user does, and measuring the whole process."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Measured(NamedTuple):
    seconds: float
    peak_gigabytes: float
    output: str


def run_bbda(*arguments: object) -> Measured:
    started = time.perf_counter()
    command = [sys.executable, "-m", "bbda_cli", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(command)}")
    bytes_a_unit = 1 if sys.platform == "darwin" else 1024
    return Measured(time.perf_counter() - started, usage.ru_maxrss * bytes_a_unit / 1e9, output)
