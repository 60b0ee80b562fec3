"""The `bytebudget` command. Each subcommand is a module, loaded only when it runs."""

import io
import logging
import sys
from importlib import import_module

from cyclopts import App

from bytebudget.console.display import printable
from bytebudget.errors import ByteBudgetError
from bytebudget.events import log

_COMMANDS = ("run", "serve", "explain", "fit", "diff", "simulate", "compress", "usage", "console")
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
    if sys.stdout is None:
        sys.exit("bytebudget: standard output is closed")
    try:
        try:
            app(arguments, result_action="return_value")
        finally:
            sys.stdout.flush()
    except ByteBudgetError as error:
        sys.exit(f"bytebudget: {printable(str(error))}")
    except OSError as error:  # each command reports on the files that it opens itself
        sys.stdout = None  # or flushing it at exit would complain too
        cause = printable(f"{error.filename or 'standard output'}: {error.strerror or error}")
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"bytebudget: {cause}")
