"""When a request's images are re-encoded, and which of them."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from bytebudget._config.settings import Settings
from bytebudget._formats.media import Media
from bytebudget._media import reencoding
from bytebudget._media.faults import Fault
from bytebudget._plan.passes import Inputs
from bytebudget._request.index import Index

_STEPS_AHEAD = 4


def threshold(history: Index, settings: Settings) -> int | None:
    """The size from which a request would be summarised or lose media, and is re-encoded first."""
    if settings.images != "auto":
        return None
    trigger = settings.strategy == "compact" and not history.is_partial and settings.byte_trigger
    return min(settings.budget + 1, trigger or settings.budget + 1)


def is_near(history: Index, size: int, threshold: int) -> bool:
    """Whether to encode in the background: from halfway, or a few steps before the threshold."""
    steps = len(history.starts)
    return steps > 0 and size + max(size, _STEPS_AHEAD * size / steps) >= threshold


def settled_at(history: Index, inputs: Inputs) -> int:
    """The end of the call since which they are re-encoded whatever the size, or else 0."""
    state, position = inputs.state, inputs.call.position
    if state.settings.images != "auto":
        return 0
    if state.checkpoint and state.checkpoint.reencodes:
        return min(len(history.messages), position(state.checkpoint.made_at))
    at = state.overrides.reencoded_at and position(state.overrides.reencoded_at)
    return at if at <= len(history.messages) else 0


def of_image(
    history: Index, media: Media, settings: Settings, fault: Fault | None = None
) -> Fault | None:
    """How to re-encode an image, within the size that the repair of its `fault` would give."""
    if not (media.header and media.repairable and settings.images == "auto"):
        return None
    edge = max(fault.recipe.size) if fault and fault.recipe else None
    keeps_size = media.detail == "original" or history.format.is_never_scaled(
        history.messages, media
    )
    model = history.envelope.model or history.format.name  # Gemini's requests do not name it
    return reencoding.reencoding(media.header, settings, model, keeps_size, edge)


def instead_of(
    fault: Fault | None, history: Index, media: Media, settings: Settings
) -> Fault | None:
    """The same, falling back on that repair. None if there is nothing to gain."""
    if not (media.header and (smaller := of_image(history, media, settings, fault))):
        return None
    is_sound = fault is None or fault.reason in ("label", "suspect")
    if is_sound and reencoding.is_small_enough(media.header, smaller, settings):
        return None
    return replace(smaller, otherwise=fault) if fault else smaller


def of_images(
    history: Index, images: Iterable[Media], faulty: Mapping[Media, Fault], settings: Settings
) -> dict[Media, Fault]:
    found = ((media, instead_of(faulty.get(media), history, media, settings)) for media in images)
    return {media: fault for media, fault in found if fault}


def expected_size(history: Index, media: Media, settings: Settings | None) -> int:
    """A generous guess at a part's bytes, if it is re-encoded under `settings`."""
    fault = settings and of_image(history, media, settings)
    return min(media.size, fault.recipe.target) if fault and fault.recipe else media.size
