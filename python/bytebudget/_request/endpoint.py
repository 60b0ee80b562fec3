"""Where a request goes."""

from msgspec import Struct

from bytebudget._config.file import host_of
from bytebudget._formats import FormatName, format_named, route
from bytebudget._formats.base import Dialect, Format


class Endpoint(Struct, frozen=True, kw_only=True):
    """As far as it is known."""

    host: str = ""
    """With its port, if it has one."""
    base_path: str = ""
    route: str = ""
    """The URL's path up to where it names a model endpoint, and which kind that is."""
    model: str = ""
    """The model, where the URL names it and the body does not."""
    format: Format | None = None
    dialect: Dialect | None = None
    api_key: str | None = None
    """A static key, never a token that rotates. It is only ever hashed."""
    namespace: str | None = None
    fits_only: bool = False
    """Whether the provider writes a summary here, so that the guard makes none of its own."""
    counts_only: bool = False
    """Whether the provider only counts the request's tokens, so that this is no model call."""
    has_own_window: bool = False
    """Whether the caller is an agent that manages its token window itself."""

    @classmethod
    def at(
        cls, url: str | None = None, format: FormatName | None = None, namespace: str | None = None
    ) -> "Endpoint":
        """A URL may lack its scheme, or be a path alone."""
        place = str(url or "").partition("?")[0]
        _, slash, path = place.split("://", 1)[-1].partition("/")
        found = route(slash + path)
        return cls(
            host=place and host_of(place),
            base_path=found.base,
            route=found.name,
            model=found.model,
            format=format_named(format) if format else found.format,
            namespace=namespace,
        )

    def __repr__(self) -> str:
        return f"<Endpoint {self.host}>"
