"""The tool by which a model gets back what the guard has left out."""

from typing import Any

from bytebudget._formats import FormatName, format_named
from bytebudget._request.notes import recall_marker

_PARAMETERS = {
    "id": {"type": "string", "description": "The id that the note gives."},
    "offset": {"type": "integer", "description": "For a long text, the character to start from."},
}


def recall(id: str, offset: int = 0) -> str:
    """Get back an image, file or text that a [bytebudget: ...] note says was left out.

    Args:
        id: The id that the note gives.
        offset: For a long text, the character to start from.
    """
    # The guard finds this in the next request, and puts the content in its place.
    return recall_marker(id, offset)


def recall_schema(format: FormatName) -> dict[str, Any]:
    """The definition of `recall`, as an item for a request's list of tools."""
    properties = {name: dict(parameter) for name, parameter in _PARAMETERS.items()}
    schema = {"type": "object", "properties": properties, "required": ["id"]}
    description = "Get back an image, file or text that a [bytebudget: ...] note says was left out."
    return format_named(format).tool("recall", description, schema)
