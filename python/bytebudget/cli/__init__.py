"""The `bytebudget` command. Each subcommand is a module, loaded only when it runs."""

import sys

from cyclopts import App

from bytebudget.errors import ByteBudgetError

_COMMANDS = {
    "explain": "Show where a request's bytes are, and what fitting it would do.",
    "fit": "Print a request fitted to a limit.",
    "usage": "Show each model's cache hit rate, tokens and cost.",
    "compress": "Write copies of images that are small enough to send to a model.",
}


def main() -> None:
    app = App(name="bytebudget", help="Keep model requests under their byte cap.")
    for name, summary in _COMMANDS.items():
        app.command(f"bytebudget.cli.{name}:{name}", name=name, help=summary)
    try:
        app()
    except ByteBudgetError as error:
        sys.exit(f"bytebudget: {printable(str(error))}")


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
