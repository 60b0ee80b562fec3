"""The wire formats, and how to tell which one a request is in."""

from functools import lru_cache
from typing import Literal
from urllib.parse import unquote

from bytebudget import _core
from bytebudget.errors import RequestError, SettingsError
from bytebudget.formats.anthropic import Anthropic
from bytebudget.formats.base import COMPACT, Format, Reply
from bytebudget.formats.bedrock import Bedrock
from bytebudget.formats.draft import Json
from bytebudget.formats.gemini import Gemini
from bytebudget.formats.openai_chat import OpenAIChat
from bytebudget.formats.openai_responses import OpenAIResponses

FormatName = Literal["openai-chat", "openai-responses", "anthropic", "gemini", "bedrock"]

# From the most telling shape to the least
FORMATS: dict[str, Format] = {
    format.name: format
    for format in (Gemini(), Bedrock(), Anthropic(), OpenAIChat(), OpenAIResponses())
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
    raise RequestError('not a model request: it has no "messages", "input" or "contents"')


@lru_cache(1024)
def route(path: str) -> tuple[Format, str] | None:
    """The format of the model endpoint at a URL's path, and the model if the path names it."""
    for format in FORMATS.values():
        if match := format.route.search(path.partition("?")[0].rstrip("/")):
            return format, unquote(match.groupdict().get("model") or "")
    return None


def read_reply(body: Json) -> Reply | None:
    """What a reply says. Its own shape tells its format, which a text-only request's may not."""
    return next(filter(None, (format.reply(body) for format in FORMATS.values())), None)


def remote_images(request: object) -> list[str]:
    """The URL of each image that `request` only points to."""
    body = _core.plain(request)
    format = format_of(body)
    parts = _core.survey(format.messages(body), format.layout, *COMPACT).media
    return [media.url for part in parts for media in format.media(*part) if media.url]
