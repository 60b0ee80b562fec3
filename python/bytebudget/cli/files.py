"""Reading a saved request, and the options that the commands share."""

import json
import sys
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from bytebudget._api import Guard
from bytebudget._config.file import Config, Resolved
from bytebudget._formats import FormatName, format_named, format_of
from bytebudget._formats.draft import Path
from bytebudget._media.pdf import page_count
from bytebudget._request.index import Index
from bytebudget._request.kinds import RawRequest
from bytebudget.cli.output import report
from bytebudget.errors import RequestError

MAX_BYTES = 2**31

RequestFile = Annotated[str, Parameter(help="A request body as JSON, or - for standard input.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Limits:
    """Which limits apply."""

    limit: str | None = None
    """The byte cap, as in 16MiB or 4.5MB."""
    max_images: int | None = None
    """The most images in a request."""
    window: int | None = None
    """The context window in tokens."""
    provider: str | None = None
    """A preset, or a row of the settings file."""
    config: str | None = None
    """The settings file, if not ./bytebudget.toml."""
    format: FormatName | None = None
    """The wire format, if its shape does not tell."""

    def guard(self, **more: Any) -> Guard:
        return Guard(**asdict(self), **more)

    def resolve(self, history: Index) -> Resolved:
        keywords = {"limit": self.limit, "max_images": self.max_images, "window": self.window}
        config = Config(keywords, self.config, self.provider)
        return config.resolve("", history.envelope.model, history.format.name, report)


NO_LIMITS = Limits()


def read_request(file: str, format: FormatName | None = None) -> Index:
    """Raises RequestError, with the file's name and the cause."""
    name = "standard input" if file == "-" else file
    try:
        with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as source:
            data = source.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise RequestError("larger than 2 GiB")
        if not data or data.isspace():
            raise RequestError("it is empty")
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        try:
            raw = RawRequest(data)
        except RequestError:
            data.decode()  # if that is the cause, it is the one to name
            raise
        request = raw.body
        if isinstance(request, list):
            raise RequestError('it holds a list; a request is an object, as in {"messages": [...]}')
        wire = format_named(format) if format else format_of(request)
        if not isinstance(request, dict) or wire.history_key not in request:
            raise RequestError(f'not in the {wire.name} format: it has no "{wire.history_key}"')
        history = raw.index(wire, wire.dialect, "", page_count)
        for message in history.messages:  # a malformed one shows here
            wire.text(message), list(wire.calls(message)), list(wire.answers(message))
            list(map(wire.marker, wire.parts(message)))
        history.roles, history.tokens  # noqa: B018
    except OSError as error:
        raise RequestError(f"{name}: {error.strerror}") from None
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None
    except UnicodeError:
        raise RequestError(f"{name}: not UTF-8; save it as that") from None
    except (TypeError, AttributeError, LookupError):
        raise RequestError(f"{name}: its messages do not have the shape of its format") from None
    return history


def shown(path: Path) -> str:
    """A place in a request, as in messages[4].content[1]."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:]
