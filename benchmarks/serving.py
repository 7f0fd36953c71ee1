"""The throughput of `bbda serve` against `predict`, on the same model and images.

    python -m benchmarks.serving RUN [FOLDER]

The server is a process of its own. Its clients run on the same cores, and that counts against it.
`predict` starts from an empty cache each time; loading the model is timed for neither.
"""

import argparse
import asyncio
import json
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp

import bbda
from bbda.images import scan
from bbda.images.threads import chunks
from benchmarks.timing import best_seconds, print_table

Call = tuple[bytes, dict[str, str]]


def open_inference_call(files: list[bytes]) -> Call:
    data = b"".join(struct.pack("<I", len(file)) + file for file in files)
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(files)]}
    header = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]})
    return header.encode() + data, {"Inference-Header-Content-Length": str(len(header))}


async def send(url: str, calls: list[Call], clients: int) -> None:
    remaining = iter(calls)

    async def client() -> None:
        for body, headers in remaining:
            async with session.post(url, data=body, headers=headers) as reply:
                await reply.json()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(client() for _ in range(clients)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path, nargs="?", help="default: the run's images")
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    found = scan(arguments.folder or bbda.open_run(arguments.run).target_dir)
    paths = [found.file(index) for index in range(min(arguments.images, len(found)))]
    files = [path.read_bytes() for path in paths]
    single: list[Call] = [(file, {}) for file in files]
    batched = [open_inference_call(list(batch)) for batch in chunks(files, 16)]
    loads = {
        "Hugging Face form, 32 clients": ("/", single, 32),
        "Hugging Face form, 1 client": ("/", single, 1),
        "Open Inference v2, 4 clients of 16 images": ("/v2/models/bbda/infer", batched, 4),
    }

    model = bbda.load(arguments.run)
    command = [sys.executable, "-m", "bbda_cli", "serve", arguments.run, "--port", "0", "--json"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=subprocess.PIPE) as server,
    ):
        try:
            url = json.loads(b"".join(server.stdout.readline() for _ in range(3)))["url"]
            for number, path in enumerate(paths):
                shutil.copy(path, Path(folder, f"{number}{path.suffix}"))

            def predict() -> None:
                with tempfile.TemporaryDirectory() as cache:
                    model.predict(folder, cache_dir=cache)

            seconds = {"`predict`": best_seconds(predict, repeats=arguments.repeats)}
            for name, (route, *load) in loads.items():
                seconds[name] = best_seconds(
                    lambda call=(url + route, *load): asyncio.run(send(*call)),
                    repeats=arguments.repeats,
                )
        finally:
            server.terminate()
    print_table(
        ("Path", "Images a second", "Share of `predict`"),
        [
            (name, f"{len(files) / taken:,.1f}", f"{seconds['`predict`'] / taken:.0%}")
            for name, taken in seconds.items()
        ],
    )


if __name__ == "__main__":
    main()
