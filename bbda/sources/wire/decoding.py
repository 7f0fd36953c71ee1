"""From a reply's body to each image's scores, by the description's paths."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jmespath
from jmespath.exceptions import JMESPathError

from bbda.errors import InputError
from bbda.sources.failures import CallFailure, Kind, shorten, status_within
from bbda.sources.network.transport import Connection, Response
from bbda.sources.reading.scores import RawAnswer, is_vector
from bbda.sources.reading.shapes import NotAnAnswer, named_scores, read_answer
from bbda.sources.wire import open_inference
from bbda.sources.wire.chat import ChatReply
from bbda.sources.wire.description import ReplyPaths

_PATHS = (
    *("items", "answer", "labels", "scores", "ids", "error", "item_error", "version"),
    *("text", "finish_reason", "tokens", "usage"),
)
_OTHER_LENGTHS_IN_A_ROW = 4  # more than the tries of one image


class Decoded(NamedTuple):
    """A result for each image of a call, and the model's version if it is given."""

    results: list[RawAnswer | CallFailure]
    version: str | None


class ReplyDecoder:
    def __init__(self, reply: ReplyPaths, connection: Connection) -> None:
        self._reply, self._connection = reply, connection
        self._vector_length = self._other_lengths = 0
        self._paths = {}
        for name in _PATHS:
            if expression := getattr(reply, name):
                try:
                    self._paths[name] = jmespath.compile(expression)
                except JMESPathError:
                    raise InputError(f"[reply] {name} = {expression!r} is no JMESPath.") from None

    def decode(self, response: Response, count: int) -> Decoded:
        content = self._content(response)
        try:
            items, version = self._items(content, count), self._version(response, content)
        except (NotAnAnswer, JMESPathError) as error:
            raise self._unusable(error, content) from None
        return Decoded([self._result(item) for item in items], version)

    def decode_chat(self, response: Response) -> tuple[ChatReply, str | None]:
        content = self._content(response)
        try:
            text, reason = self._find("text", content), self._find("finish_reason", content)
            if text is None and reason is None:
                raise NotAnAnswer("it is no chat reply of this protocol")
            tokens = [
                (token, {str(other): float(logprob) for other, logprob in options or []})
                for token, options in self._find("tokens", content) or []
            ]
            read, *written = (int(count or 0) for count in self._find("usage", content) or [0])
            text = "".join(part for part in _as_list(text) if part is not None)
            reply = ChatReply(text, str(reason or ""), tokens, (read, sum(written)))
            return reply, self._version(response, content)
        except (ValueError, TypeError) as error:
            raise self._unusable(error, content) from None

    def _content(self, response: Response) -> Any:
        try:
            content = json.loads(response.body)
        except (ValueError, RecursionError):
            raise self._unusable("it is not JSON", response.body.decode(errors="replace")) from None
        try:
            self._refuse_error("error", content, response.headers)
        except JMESPathError as error:
            raise self._unusable(error, content) from None
        return content

    def _version(self, response: Response, content: Any) -> str | None:
        parts = _as_list(self._find("version", content))
        version = ".".join(str(part) for part in parts if part not in (None, ""))
        return response.headers.get(self._reply.version_header) or version or None

    def _find(self, name: str, content: Any) -> Any:
        return self._paths[name].search(content) if name in self._paths else None

    def _refuse_error(self, name: str, content: Any, headers: Mapping[str, str]) -> None:
        error = self._find(name, content)
        if error and not isinstance(error, float):  # a float is the score of a class "error"
            text = f"an error in the reply: {_text(error)}"
            raise self._connection.failure(status_within(error), headers, text)

    def _items(self, content: Any, count: int) -> list[Any]:
        if self._reply.shape == "open-inference":
            items = open_inference.read_outputs(content, count, self._reply.output_name)
        else:
            items = self._find("items", content) if self._reply.items else [content]
        if not isinstance(items, list):
            raise NotAnAnswer(f"it has no list at {self._reply.items!r}")
        if len(items) != count:
            raise NotAnAnswer(f"it has {len(items)} items for {count} images")
        return items

    def _result(self, item: Any) -> RawAnswer | CallFailure:
        try:
            self._refuse_error("item_error", item, {})
            scores = self._scores(item)
            if not scores.labels and not self._reply.may_be_empty:
                raise NotAnAnswer("it is empty")
            self._check_length(scores)
        except CallFailure as failure:
            return failure
        except (NotAnAnswer, JMESPathError) as error:
            return self._unusable(error, item)
        return scores

    def _check_length(self, scores: RawAnswer) -> None:
        """A vector that is cut short would pass for one whose last classes are unseen."""
        if is_vector(scores):
            length = self._vector_length = self._vector_length or len(scores.labels)
            self._other_lengths = 0 if len(scores.labels) == length else self._other_lengths + 1
            problem = f"it has {len(scores.labels)} scores, and others have {length}"
            if self._other_lengths >= _OTHER_LENGTHS_IN_A_ROW:
                raise CallFailure(Kind.FATAL, f"its classes have changed midway: {problem}")
            if self._other_lengths:
                raise NotAnAnswer(problem)

    def _scores(self, item: Any) -> RawAnswer:
        found = {name: self._find(name, item) for name in ("answer", "labels", "scores")}
        for name, value in found.items():
            if value is None and name in self._paths:
                raise NotAnAnswer(f"it has nothing at {getattr(self._reply, name)!r}")
        if self._reply.labels and self._reply.scores:
            labels, scores = _as_list(found["labels"]), _as_list(found["scores"])
            ids = self._find("ids", item)
            return named_scores(labels, scores, ids if ids and len(ids) == len(labels) else None)
        value = next((value for value in found.values() if value is not None), item)
        answer = read_answer(value, is_json=True)
        # Any address may be taken for this protocol, and any server may say "ok" or {"done": 1}.
        is_keyed = isinstance(value, dict) and len(value) == 1 and (*value,) == answer.labels
        is_bare = isinstance(value, str | int) or (is_keyed and answer.values[0].is_integer())
        if self._reply.shape == "records" and is_bare:
            raise NotAnAnswer("it is no list of {label, score}; check --protocol")
        return answer

    def _unusable(self, reason: object, content: Any) -> CallFailure:
        reason, shown = (shorten(self._connection.scrub(t)) for t in (str(reason), _text(content)))
        return CallFailure(Kind.MALFORMED, f"the reply is no answer, as {reason} ({shown})")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
