"""What each piece of media needs whatever the request's size: to go, a repair, or a download."""

from collections.abc import Collection
from typing import NamedTuple

from bytebudget._config.settings import Settings
from bytebudget._formats.draft import Path
from bytebudget._formats.image_tokens import seen_size
from bytebudget._formats.media import Media
from bytebudget._media import faults
from bytebudget._media.faults import Fault
from bytebudget._media.header import base64_length
from bytebudget._media.recipe import tightest
from bytebudget._plan.newest import is_newest, moved_on
from bytebudget._plan.passes import Inputs
from bytebudget._request import notes
from bytebudget._request.index import Index


class Triage(NamedTuple):
    gone: Collection[Media]
    """What an earlier call left out, or a request for a summary has no room for."""
    refused: list[Media]
    """What the provider would reject, and no repair can help."""
    faulty: dict[Media, Fault]
    remote: list[Media]
    moved_on: Path
    """From this place on, what the user attached and the model has not seen stays all the same."""


def triage(history: Index, inputs: Inputs, settings: Settings) -> Triage:
    state, overrides = inputs.state, inputs.state.overrides
    until = moved_on(history, inputs.rejected_at, state.old_parts)
    until = (len(history.messages),) if inputs.is_prefix else until
    found = Triage(dict.fromkeys(_gone(history, inputs)), [], {}, [], until)
    unseen_from = max((history.answered,), until)
    for media in history.media:
        if not media.removable or media in found.gone or notes.is_ours(media.text):
            continue
        is_unseen = media.is_instruction or (media.from_user and media.path >= unseen_from)
        fault = diagnose(history, media, settings)
        if fault and fault.reason == "corrupt":
            fault, is_refused = None, not is_unseen or faults.is_plainly_broken(media.data or "")
        else:
            is_refused = not is_unseen and _is_oversized(history, media, settings)
        if media.kind in overrides.unsupported or (
            overrides.rejected_media and notes.content_id(media) in overrides.rejected_media
        ):
            is_refused |= not (media.is_instruction or (is_unseen and is_newest(history, media)))
        if is_refused:
            found.refused.append(media)
        elif fault:
            found.faulty[media] = fault
        elif settings.inline_urls and media.url:
            found.remote.append(media)
    return found


def _gone(history: Index, inputs: Inputs) -> list[Media]:
    checkpoint = inputs.state.checkpoint
    if inputs.no_media:
        return [media for media in history.media if media.removable and media.text is None]
    if not (checkpoint and checkpoint.offloaded):
        return []
    earlier = {(inputs.call.position(at), id) for at, id in checkpoint.offloaded}
    return [media for media in history.media if (media.path[0], notes.content_id(media)) in earlier]


def diagnose(
    history: Index, media: Media, settings: Settings, edge: int | None = None
) -> Fault | None:
    if media.kind != "image" or not media.repairable or media.data is None:
        return None
    header = media.header
    if header and history.format.is_never_scaled(history.messages, media):
        edge = tightest(edge, max(seen_size(history.envelope.model, header.width, header.height)))
    return faults.diagnose(media.data, header, media.label, settings, edge=edge)


def _is_oversized(history: Index, document: Media, settings: Settings) -> bool:
    if document.kind != "document" or document.data is None:
        return False
    max_bytes = tightest(settings.max_document_bytes, settings.max_documents_bytes)
    if max_bytes is not None and base64_length(document.data) > max_bytes:
        return True
    return (
        settings.max_pdf_pages is not None and history.pages_of(document) > settings.max_pdf_pages
    )
