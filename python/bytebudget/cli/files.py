"""Reading a saved request, and the options that the commands share."""

import json
import sys
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from bytebudget.errors import RequestError
from bytebudget.formats import FormatName, format_named, format_of
from bytebudget.guard.api import Guard
from bytebudget.history.model import History

MOST_BYTES = 2**31

RequestFile = Annotated[
    str,
    Parameter(allow_leading_hyphen=True, help="A request body as JSON, or - for standard input."),
]
AsJson = Annotated[bool, Parameter(name="--json", negative=(), help="Print JSON for a program.")]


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


NO_LIMITS = Limits()


def read_request(file: str, format: FormatName | None = None) -> History:
    """Raises RequestError, with the file's name and the cause."""
    name = "standard input" if file == "-" else file
    try:
        with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as source:
            data = source.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise RequestError("larger than 2 GiB")
        request = json.loads(data)
        wire = format_named(format) if format else format_of(request)
        history = History.of(request, wire, wire.dialect)
        history.roles, history.media  # noqa: B018 - a malformed message shows here
    except OSError as error:
        raise RequestError(f"{name}: {error.strerror}") from None
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name}: not valid JSON: {error}") from None
    except (TypeError, AttributeError, LookupError):
        raise RequestError(f"{name}: its messages are not a list of message objects") from None
    return history
