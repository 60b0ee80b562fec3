"""The `bytebudget` command. Each subcommand is a module, loaded only when it runs."""

import io
import logging
import sys
from importlib import import_module

from cyclopts import App

from bytebudget.console.display import printable
from bytebudget.errors import ByteBudgetError
from bytebudget.events import log

_COMMANDS = ("explain", "fit", "diff", "simulate", "compress", "usage", "console")
_HELP = """Keep model requests under their byte cap, and their prompt cache warm.

Example: bytebudget explain request.json --limit 16MiB"""


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    app = App(name="bytebudget", help=_HELP, help_format="plaintext")  # Markdown is slow to load
    for name in [name for name in _COMMANDS if [name] == arguments[:1]] or _COMMANDS:
        command = getattr(import_module(f"{__name__}.{name}"), name)
        app.command(command, sort_key=_COMMANDS.index(name))
    log.addHandler(logging.NullHandler())  # each command reports in its own words
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(arguments, result_action="return_value")
        sys.stdout.flush()
    except ByteBudgetError as error:
        sys.exit(f"bytebudget: {printable(str(error))}")
    except BrokenPipeError:
        sys.stdout = None  # or flushing it at exit would complain too
        sys.exit(1)
