"""Small images, a classifier of their colour, and a loopback server that can misbehave."""

import hashlib
import io
import json
import logging
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import numpy as np
from PIL import Image

from bbda.images import scan
from bbda.settings.querying import QuerySettings
from bbda.sources import open_sources

CHANNELS = ("red", "green", "blue")
DROP = object()
"""Return this from a handler to close the connection without a reply."""


def make_images(folder, count, side=16, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    for number in range(count):
        pixels = random.integers(0, 40, (side, side, 3)) + random.integers(5, 215, 3)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number:03}.png")
    return scan(folder)


def colour_shares(image):
    """The model: each channel's share of the brightness. Takes an image or its file's bytes."""
    if isinstance(image, bytes):
        image = Image.open(io.BytesIO(image))
    means = np.asarray(image.convert("RGB")).mean(axis=(0, 1))
    return dict(zip(CHANNELS, (means / means.sum()).tolist(), strict=True))


def records(image, label="label", score="score"):
    ranked = sorted(colour_shares(image).items(), key=lambda pair: -pair[1])
    return [{label: name, score: share} for name, share in ranked]


def expected(images):
    """(n, 3) in the order blue, green, red."""
    shares = [colour_shares(images.file(row).read_bytes()) for row in range(len(images))]
    return np.array([[row[name] for name in sorted(CHANNELS)] for row in shares])


def assert_right(answers, images, tolerance=1e-5):
    assert answers.classes == ("blue", "green", "red")
    assert answers.answered.all()
    np.testing.assert_allclose(answers.probabilities(), expected(images), atol=tolerance)


def open_source(spec, **options):
    return open_sources([spec], QuerySettings(**options))[0]


def ask(spec, images, wanted=None, **options):
    return open_source(spec, **options).ask(images, wanted)


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def digest(self):
        return hashlib.sha256(self.body).hexdigest()


class Server(ThreadingHTTPServer):
    """`handle(request)` returns a body, or (status, body) or (status, body, headers)."""

    request_queue_size = 128

    def __init__(self, handle, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.handle, self.pages, self.headers = handle, {}, {}
        self.requests, self.others = [], []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # the client gave up on a slow reply
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        url, server = urlsplit(self.path), self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body)
        if self.command in ("POST", "CONNECT"):
            server.requests.append(request)
            reply = server.handle(request)
        else:
            server.others.append(request)
            reply = server.pages.get(url.path, (404, ""))
        if reply is DROP:
            self.close_connection = True
            return
        status, content, headers = (
            (*reply, {})[:3] if isinstance(reply, tuple) else (200, reply, {})
        )
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **server.headers, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_CONNECT = do_POST

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(handle, tls=None):
    with Server(handle, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def hugging_face(request):
    return records(request.body)


GATEWAY_PAGE = "<html><head><title>Bad Gateway</title></head><body>" + "<p>filler</p>" * 5000
PASSING_FAULTS = {
    "429": lambda request: (429, "slow down", {"Retry-After": "0.01"}),
    "503": lambda request: (503, {"error": "Model is currently loading"}),
    "page": lambda request: (502, GATEWAY_PAGE),
    "500": lambda request: (500, "Internal Server Error"),
    "dropped": lambda request: DROP,
    "cut JSON": lambda request: '[{"label": "red", "sco',
    "error in a 200": lambda request: {"error": "worker died"},
    "empty list": lambda request: [],
    "NaN": lambda request: '[{"label": "red", "score": NaN}]',
    "other shape": lambda request: {"queued": 1},
}


@contextmanager
def stopping_at(words):
    """Yield an event that is set as soon as bbda logs these words."""
    stop, logger, handler = threading.Event(), logging.getLogger("bbda"), logging.Handler()
    handler.emit = lambda record: words in record.getMessage() and stop.set()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield stop
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
