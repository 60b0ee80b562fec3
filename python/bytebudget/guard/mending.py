"""The media stage: decide what stays, then mend only that, then write the edits."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import replace

from bytebudget.formats.draft import Draft
from bytebudget.formats.media import Media
from bytebudget.history import notes
from bytebudget.history.model import History
from bytebudget.history.offload import Plan, plan_offload
from bytebudget.images import repair
from bytebudget.images.header import base64_length
from bytebudget.limits.learned import tightened
from bytebudget.limits.settings import Settings

_DOWNLOADS_AT_ONCE = 8
_PART_BYTES = 128


@dataclass
class MediaEdits:
    history: History
    plan: Plan = field(default_factory=Plan)
    growth: dict[Media, int] = field(default_factory=dict)
    """What repair was expected to add to each image's bytes, at most."""
    refused: list[Media] = field(default_factory=list)
    repaired: dict[Media, str] = field(default_factory=dict)
    """With the reason for each."""
    inlined: list[Media] = field(default_factory=list)
    edited_at: int = 0
    """The end of the last call at which something already sent was changed."""


def edit_media(
    history: History,
    settings: Settings,
    window: int | None,
    gone: Collection[Media],
    refused_ids: Collection[str],
) -> MediaEdits:
    """
    Args:
        gone: Media that are left out whatever the size.
        refused_ids: Content that the provider has refused.
    """
    edits = MediaEdits(history)
    unwanted = dict.fromkeys(gone, notes.TO_SAVE_ROOM)
    faults: dict[Media, repair.Fault] = {}
    for media in history.media:
        if not media.removable or media in unwanted or notes.is_ours(media.text):
            continue
        fault = _diagnose(history, media, settings)
        if (
            (fault and fault.reason == "corrupt")
            or (refused_ids and notes.content_id(media) in refused_ids)
            or (media.kind == "document" and _is_oversized(history, media, settings))
        ):
            unwanted[media] = notes.REFUSED
            edits.refused.append(media)
        elif fault and media.data is not None:
            faults[media] = fault
            edits.growth[media] = _growth(media, media.data, fault, settings)
        elif settings.inline_urls and media.url:
            edits.growth[media] = settings.image_target * 4 // 3 + _PART_BYTES

    plan = edits.plan = plan_offload(history, settings, edits.growth, unwanted, window)
    edits.edited_at = max(plan.causes.values(), default=0)
    staying = [media for media in history.images if media not in plan.out]
    for media, length in plan.shrunk.items():
        assert media.data is not None
        faults[media] = repair.shrink(media.data, history.header(media), settings, length)
    as_planned = dict(faults)
    if settings.many_images and settings.many_images_edge:
        _hold_to_tighter_edge(edits, faults, settings)
    urls = [media for media in staying if media.url] if settings.inline_urls else []
    if plan.out or faults or urls:
        _write(edits, faults, _download(urls, settings), settings)
    if faults != as_planned and edits.history.bytes > settings.budget:
        # Scaling made files larger, which the plan did not know of.
        tighter = tightened(settings, {"max_image_edge": settings.many_images_edge or 0})
        return edit_media(history, replace(tighter, many_images=None), window, gone, refused_ids)
    return edits


def _diagnose(
    history: History, media: Media, settings: Settings, edge: int | None = None
) -> repair.Fault | None:
    if media.kind != "image" or not media.repairable or media.data is None:
        return None
    return repair.diagnose(media.data, history.header(media), media.label, settings, edge=edge)


def _is_oversized(history: History, document: Media, settings: Settings) -> bool:
    most_bytes, most_pages = settings.max_document_bytes, settings.max_pdf_pages
    return document.data is not None and (
        (most_bytes is not None and base64_length(document.data) > most_bytes)
        or (most_pages is not None and history.pages_of(document) > most_pages)
    )


def _growth(media: Media, data: str | bytes, fault: repair.Fault, settings: Settings) -> int:
    kept_size = fault.reason in ("label", "suspect")
    mended = fault.planned - base64_length(data) + (8 if kept_size else notes.RESCALED_BYTES)
    return max(mended, settings.placeholder_bytes + _PART_BYTES - media.size)


def _hold_to_tighter_edge(
    edits: MediaEdits, faults: dict[Media, repair.Fault], settings: Settings
) -> None:
    """Some providers lower their pixel cap for all images once a request has many."""
    history, many = edits.history, settings.many_images or 0
    sent = [m for m in history.media if m.kind in ("image", "document") and m not in edits.plan.out]
    for media in sent if len(sent) > many else ():
        fault = _diagnose(history, media, settings, settings.many_images_edge)
        if fault and fault != _diagnose(history, media, settings):
            faults[media] = fault
            edits.edited_at = max(edits.edited_at, history.call_of(sent[many].path[0]))


def _download(remote: list[Media], settings: Settings) -> dict[Media, str]:
    if not remote:
        return {}
    from bytebudget.images.remote import download, fresh

    def fetch(media: Media) -> str | None:
        return download(media.url or "", settings)

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        slow = {m: pool.submit(fetch, m) for m in remote if not fresh(m.url or "", settings)}
        found = {media: slow[media].result() if media in slow else fetch(media) for media in remote}
    return {media: uri for media, uri in found.items() if uri}


def _write(
    edits: MediaEdits,
    faults: dict[Media, repair.Fault],
    downloads: dict[Media, str],
    settings: Settings,
) -> None:
    history, plan = edits.history, edits.plan
    format, draft = history.format, Draft(history.messages)
    changed = bool(plan.out or downloads)
    for media in reversed(history.media):
        if media in plan.out:
            leave_out = format.remove_call if media in plan.with_call else format.replace_media
            leave_out(draft, media, plan.out[media])
        elif media in downloads:
            uri = downloads[media]
            format.set_image(draft, media, uri, uri[5 : uri.index(";")])
            edits.inlined.append(media)
        elif media in faults and media.data is not None:
            header, mended = history.header(media), repair.mend(media.data, faults[media])
            if mended is None:
                text = notes.placeholder(media, header, notes.REFUSED, settings.placeholder_bytes)
                format.replace_media(draft, media, text)
                edits.refused.append(media)
            elif mended.changed:
                format.set_image(draft, media, mended.data, mended.media_type)
                edits.repaired[media] = faults[media].reason
                if mended.scale != 1:
                    note = notes.rescaled(mended.width, mended.height, mended.scale)
                    format.annotate(draft, media, note)
            changed = changed or mended is None or mended.changed
    if changed:
        edits.history = history.with_messages(format.tidy(draft))
