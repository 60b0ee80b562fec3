"""`wrap`: a client with every model call guarded. Each kind of client has a module here."""

from importlib import import_module
from typing import TypeVar, Unpack

from bytebudget.errors import SettingsError
from bytebudget.guard.api import Guard
from bytebudget.guard.options import Options

Client = TypeVar("Client")

# A class that a client derives from, and the module that wraps it. None of them imports an SDK.
_MODULES = {
    "openai._base_client.BaseClient": "stainless",
    "anthropic._base_client.BaseClient": "stainless",
    "google.genai.client.Client": "genai",
    "google.genai.client.AsyncClient": "genai",
    "botocore.client.BaseClient": "boto",
    "httpx2.Client": "http",
    "httpx2.AsyncClient": "http",
    "httpx.Client": "http",
    "httpx.AsyncClient": "http",
}


def wrap(client: Client, /, *, guard: Guard | None = None, **options: Unpack[Options]) -> Client:
    """A copy of `client`, of the same type, whose model calls all go through a guard.

    Takes `Guard`'s keywords, or a `guard` to share. `client` itself stays as it was. If it is
    already wrapped, the copy has the new guard in place of the old.
    """
    if not isinstance(guard, Guard | None):
        raise SettingsError(f"guard must be a Guard, not {type(guard).__name__}", "guard")
    if guard is not None and options:
        raise SettingsError(f"give {next(iter(options))} to the Guard, not beside it", "guard")
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(client).__mro__)
    module = next((_MODULES[name] for name in names if name in _MODULES), None)
    if module is None:
        raise TypeError(
            f"cannot wrap {type(client).__name__}: expected a client from openai, anthropic, "
            "google-genai, boto3, httpx2 or httpx. Guard.send works with any other."
        )
    wrapped: Client = import_module(f"{__name__}.{module}").wrap(client, guard or Guard(**options))
    return wrapped
