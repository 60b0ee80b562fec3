"""What a client's exception says of the provider."""

from collections.abc import Mapping
from contextlib import suppress

from bytebudget._formats.draft import dig
from bytebudget._plan.outcomes import Disconnected, Failure, Rejected

_HANG_UPS = (
    *("ReadError", "WriteError", "RemoteProtocolError"),
    *("ConnectionClosedError", "ServerDisconnectedError"),
)
_RESPONSE_FIELDS = ("response", "body", "details", "request_info", "fp")


def failure_of(error: Exception) -> Failure | None:
    """None for the application's own."""
    if any(kind.__name__ == "HTTPException" for kind in type(error).__mro__):
        return _hang_up(error)  # web frameworks raise these to answer their own clients
    response = getattr(error, "response", None)
    if isinstance(response, Mapping) and "Error" in response:  # botocore's
        status = error_status(dig(response, "ResponseMetadata", "HTTPStatusCode"))
        return Rejected(status, response["Error"], error)
    is_response = any(hasattr(error, name) for name in _RESPONSE_FIELDS)
    names = ("status_code", "code", "status") if is_response else ("status_code",)
    codes = (getattr(response, "status_code", None), *(getattr(error, n, None) for n in names))
    status = next(filter(None, map(error_status, codes)), None)
    body = getattr(error, "body", None)
    if not status and not (body and hasattr(error, "request")):  # an SDK's, from inside a stream
        return _hang_up(error)
    with suppress(Exception):  # a streamed body may not have been read
        text = getattr(response, "text", None)
        body = text if text and isinstance(text, str) else body
    return Rejected(status, body or getattr(error, "details", None) or str(error), error)


def error_status(code: object) -> int | None:
    return code if isinstance(code, int) and 400 <= code < 600 else None


def _hang_up(error: Exception) -> Disconnected | None:
    cause: BaseException | None = error
    for _ in range(8):
        if cause is None:
            break
        if type(cause).__name__ in _HANG_UPS or isinstance(
            cause, ConnectionResetError | BrokenPipeError
        ):
            return Disconnected(error)
        cause = cause.__cause__ or cause.__context__
    return None
