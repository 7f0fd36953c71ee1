"""Serving the labelling page on loopback, to the browser that was given its address alone."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from bbda.errors import BbdaError
from bbda.images.labels import NONE_OF_THESE
from bbda.listening import listening
from bbda.pages.rendering import render_page

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_OWN_HOSTS = (_LOOPBACK, "localhost")
_SHUTDOWN_SECONDS = 1
_HEADERS = {
    "Cache-Control": "no-store",
    # On top of the policy in the page itself, where `frame-ancestors` would have no effect.
    "Content-Security-Policy": "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

Responder = Callable[[], Any]
"""Does what one request asks, and returns the reply's JSON."""


class LabellingServer:
    """Requests arrive in a background thread, and `work` does what they ask, one at a time.

    So the responders need no lock, and Ctrl-C can interrupt the training of the new run.

    Args:
        responder_for: Takes a request's action and JSON. It gives None for an invalid request.
    """

    def __init__(
        self,
        run_folder: Path,
        label_file: Path,
        responder_for: Callable[[str, Any], Responder | None],
    ) -> None:
        self._responder_for = responder_for
        name, file = run_folder.resolve().name, str(label_file.absolute())
        self._html = render_page("label.html", name=name, file=file, none_label=NONE_OF_THESE)
        # In the path, not in a cookie, which a browser would send to every port of this host.
        self._token = secrets.token_urlsafe(24)
        self._ticket: str | None = secrets.token_urlsafe(24)
        self._requests = SimpleQueue[tuple[str, Responder, Future[Any]]]()

    @contextmanager
    def serving(self, port: int) -> Iterator[tuple[str, str]]:
        """Yield the page's address, and one that leads there only once.

        The second is for a browser's command line, which the machine's other users can read.
        """
        application = web.Application(middlewares=[self._guard])
        application.add_routes([web.get("/{key}/", self._page)])
        application.add_routes([web.post("/{key}/{action}", self._act)])
        application.on_response_prepare.append(_add_headers)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
        with listening(runner, _LOOPBACK, port) as root:
            yield f"{root}/{self._token}/", f"{root}/{self._ticket}/"

    def work(self) -> None:
        """Return once a request with the action `end` has succeeded."""
        while True:
            try:
                action, respond, reply = self._requests.get(timeout=1)
            except Empty:  # on Windows, Ctrl-C does not end an endless wait
                continue
            if reply.set_running_or_notify_cancel():
                try:
                    reply.set_result(respond())
                except Exception as error:
                    reply.set_exception(error)
                if action == "end" and reply.exception() is None:
                    return

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # Another site's name can be pointed at loopback, but its requests still carry that name.
        # The port is not compared, as an SSH tunnel may change it.
        is_own_host = request.host.partition(":")[0] in _OWN_HOSTS
        own_origin = f"http://{request.host}"
        if is_own_host and request.headers.get("Origin", own_origin) == own_origin:
            key = request.match_info.get("key", "")
            if _is_same(key, self._token):
                return await handler(request)
            if self._ticket and _is_same(key, self._ticket):
                self._ticket = None
                raise web.HTTPSeeOther(f"/{self._token}/")
        raise web.HTTPForbidden(text="Open the address that `bbda label` printed, in full.")

    async def _page(self, request: web.Request) -> web.Response:
        body = self._html.encode(errors="backslashreplace")
        return web.Response(body=body, content_type="text/html", charset="utf-8")

    async def _act(self, request: web.Request) -> web.Response:
        # A browser lets no other site post JSON without asking first, and nothing here says yes.
        if request.content_type != "application/json":
            raise web.HTTPUnsupportedMediaType(text="Send JSON.")
        action = request.match_info["action"]
        try:
            respond = self._responder_for(action, await request.json())
        except ValueError:
            respond = None
        if respond is None:
            raise web.HTTPBadRequest(text="The page sends no such request.")
        try:
            if action == "pictures":  # they need no turn, and so never wait for the model
                return web.json_response(await asyncio.to_thread(respond))
            reply = Future[Any]()
            self._requests.put((action, respond, reply))
            return web.json_response(await asyncio.wrap_future(reply))
        except (BbdaError, OSError) as error:
            raise web.HTTPConflict(text=str(error).encode(errors="replace").decode()) from error
        except Exception as error:
            logger.exception(f"The page's request {action!r} failed: {error!r}")
            raise web.HTTPInternalServerError(text="That failed. The terminal says why.") from error


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
