"""The options that `serve` and `run` share."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from cyclopts import Parameter


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Guarding:
    """The guard's settings."""

    limit: str | None = None
    """The byte cap, as in 16MiB. By default a preset's, or learned from a rejection."""
    max_images: int | None = None
    """The most images in a request."""
    window: int | None = None
    """The context window in tokens. By default that is left to the agent."""
    strategy: Literal["offload", "compact", "rolling"] | None = None
    """By default offload. The others make model calls of their own."""
    provider: str | None = None
    """A preset, or a row of the settings file."""
    config: str | None = None
    """The settings file, if not ./bytebudget.toml."""
    store: str | None = None
    """A SQLite file or a Redis URL, for the console and for other workers."""

    def options(self) -> dict[str, Any]:
        return asdict(self)


DEFAULTS = Guarding()
