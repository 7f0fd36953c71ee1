import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import bbda

PROGRAM = Path(__file__).with_name("rank_program.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The same four runs by one process and, under torchrun, by two."""
    folder, random = tmp_path_factory.mktemp("ranks"), np.random.default_rng(0)
    (folder / "images").mkdir()
    for index in range(37):
        pixels = random.integers(0, 150, (40, 40, 3)) + 100 * np.eye(3, dtype=int)[index % 3]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"images/{index}.png")
    (folder / "images/broken.png").write_bytes((folder / "images/0.png").read_bytes()[:200])
    torch.manual_seed(0)
    network = timm.create_model("test_vit", img_size=48, num_classes=0)
    save_file(network.state_dict(), folder / "weights.safetensors")

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
    }
    for name, launcher in (("one", []), ("two", torchrun)):
        command = [sys.executable, *launcher, PROGRAM, folder, name]
        subprocess.run(command, env=environment, check=True, timeout=600)
    return folder


@pytest.mark.parametrize("tune", ["head", "full"])
@pytest.mark.parametrize("method", ["iterlnl", "universal"])
def test_two_ranks_match_one_process_at_the_same_global_batch(folder, method, tune):
    one, two = (bbda.open_run(folder / f"{name}-{method}-{tune}") for name in ("one", "two"))
    weights = [load_file(run.folder / "model.safetensors") for run in (one, two)]
    torch.testing.assert_close(*weights, atol=2e-4, rtol=1e-3)
    assert one.predictions.labels == two.predictions.labels
    assert two.record["counts"]["skipped"] == 1
    for name, curve in one.record["history"]["curves"].items():
        np.testing.assert_allclose(two.record["history"]["curves"][name], curve, atol=2e-3)


def test_the_leader_alone_asks_and_only_once(folder):
    assert (folder / "calls-two").read_text().split() == ["0"] * 37
