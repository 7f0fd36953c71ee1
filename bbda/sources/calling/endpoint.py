"""An HTTP endpoint: a description's transport, request encoding and reply decoding, joined."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from bbda.errors import InputError
from bbda.files.class_files import read_class_descriptions, read_class_list
from bbda.sources.caching.first_format import first_format_identity
from bbda.sources.caching.identity import Identity, question_and_circumstances
from bbda.sources.calling.dispatch import Reply
from bbda.sources.failures import CallFailure, Kind, shorten
from bbda.sources.network.addresses import redacted_url
from bbda.sources.network.secrets import Secrets
from bbda.sources.network.transport import Connection
from bbda.sources.wire import open_inference
from bbda.sources.wire.chat import Chat
from bbda.sources.wire.decoding import ReplyDecoder
from bbda.sources.wire.description import Description
from bbda.sources.wire.encoding import Body, encode
from bbda.sources.wire.mistakes import check_description
from bbda.sources.wire.templates import fill, placeholders
from bbda.sources.wire.uploads import UploadRule, tensor_upload

logger = logging.getLogger(__name__)

_CONCURRENCY = 8


class Endpoint:
    def __init__(self, url: str, description: Description) -> None:
        settings, request = description.settings, description.request
        if description.tensor and description.protocol == "tf-serving":
            request = replace(request, item="{pixels}")
        self._description = description = replace(description, request=request)
        self._url = _completed(url, description)
        self._classes = sorted(read_class_list(settings.classes))
        self._values: dict[str, Any] = {
            "top_k": settings.top_k or None,
            "model": settings.api_model,
        }
        self.is_chat, self.tokens_used = description.reply.shape == "chat", Counter[str]()
        self._chat = None
        if self.is_chat:
            if not self._classes:
                raise InputError("A chat model needs your classes to choose from. Pass --classes.")
            self._chat = Chat(description, self._classes, read_class_descriptions(settings.classes))
        chat_values = self._chat.values(self._chat.phrasing) if self._chat else {}
        check_description(description, self._values | chat_values)

        self.secrets = secrets = Secrets()
        transport = replace(
            description.transport,
            query=fill(description.transport.query, self._values | chat_values),
            headers=fill(description.transport.headers, self._values | chat_values),
        )
        self.connection = Connection(self._url, transport, settings, secrets)
        self._request = replace(
            request, json=secrets.expand(request.json), item=secrets.expand(request.item)
        )
        self._decoder = ReplyDecoder(description.reply, self.connection)
        self._rule = UploadRule(settings.max_upload_side, request.min_side, request.max_bytes)
        self._served_model: open_inference.ServedModel | None = None

        self.name, self.protocol = secrets.scrub(redacted_url(url)), description.protocol
        self.upload_rule: dict[str, Any] | None = asdict(description.tensor or self._rule)
        self.concurrency = settings.concurrency or _CONCURRENCY
        takes_batches = request.body == "open-inference" or "items" in placeholders(request.json)
        self.images_per_call = (takes_batches and settings.images_per_call) or 1

    def identity(self) -> Identity:
        description, rule = self._description, self.upload_rule
        values = self._values | {"upload": rule, "question": self._chat and self._chat.question}
        return Identity(
            *question_and_circumstances(self._url, description, values),
            *first_format_identity(self._url, description, self._classes, rule),
        )

    async def current_version(self) -> str | None:
        reply = self._description.reply
        is_in_header = reply.version is None or reply.shape == "open-inference"
        if not is_in_header or self._description.transport.aws_service:
            return None
        async with self.connection.opened():
            return (await self.connection.head()).get(reply.version_header)

    def connected(self) -> AbstractAsyncContextManager[None]:
        return self.connection.opened()

    def prepare(self, file: Path, halvings: int) -> Any:
        tensor, window = self._description.tensor, self._description.settings.levels
        if tensor:
            return tensor_upload(file, tensor, window)
        return self._rule.upload(file, halvings, window)

    async def call(self, uploads: Sequence[Any]) -> Reply:
        if self._chat:
            return await self._converse(self._chat, uploads)
        request = self._request
        body, headers = await self._encode(uploads)
        try:
            response = await self.connection.send(body, headers)
        except CallFailure as failure:
            pattern = request.content_type and request.content_type_refused
            if pattern and re.search(pattern, failure.reply):
                self._request = replace(request, content_type=None)  # the body's own, then
                raise CallFailure(Kind.REPHRASED, str(failure)) from None
            raise
        return Reply(*self._decoder.decode(response, len(uploads)), len(body))

    async def _converse(self, chat: Chat, uploads: Sequence[Any]) -> Reply:
        phrasing = chat.phrasing
        request = replace(self._request, json=chat.template(self._request.json, phrasing))
        body, headers = encode(request, uploads, self._values | chat.values(phrasing))
        try:
            reply, version = self._decoder.decode_chat(await self.connection.send(body, headers))
        except CallFailure as failure:
            if chat.can_rephrase(failure, phrasing):
                raise CallFailure(Kind.REPHRASED, str(failure)) from None
            raise
        self.tokens_used.update(input=reply.usage[0], output=reply.usage[1])
        (text,) = self.secrets.scrub_labels((reply.text,))
        answer = chat.read(reply._replace(text=text), phrasing)
        unread = "" if answer.labels else shorten(self.secrets.scrub(text))
        return Reply([answer], version, len(body), reply.usage, unread)

    async def _encode(self, uploads: Sequence[Any]) -> Body:
        if self._request.body != "open-inference":
            return encode(self._request, uploads, self._values)
        if self._served_model is None:
            model = await open_inference.inspect_model(self.connection, self._description)
            self._served_model = model
            self.images_per_call = self._description.settings.images_per_call or model.batch_limit
        return self._served_model.encode(uploads)


def _completed(url: str, description: Description) -> str:
    """The address to call, which the user may have given only the start of."""
    address, mark, query = url.partition("?")
    rules, model = description.transport.url_rewrite, description.settings.api_model
    for pattern, replacement in zip(rules[::2], rules[1::2], strict=False):
        if not re.search(pattern, address):
            continue
        if "{model}" in replacement and not model:
            raise InputError(f"The {description.protocol} protocol needs --api-model.")
        name = (model or "").removeprefix("models/")
        address = re.sub(
            pattern, replacement.replace("{model}", quote(name, safe=":")), address, count=1
        )
        if "{model}" in "".join(rules) and name not in unquote(address):
            logger.warning(f"The URL names a model, so --api-model {model} is not used.")
        break
    return address + mark + query
