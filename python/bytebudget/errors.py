"""What bytebudget raises. A provider's own errors reach the caller unchanged."""


class ByteBudgetError(Exception):
    """The base of every error that bytebudget raises."""


class SettingsError(ByteBudgetError, ValueError):
    """A setting is unknown or has a value that cannot be used."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key
        """The setting at fault, if there is just one."""


class RequestError(ByteBudgetError, ValueError, TypeError):
    """A request is not JSON data, or is in no known format. The message names the path."""


class ImageError(ByteBudgetError, ValueError):
    """A picture is past the pixel limit, or is given in a form that cannot be used."""


class CompactionError(ByteBudgetError):
    """No summary can be asked for, or the request for one got an error response."""


class StoreError(ByteBudgetError):
    """A store cannot be read. Reports get this; a guarded call never does."""
