import base64
import gzip
import io
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import numpy as np
import pytest
import tritonclient.http as triton
from huggingface_hub import InferenceClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import bbda
from bbda.images import scan
from bbda.settings.querying import QuerySettings
from bbda.shipping.server import serving
from bbda.sources import open_sources
from tests.shipping.clients import call

INFER = "/v2/models/any/infer"


def png(side):
    file = io.BytesIO()
    Image.new("1", (side, side)).save(file, "PNG")
    return file.getvalue()


def tensor(data, shape=(1,), datatype="BYTES"):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": list(shape), "data": data}]}


@pytest.fixture(scope="module")
def files(run):
    return [(run.target_dir / path).read_bytes() for path in run.paths]


def test_hugging_faces_client_gets_what_predict_gives(run, url, files):
    client = InferenceClient(url, token="unused")
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(client.image_classification, files))
    assert [reply[0].label for reply in replies] == run.predictions.labels
    scores = np.array([[item.score for item in reply] for reply in replies])
    assert scores.shape[1] == 5 and (np.diff(scores) <= 0).all()
    assert scores[:, 0] == pytest.approx(run.predictions.confidence, abs=0.02)
    everything = client.image_classification(files[0], top_k=1000)
    assert {item.label for item in everything} == {*run.classes, "unknown"}
    assert len(call(f"{url}/models/owner/name?top_k=6", files[0])[1]) == 6


@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_the_best_score_is_the_decision_at_any_threshold(run, files, threshold):
    with serving(run, unknown_threshold=threshold) as url:
        best = [max(call(url, file)[1], key=lambda item: item["score"]) for file in files[::6]]
    assert [item["label"] for item in best] == run.predictions.with_threshold(threshold).labels[::6]


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client(run, url, files, binary):
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("m")
        assert "classification" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("m")
        assert metadata["outputs"][0] == {"name": "scores", "datatype": "FP32", "shape": [-1, 6]}

        encoded = triton.InferInput("image", [len(files)], "BYTES")
        texts = files if binary else list(map(base64.b64encode, files))
        encoded.set_data_from_numpy(np.array(texts, dtype=object), binary_data=binary)
        result = client.infer("m", [encoded], request_id="7")
        assert result.get_response()["id"] == "7"
        assert [label.decode() for label in result.as_numpy("label")] == run.predictions.labels
        assert (result.as_numpy("scores").argmax(axis=1) == run.predictions.best_class).all()
        assert result.as_numpy("unknown_score") == pytest.approx(
            run.predictions.unknown_score, abs=0.02
        )

        pixels = triton.InferInput("pixels", [1, 20, 24, 3], "UINT8")
        pixels.set_data_from_numpy(np.array(Image.open(io.BytesIO(files[0])))[None], binary)
        top = triton.InferRequestedOutput("scores", binary_data=binary, class_count=2)
        best = client.infer("m", [pixels], outputs=[top]).as_numpy("scores")
        score, index, name = (best[0, 0].decode() if binary else best[0, 0]).split(":", 2)
        assert best.shape == (1, 2) and name == metadata["parameters"]["classes"][int(index)]
        assert float(score) == pytest.approx(result.as_numpy("scores")[0].max(), abs=1e-5)


def test_bad_requests_get_a_4xx_and_harm_no_other(run, url, files):
    good = base64.b64encode(files[0]).decode()
    requests = [
        ("", b"", 400),
        ("", b"not an image", 400),
        ("", files[0][:200], 400),
        ("", b"{broken", 400),
        ("", {"inputs": "photo.png"}, 400),
        ("", {"inputs": good, "parameters": [1]}, 400),
        ("", {"inputs": good, "parameters": {"function_to_apply": "sigmoid"}}, 400),
        ("?top_k=-1", files[0], 400),
        ("", png(1001), 413),
        ("", bytes(2**20 + 1), 413),
        ("/nowhere", files[0], 404),
        (INFER, b"", 400),
        (INFER, {"inputs": []}, 400),
        (INFER, tensor([good, "AAAA"], [2]), 400),
        (INFER, tensor([good], [2]), 400),
        (INFER, tensor([good], [10**9]), 413),
        (INFER, tensor([1, 2, 300], [1, 1, 1, 3], "UINT8"), 400),
        (INFER, tensor([0.1, 0.2, 0.3], [1, 1, 1, 3], "UINT8"), 400),
        (INFER, tensor([0.1, 0.2, 0.3], [1, 3, 1, 1], "FP32"), 400),
        (INFER, tensor([good]) | {"outputs": [{"name": "logits"}]}, 400),
    ]
    with ThreadPoolExecutor(8) as pool:
        pairs = [
            (pool.submit(call, url + path, body), pool.submit(call, url, files[0]))
            for path, body, _ in requests
        ]
    assert [bad.result()[0] for bad, _ in pairs] == [status for *_, status in requests]
    assert all(bad.result()[1]["error"] for bad, _ in pairs)
    assert {fine.result()[1][0]["label"] for _, fine in pairs} == {run.predictions.labels[0]}
    assert call(url, png(1000))[0] == 200


