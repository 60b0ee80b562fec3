"""`wrap`: a client with every model call guarded. Each kind of client has a module here."""

from importlib import import_module
from typing import TypeVar, Unpack

from bytebudget.errors import SettingsError
from bytebudget.guard.api import Guard
from bytebudget.guard.options import Options

Client = TypeVar("Client")

# The package of a client's class, or of a class it derives from, and the module that wraps it
_MODULES = {
    "openai": "stainless",
    "anthropic": "stainless",
}


def wrap(client: Client, /, *, guard: Guard | None = None, **options: Unpack[Options]) -> Client:
    """A copy of `client`, of the same type, whose model calls all go through a guard.

    Takes `Guard`'s keywords, or a `guard` to share. `client` itself stays as it was.
    """
    if guard is not None and options:
        raise SettingsError(f"give {next(iter(options))} to the Guard, not beside it", "guard")
    packages = (kind.__module__.partition(".")[0] for kind in type(client).__mro__)
    module = next((_MODULES[package] for package in packages if package in _MODULES), None)
    if module is None:
        raise TypeError(
            f"cannot wrap {type(client).__name__}: expected a client from {', '.join(_MODULES)}. "
            "Guard.send works with any other."
        )
    wrapped: Client = import_module(f"{__name__}.{module}").wrap(client, guard or Guard(**options))
    return wrapped
