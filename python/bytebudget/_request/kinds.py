"""The two kinds of request: Python objects, and JSON that is already serialised."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec.structs import replace

from bytebudget import _core
from bytebudget._formats.base import Dialect, Format
from bytebudget._formats.draft import Json, without
from bytebudget._request.codec import encoded
from bytebudget._request.index import Envelope, Index, PageCount

Piece = bytes | tuple[int, int]


class Request(ABC):
    given: Any
    """As the caller gave it."""
    body: Any
    """As plain data."""
    is_serialised: bool

    def index(self, format: Format, dialect: Dialect, model: str, count_pages: PageCount) -> Index:
        """Both containers are copied: the caller may append while a stream is still being read."""
        body = self.body
        envelope = Envelope.of(dict(body), format, dialect, model, count_pages)
        index = Index.of(envelope, list(format.messages(body)))
        is_list = isinstance(body.get(format.history_key), list)  # or a string, for one message
        return index if is_list else replace(index, bytes=dialect.measure(body))

    @abstractmethod
    def render(self, sent: Index, is_edited: bool, budget: int) -> Any:
        """What the client is to send for `sent`: `given` itself, if that will do."""

    def as_objects(self, body: Json) -> Json:
        """A body that was made from this request, for the application's own code."""
        return body


class ObjectRequest(Request):
    is_serialised = False

    def __init__(self, given: object) -> None:
        self.given, self.body = given, _core.plain(given)

    def render(self, sent: Index, is_edited: bool, budget: int) -> Any:
        return sent.body if is_edited else self.given


class RawRequest(Request):
    """Its files are never copied out, and what an edit does not touch keeps its bytes.

    Raises:
        RequestError: It is malformed, too deep or ambiguous.
    """

    is_serialised = True

    def __init__(self, given: bytes, two_threads: bool = True) -> None:
        self.given = given
        self.body, self._spans = _core.read_json(given, two_threads)

    def render(self, sent: Index, is_edited: bool, budget: int) -> Any:
        """An index has the size of compact JSON. Looser JSON stays so only while there is room."""
        room = max(budget, sent.bytes)
        if not is_edited and len(self.given) <= room:
            return self.given
        pieces = self._pieces(sent, keeps_bytes=True)
        if sum(len(p) if isinstance(p, bytes) else p[1] - p[0] for p in pieces) > room:
            pieces = self._pieces(sent, keeps_bytes=False)
        return _core.splice(self.given, pieces)

    def as_objects(self, body: Json) -> Json:
        plain: Json = msgspec.to_builtins(body, enc_hook=str)
        return plain

    def _pieces(self, sent: Index, keeps_bytes: bool) -> list[Piece]:
        key, fields = sent.format.history_key, sent.envelope.fields
        messages, spans = self.body[key], self._spans[list(self.body).index(key)]
        kept = dict(zip(map(id, messages), spans, strict=True)) if keeps_bytes and spans else {}
        head: Piece
        tail: Piece
        if kept and list(map(id, fields.values())) == list(map(id, self.body.values())):
            head, tail = (0, spans[0][0]), (spans[-1][1], len(self.given))
        else:
            if sent.format.model_key not in self.body:  # the URL names it
                fields = without(fields, sent.format.model_key)
            head, tail = encoded({**without(fields, key), key: []})[:-2], b"]}"
        pieces = [head]
        for message in sent.messages:
            pieces += kept.get(id(message)) or encoded(message), b","
        return [*(pieces[:-1] if sent.messages else pieces), tail]