def test_requests_share_batches_and_a_failed_batch_stops_nothing(run, files, monkeypatch):
    model, sizes, failing = bbda.load(run.folder), [], threading.Event()
    score_pixels = model.score_pixels

    def watched(pixels):
        sizes.append(len(pixels))
        if failing.is_set():
            raise MemoryError
        return score_pixels(pixels)

    monkeypatch.setattr(model, "score_pixels", watched)
    with serving(model, max_batch=8) as url:
        failing.set()
        assert [call(url, files[0])[0] for _ in range(3)] == [500] * 3
        failing.clear()
        encoded = [base64.b64encode(file).decode() for file in files[:20]]
        assert call(url + INFER, tensor(encoded, [20]))[0] == 200
    assert sorted(sizes[-3:]) == [4, 8, 8]


def test_a_stalled_upload_gives_up_its_place(run, files, monkeypatch):
    monkeypatch.setattr("bbda.shipping.server._UPLOAD_SECONDS", 0.2)
    monkeypatch.setattr("bbda.shipping.server._MAX_OPEN_REQUESTS", 1)
    monkeypatch.setattr("bbda.shipping.server._SHUTDOWN_SECONDS", 0.2)
    with serving(run) as url:
        assert call(url, files[0], **{"Content-Length": str(len(files[0]) + 1)})[0] == 408
        monkeypatch.undo()
        assert call(url, files[0])[0] == 200


def test_the_token_guards_everything_but_health(run, files):
    with serving(run, token="s3cret") as url:
        assert call(url + "/health")[0] == 200
        assert call(url, files[0])[0] == call(url + "/v2/models/m")[0] == 401
        assert call(url, files[0], Authorization="Bearer s3creté")[0] == 401
        assert InferenceClient(url, token="s3cret").image_classification(files[0])


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_beyond_loopback_a_token_is_required(cli, tmp_path, host):
    outcome = cli("serve", tmp_path, "--host", host)  # no run there, so it could never listen
    assert outcome.exit_code == 2 and "BBDA_TOKEN" in outcome.stderr


def test_a_port_in_use_gets_a_message(cli, run, url):
    outcome = cli("serve", run.folder, "--port", url.rpartition(":")[2])
    assert outcome.exit_code == 2 and "another --port" in outcome.stderr


@pytest.mark.parametrize("path", ["", INFER])
def test_it_is_a_source_and_a_new_model_at_its_url_is_asked_anew(run, tmp_path, path):
    def ask(address):
        (source,) = open_sources([address + path], QuerySettings(cache_dir=tmp_path))
        answers = source.ask(images)
        return [answers.classes[best] for best in answers.probabilities().argmax(1)[images.rows]]

    images, model = scan(run.target_dir), bbda.load(run.folder)
    model.unknown_threshold = None
    with serving(model) as url:
        assert ask(url) == [run.classes[best] for best in run.predictions.best_class]
    model.classes = model.classes[::-1]
    with serving(model, port=int(url.rpartition(":")[2])) as url:
        assert ask(url) == [model.classes[best] for best in run.predictions.best_class]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_the_command_serves_until_it_is_terminated(run, files):
    command = [sys.executable, "-m", "bbda_cli", "serve", run.folder, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(b"".join(server.stdout.readline() for _ in range(3)))["url"]
            assert url.startswith("http://127.0.0.1:") and call(url, files[0])[0] == 200
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


def test_serving_from_python_gives_sigterm_back(run):
    before = signal.getsignal(signal.SIGTERM)
    bbda.serve(run, port=0, on_ready=lambda url: signal.raise_signal(signal.SIGTERM))
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_form_upload_is_an_image(url, files):
    def form(*parts):
        body = b"".join(
            b"--cut\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % part for part in parts
        )
        kind = {"Content-Type": "multipart/form-data; boundary=cut"}
        return call(url, body + b"--cut--\r\n", **kind)

    for file in files[::7]:
        upload = (b'name="file"; filename="a.png"', file)
        assert form(upload, (b'name="top_k"', b"2")) == call(url + "?top_k=2", file)
    for parts in ([], [upload, upload], [(b'name="file"', b"a.png")]):
        status, reply = form(*parts)
        assert status == 400 and "one file" in reply["error"]


def test_bad_gzip_is_the_clients_error_and_is_not_logged(run, files, caplog):
    with serving(run) as url:
        assert call(url, gzip.compress(files[0]), **{"Content-Encoding": "gzip"})[0] == 200
        assert call(url, files[0], **{"Content-Encoding": "gzip"})[0] == 400
    assert not [record for record in caplog.records if record.exc_info]


def test_metrics_count_requests_and_labels(run, files):
    with serving(run, token="s3cret") as url:
        token = {"Authorization": "Bearer s3cret"}
        statuses = [call(url, body, **token)[0] for body in (files[0], files[1], b"no image")]
        assert statuses == [200, 200, 400] and call(url + "/metrics")[0] == 401
        with urlopen(Request(url + "/metrics", headers=token)) as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
    values = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert (values["bbda_requests_total", "200"], values["bbda_requests_total", "400"]) == (2, 1)
    assert values["bbda_predictions_total", run.predictions.labels[0]] == 2
    assert values["bbda_request_duration_seconds_count",] == 3
