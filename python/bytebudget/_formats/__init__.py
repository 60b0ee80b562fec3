"""The wire formats, and how to tell which one a request is in."""

from functools import lru_cache
from typing import Literal, NamedTuple
from urllib.parse import unquote

from bytebudget import _core
from bytebudget._formats.anthropic import Anthropic
from bytebudget._formats.base import COMPACT, Format, Reply
from bytebudget._formats.bedrock import Bedrock
from bytebudget._formats.draft import Json
from bytebudget._formats.gemini import Gemini
from bytebudget._formats.openai_chat import OpenAIChat
from bytebudget._formats.openai_responses import OpenAIResponses
from bytebudget.errors import RequestError, SettingsError

FormatName = Literal["openai-chat", "openai-responses", "anthropic", "gemini", "bedrock"]

# From the most telling shape to the least
FORMATS: dict[str, Format] = {
    format.name: format
    for format in (Gemini(), Bedrock(), Anthropic(), OpenAIChat(), OpenAIResponses())
}
_COUNTING = {
    "/messages/count_tokens": "/messages",
    "/responses/input_tokens": "/responses",
    ":countTokens": ":generateContent",
}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise SettingsError(f"format = {name!r}: expected one of {', '.join(FORMATS)}", "format")
    return FORMATS[name]


def format_of(request: object) -> Format:
    """The format that plain data has the shape of."""
    if not isinstance(request, dict):
        raise RequestError(f"a request is a JSON object, not {type(request).__name__}")
    for format in FORMATS.values():
        if format.recognises(request):
            return format
    if "messages" in request:
        raise RequestError("its format is not one that the guard knows; format= can name it")
    raise RequestError('not a model request: it has no "messages", "input" or "contents"')


class Route(NamedTuple):
    """What a URL's path says."""

    format: Format | None
    base: str
    """The path up to where it names a model endpoint."""
    model: str = ""

    @property
    def name(self) -> str:
        return f"{self.format.name} {self.model}" if self.format else ""


@lru_cache(1024)
def route(path: str) -> Route:
    path = path.partition("?")[0].rstrip("/")
    for format in FORMATS.values():
        if match := format.route.search(path):
            return Route(
                format, path[: match.start()], unquote(match.groupdict().get("model") or "")
            )
    return Route(None, path)


def counted_path(path: str) -> str | None:
    """For a path that counts a request's tokens, the one that takes the request itself."""
    for counts, takes in _COUNTING.items():
        if path.endswith(counts):
            return path.removesuffix(counts) + takes
    return None


def read_reply(events: list[Json]) -> Reply | None:
    """What a reply says. Its own shape tells its format, which a text-only request's may not."""
    replies = (format.reply(events) for format in FORMATS.values())
    return next((reply for reply in replies if reply is not None), None)


def remote_images(request: object) -> list[str]:
    """The URL of each image that `request` only points to."""
    body = _core.plain(request)
    format = format_of(body)
    parts = _core.index(format.messages(body), format.schema, *COMPACT).media
    return [media.url for part in parts for media in format.media(*part) if media.url]
