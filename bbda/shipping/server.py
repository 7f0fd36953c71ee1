"""The prediction server: its routes, its guards, and starting and stopping it."""

import asyncio
import hmac
import logging
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from bbda.errors import InputError
from bbda.listening import listening
from bbda.models.model import Model
from bbda.runs import Run
from bbda.settings.serving import ServeSettings
from bbda.shipping import hugging_face, open_inference
from bbda.shipping.loading import load
from bbda.shipping.metrics import ServerMetrics
from bbda.shipping.scoring import Scorer, TooLarge

logger = logging.getLogger(__name__)

VERSION_HEADER = "X-Model-Version"
_HEALTH_PATHS = ("/health", "/v2/health/live", "/v2/health/ready")
_METRICS_PATH = "/metrics"
_MAX_OPEN_REQUESTS = 256
_UPLOAD_SECONDS = 120
_SHUTDOWN_SECONDS = 10


def _is_servers_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for a malformed upload, though the client has been told already."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, web.RequestPayloadError | HttpProcessingError)


_connection_logger = logger.getChild("connections")
_connection_logger.addFilter(_is_servers_fault)


def serve(
    model: Model | Run | str | Path | None = None,
    *,
    on_ready: Callable[[str], None] | None = None,
    **options: Any,
) -> None:
    """Answer requests until the process is interrupted or terminated.

    Args:
        model: A model or a run; by default the latest run.
        on_ready: Called with the server's URL once it listens.
        options: The fields of `ServeSettings`.
    """
    stop = threading.Event()
    with ExitStack() as stack:
        url = stack.enter_context(serving(model, **{"port": ServeSettings.port, **options}))
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: stop.set())
            stack.callback(signal.signal, signal.SIGTERM, previous)
        logger.info("Serving at %s (Hugging Face form) and %s/v2/models/bbda/infer", url, url)
        if on_ready:
            on_ready(url)
        while not stop.wait(1):  # on Windows, Ctrl-C does not end an endless wait
            pass


@contextmanager
def serving(model: Model | Run | str | Path | None = None, **options: Any) -> Iterator[str]:
    """Serve from a background thread, by default on a free loopback port, and yield the URL."""
    settings = ServeSettings.from_options({"port": 0, **options})
    if not isinstance(model, Model):
        model = load(model, settings.device)
    runner = web.AppRunner(
        _application(model, settings),
        access_log=None,
        logger=_connection_logger,
        shutdown_timeout=_SHUTDOWN_SECONDS,
    )
    with listening(runner, settings.host, settings.port) as url:
        yield url


def _application(model: Model, settings: ServeSettings) -> web.Application:
    max_pixels = round(settings.max_megapixels * 10**6)
    scorer = Scorer(model, settings.unknown_threshold, settings.max_batch, max_pixels)

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"live": True, "ready": True})

    async def batching(application: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(scorer.run_batches())
        yield
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def name_version(request: web.Request, response: web.StreamResponse) -> None:
        response.headers[VERSION_HEADER] = scorer.version

    application = web.Application(
        middlewares=[_measuring(scorer.metrics), _errors_as_json, _admission(settings.token)],
        client_max_size=max(1, round(settings.max_upload_mb * 2**20)),
    )
    application.add_routes(hugging_face.routes(scorer) + open_inference.routes(scorer))
    # A GET where images are posted lets a client check the model's version for free.
    application.add_routes(web.get(path, health) for path in (*_HEALTH_PATHS, *hugging_face.PATHS))
    application.add_routes([web.get(_METRICS_PATH, scorer.metrics.reply)])
    application.cleanup_ctx.append(batching)
    application.on_response_prepare.append(name_version)
    return application


def _measuring(metrics: ServerMetrics) -> Middleware:
    @web.middleware
    async def measure(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST":  # health checks would drown the real work
            return await handler(request)
        started = time.perf_counter()
        with metrics.open_requests.track_inprogress():
            response = await handler(request)
        metrics.count_request(response.status, time.perf_counter() - started)
        return response

    return measure


def _admission(token: str | None) -> Middleware:
    """Turn a request away before its body is read, so that memory stays bounded."""
    open_requests = asyncio.Semaphore(_MAX_OPEN_REQUESTS)

    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in _HEALTH_PATHS:
            return await handler(request)
        if token and not _bears(request, token):
            message = "Send the server's token as `Authorization: Bearer TOKEN`."
            return _error(401, message, {"WWW-Authenticate": "Bearer"})
        if request.path == _METRICS_PATH:  # most wanted when the server is busy
            return await handler(request)
        if (request.content_length or 0) > request.client_max_size:
            raise TooLarge(f"The request is over the limit of {request.client_max_size:,} bytes.")
        if open_requests.locked():
            return _error(503, "The server is busy.", {"Retry-After": "1"})
        async with open_requests:
            try:  # a stalled upload must not keep its place for ever
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    await request.read()
            except TimeoutError:
                return _error(408, f"The upload took over {_UPLOAD_SECONDS} seconds.")
            return await handler(request)

    return admit


def _bears(request: web.Request, token: str) -> bool:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    texts = (text.strip().encode(errors="surrogateescape") for text in (given, token))
    return scheme.lower() == "bearer" and hmac.compare_digest(*texts)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except InputError as error:
        return _error(413 if isinstance(error, TooLarge) else 400, str(error))
    except web.HTTPError as error:
        return _error(error.status, error.text or error.reason)
    except (ConnectionError, web.RequestPayloadError):
        return _error(400, "The upload is incomplete or damaged.")
    except Exception:
        logger.exception("A request to %s failed.", request.path)
        return _error(500, "The model failed on this request.")


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)
