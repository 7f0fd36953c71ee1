"""Calls a second against a 50 ms endpoint, and the time to load saved answers.

Run as `python -m benchmarks.querying [calls] [saved]`.
"""

import asyncio
import csv
import json
import multiprocessing
import resource
import socket
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web
from PIL import Image

from bbda.images import ImageSet, decode, scan
from bbda.settings.querying import QuerySettings
from bbda.sources import open_sources

LATENCY_SECONDS = 0.05
CONCURRENCY = 16
POSSIBLE = CONCURRENCY / LATENCY_SECONDS
SPAWN = multiprocessing.get_context("spawn")


def run_endpoint(listener: socket.socket) -> None:
    reply = json.dumps([{"label": f"class {index}", "score": 1 / 31} for index in range(31)])

    async def classify(request: web.Request) -> web.Response:
        await asyncio.gather(request.read(), asyncio.sleep(LATENCY_SECONDS))
        return web.json_response(text=reply)

    app = web.Application()
    app.router.add_post("/", classify)
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextmanager
def endpoint() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = SPAWN.Process(target=run_endpoint, args=(listener,))
        process.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
            post(url, b"wait until it is up")
            yield url
        finally:
            process.terminate()


def post(url: str, body: bytes) -> object:
    with urllib.request.urlopen(url, body) as reply:
        return json.load(reply)


async def post_all(url: str, bodies: list[bytes]) -> None:
    """What this machine and the endpoint allow: nothing is read, decoded, parsed or saved."""
    async with aiohttp.ClientSession() as session:

        async def work() -> None:
            while bodies:
                async with session.post(url, data=bodies.pop()) as reply:
                    await reply.read()

        await asyncio.gather(*(work() for _ in range(CONCURRENCY)))


def photos(folder: Path, count: int) -> ImageSet:
    """Distinct 300 px JPEGs, the size of Office-31's."""
    random = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (20, 20, 3), dtype=np.uint8))
        coarse.resize((300, 300)).save(folder / f"{number}.jpg", quality=90)
    return scan(folder)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def call_rates(scratch: Path) -> list[list[object]]:
    (scratch / "photos").mkdir()
    images = photos(scratch / "photos", 1600)
    files = [images.file(row) for row in range(len(images))]
    bodies = [file.read_bytes() for file in files]
    with endpoint() as url, ThreadPoolExecutor(CONCURRENCY) as threads:

        def plain(file: Path) -> object:
            decode(file)
            return post(url, file.read_bytes())

        settings = QuerySettings(concurrency=CONCURRENCY, cache_dir=scratch / "cache")
        (source,) = open_sources([url], settings)
        rates = {
            "bbda": len(files) / seconds(lambda: source.ask(images)),
            "16 threads of urllib, no cache or retries": len(files)
            / seconds(lambda: list(threads.map(plain, files))),
            "Ceiling: bare requests from memory": len(files)
            / seconds(lambda: asyncio.run(post_all(url, bodies))),
            "A plain loop": 20 / seconds(lambda: list(map(plain, files[:20]))),
        }
    return [[name, f"{rate:.0f}", f"{rate / POSSIBLE:.1%}"] for name, rate in rates.items()]


def write_saved(file: Path, form: str, rows: int, class_count: int) -> None:
    random = np.random.default_rng(0)
    names = [f"class_{index}" for index in range(class_count)]
    # A thousand different answers, repeated: writing would otherwise take longer than reading.
    answers = []
    for scores in random.dirichlet(np.full(class_count, 0.02), 1000).clip(min=1e-9):
        best = {names[at]: float(f"{scores[at]:.4g}") for at in np.argsort(-scores)[:5]}
        answers.append(
            {
                "wide": "@," + ",".join(map("{:.4g}".format, scores)) + "\n",
                "long": "".join(f"@,{name},{score}\n" for name, score in best.items()),
                "jsonl": json.dumps({"path": "@", "scores": best}) + "\n",
            }[form]
        )
    with file.open("w") as text:
        text.write(
            {"wide": f"path,{','.join(names)}\n", "long": "path,label,score\n"}.get(form, "")
        )
        text.writelines(answers[row % 1000].replace("@", f"{row:07}.jpg") for row in range(rows))


def load_with_bbda(file: Path, rows: int, class_count: int) -> float:
    paths = [f"{row:07}.jpg" for row in range(rows)]
    images = ImageSet(file.parent, paths, paths, np.arange(rows))
    return seconds(lambda: open_sources([file], QuerySettings())[0].ask(images))


def load_plainly(file: Path, rows: int, class_count: int) -> float:
    """A script for one known layout, with no checks, scales or unseen classes."""

    def load() -> None:
        row_of = {f"{row:07}.jpg": row for row in range(rows)}
        dense, column_of = np.zeros((rows, class_count), np.float32), dict[str, int]()
        with file.open() as text:
            if file.suffix == ".jsonl":
                records = map(json.loads, text)
                triples = ((r["path"], *pair) for r in records for pair in r["scores"].items())
            elif file.stem == "long":
                triples = ((r["path"], r["label"], r["score"]) for r in csv.DictReader(text))
            else:
                triples = ()
                for record in csv.DictReader(text):
                    row = row_of[record.pop("path")]
                    dense[row] = [float(score) for score in record.values()]
            for path, label, score in triples:
                dense[row_of[path], column_of.setdefault(label, len(column_of))] = float(score)
        dense /= dense.sum(axis=1, keepdims=True)

    return seconds(load)


def with_peak_memory(load: Callable[..., float], *arguments: object) -> tuple[float, float]:
    return load(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def loading_times(scratch: Path) -> Iterator[list[object]]:
    for title, form, rows, class_count in (
        ("Wide CSV", "wide", 60_000, 10),
        ("Long CSV, top 5", "long", 1_000_000, 345),
        ("JSON Lines, top 5", "jsonl", 1_000_000, 345),
    ):
        file = scratch / ("answers.jsonl" if form == "jsonl" else f"{form}.csv")
        write_saved(file, form, rows, class_count)
        cells: list[object] = [title, f"{rows:,} × {class_count}"]
        for load in (load_with_bbda, load_plainly):
            with ProcessPoolExecutor(1, SPAWN) as process:
                job = process.submit(with_peak_memory, load, file, rows, class_count)
                cells.append("{:.2f} s, {:.2f} GB".format(*job.result()))
        yield cells


def main() -> None:
    parts = sys.argv[1:] or ["calls", "saved"]
    tables = []
    with tempfile.TemporaryDirectory() as folder:
        if "calls" in parts:
            header = ["Client", "Calls a second", f"Share of {POSSIBLE:.0f}"]
            tables.append((header, call_rates(Path(folder))))
        if "saved" in parts:
            header = ["Saved answers", "Size", "bbda", "A script with no checks"]
            tables.append((header, list(loading_times(Path(folder)))))
    from benchmarks.timing import print_table  # loads torch, which would count as peak memory

    for table in tables:
        print_table(*table)


if __name__ == "__main__":
    main()
