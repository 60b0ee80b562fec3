"""Calls whose body is already serialised: an HTTP client's, and boto3's `invoke_model`."""

from dataclasses import dataclass
from typing import Any

from bytebudget.events import Event
from bytebudget.guard.api import Guard
from bytebudget.guard.codec import encoded, parsed
from bytebudget.guard.context import Endpoint
from bytebudget.guard.effects import Send
from bytebudget.integrations import calls

_WHY_UNREAD = {
    "signed": "is already signed, so wrap the SDK's client instead",
    "compressed": "is already compressed",
    "streamed": "is uploaded as a stream",
    "not_json": "is not strict JSON",
}


@dataclass(frozen=True, slots=True)
class Body:
    endpoint: Endpoint
    data: Any

    def rewritten(self, send: Send) -> tuple[str | None, bytes]:
        """The other model that `send` asks for, if any, and what goes in place of this body."""
        model, data = None, send.request
        if send.summary and self.endpoint.format:
            model, data = calls.summary_model(self.endpoint.format, self.data, data)
        return model, encoded(data)


class Reader:
    """Reads one client's bodies, and warns once of each cause for which it cannot."""

    def __init__(self, guard: Guard) -> None:
        self._warn_once = guard._context.warn_once

    def read(
        self, host: str, path: str, key: str | None, content: bytes | bytearray
    ) -> Body | None:
        """None unless this is a model call with a history."""
        if (data := parsed(content)) is None:
            self.warn("not_json")
        endpoint = calls.endpoint_of(host, path, data, key, given_bytes=len(content))
        return Body(endpoint, data) if endpoint else None

    def warn(self, why: str) -> None:
        message = f"Requests go out unguarded where the body {_WHY_UNREAD[why]}."
        self._warn_once(Event("warning", "unguarded", message, source=why))
