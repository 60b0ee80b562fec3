"""A request's measures, each by the name of the setting that caps it."""

from bytebudget._config.settings import Settings
from bytebudget._formats.media import Media
from bytebudget._media.header import base64_length
from bytebudget._request.index import Index


def measures_of(history: Index, settings: Settings, tokens: int | None) -> dict[str, int]:
    measures = {"limit": history.bytes, "window": tokens or 0}
    if not history.media:
        return measures
    documents = [m for m in history.media if m.kind == "document" and m.text is None]
    sizes = [(h.width, h.height) for h in (image.header for image in history.images) if h]
    counts_pages = settings.max_pdf_pages is not None  # which means parsing each file
    return measures | {
        "max_images": sum(history.images_in(media, settings) for media in history.media),
        "max_image_bytes": max(lengths(history.images), default=0),
        "max_image_edge": max(map(max, sizes), default=0),
        "max_image_patches": max((patches(*size) for size in sizes), default=0),
        "max_documents": len(documents),
        "max_document_bytes": max(lengths(documents), default=0),
        "max_documents_bytes": sum(lengths(documents)),
        "max_pdf_pages": sum(map(history.pages_of, documents)) if counts_pages else 0,
    }


def lengths(media: list[Media]) -> list[int]:
    """In base64 characters, of those that are inline."""
    return [base64_length(item.data) for item in media if item.data]


def patches(width: int, height: int) -> int:
    return -(-width // 32) * -(-height // 32)
