"""The `bytebudget` command. Each subcommand is a module, loaded only when it runs."""

import logging
import sys
from importlib import import_module

from cyclopts import App

from bytebudget.errors import ByteBudgetError
from bytebudget.events import log

_COMMANDS = ("explain", "fit", "diff", "compress", "usage")


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    app = App(name="bytebudget", help="Keep model requests under their byte cap.")
    for name in [name for name in _COMMANDS if [name] == arguments[:1]] or _COMMANDS:
        app.command(getattr(import_module(f"{__name__}.{name}"), name))
    log.addHandler(logging.NullHandler())  # each command reports in its own words
    try:
        app(arguments, result_action="return_value")
    except ByteBudgetError as error:
        sys.exit(f"bytebudget: {printable(str(error))}")
    except BrokenPipeError:
        sys.stdout = None  # or flushing it at exit would complain too
        sys.exit(1)


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
