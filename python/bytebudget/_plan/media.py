"""The media pass: decide what stays, and only then have that repaired or downloaded."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from bytebudget._config.settings import Settings
from bytebudget._formats.draft import Path
from bytebudget._formats.image_tokens import seen_size
from bytebudget._formats.media import Media
from bytebudget._media import faults
from bytebudget._media.faults import Fault, Repaired
from bytebudget._media.header import base64_length
from bytebudget._media.recipe import tightest
from bytebudget._plan.eviction import Eviction, plan_eviction
from bytebudget._plan.needs import Encode, Fetch, Planning
from bytebudget._plan.newest import is_newest, moved_on
from bytebudget._plan.passes import Inputs, Notice, Rewrite
from bytebudget._records.limits import tightened
from bytebudget._request import notes
from bytebudget._request.edits import Edit, RemoveMedia, SetImage
from bytebudget._request.index import Index
from bytebudget.events import EventKind

_PART_BYTES = 128
_SLIGHT_GROWTH = 8192


class Unwanted(NamedTuple):
    """Media that are left out whatever the size, and what rejections allow."""

    gone: Collection[Media] = ()
    rejected_ids: Collection[str] = ()
    unsupported_kinds: Collection[str] = ()
    moved_on: Path = ()
    """From this place on, what the user attached and the model has not seen stays all the same."""
    was_rejected: bool = False


class MediaPlan(NamedTuple):
    rewrite: Rewrite
    eviction: Eviction
    growth: dict[Media, int]
    """What repair was expected to add to each image's bytes, at most."""


class _Triage(NamedTuple):
    refused: list[Media]
    """What the provider would reject, and no repair can help."""
    faulty: dict[Media, Fault]
    remote: list[Media]


def unwanted_in(history: Index, inputs: Inputs) -> Unwanted:
    state, gone = inputs.state, list[Media]()
    if inputs.no_media:
        gone = [media for media in history.media if media.removable and media.text is None]
    elif state.checkpoint and state.checkpoint.offloaded:
        earlier = {(inputs.call.position(at), id) for at, id in state.checkpoint.offloaded}
        gone = [
            media for media in history.media if (media.path[0], notes.content_id(media)) in earlier
        ]
    until = moved_on(history, inputs.rejected_at, state.old_parts)
    until = (len(history.messages),) if inputs.is_prefix else until
    overrides = state.overrides
    return Unwanted(
        gone, overrides.rejected_media, overrides.unsupported, until, bool(state.learned)
    )


def plan_media(
    history: Index, settings: Settings, window: int | None, unwanted: Unwanted, scope: bytes = b""
) -> Planning[MediaPlan]:
    """Bring the media of `history` within the settings. Downloads are shared within `scope`."""
    unseen_from = max((history.answered,), unwanted.moved_on)
    refused, faulty, remote = _triage(history, settings, unwanted, unseen_from)
    out = dict.fromkeys(unwanted.gone, notes.TO_SAVE_ROOM) | dict.fromkeys(refused, notes.REFUSED)
    lengths = {media: fault.planned for media, fault in faulty.items()}
    lengths |= dict.fromkeys(remote, settings.image_target * 4 // 3)
    growth = {media: _growth(media, length, settings) for media, length in lengths.items()}
    evidence = unwanted.moved_on, unwanted.was_rejected
    eviction = plan_eviction(history, settings, growth, out, window, *evidence)

    # Nothing is given up for growth that may not come: find out, and plan again.
    doubtful = [media for media, more in growth.items() if more > _SLIGHT_GROWTH]
    if doubtful and "limit" in eviction.causes:
        images, urls = [m for m in doubtful if m.data], [m for m in doubtful if not m.data]
        found = yield _encode({media: faulty[media] for media in images}, lengths_only=True)
        found += yield Fetch([media.url or "" for media in urls], settings, scope, True)
        for media, length in zip(images + urls, found, strict=True):
            growth[media] = _growth(media, length, settings)
        eviction = plan_eviction(history, settings, growth, out, window, *evidence)

    for media, length in eviction.shrunk.items():
        faulty[media] = faults.shrink(media.data or "", media.header, settings, length)
    scaled, scaled_at = _for_many_images(history, eviction, settings)
    faulty = {media: f for media, f in (faulty | scaled).items() if media not in eviction.out}
    remote = [media for media in remote if media not in eviction.out]
    repaired = (yield _encode(faulty)) if faulty else []
    uris = (yield Fetch([media.url or "" for media in remote], settings, scope)) if remote else []

    edits: dict[Media, Edit] = {
        media: RemoveMedia(media, placeholder, media in eviction.with_call)
        for media, placeholder in eviction.out.items()
    }
    inlined = {media: uri for media, uri in zip(remote, uris, strict=True) if uri}
    edits |= {m: SetImage(m, uri, uri[5 : uri.index(";")]) for m, uri in inlined.items()}
    breaks_at = max([*eviction.causes.values(), *_once_whole(history, refused), scaled_at])
    reasons: dict[str, list[Media]] = {}
    for media, result in reversed(list(zip(faulty, repaired, strict=True))):
        if edit := _repair_edit(media, result, settings, unseen_from):
            edits[media] = edit
            (reasons.setdefault(faulty[media].reason, []) if result else refused).append(media)
    ordered = [edits[media] for media in reversed(history.media) if media in edits]
    if scaled and history.after(ordered).bytes > settings.budget:
        # Scaling made files larger, which the plan did not know of.
        tighter = tightened(settings, {"max_image_edge": settings.many_images_edge or 0})
        tighter = replace(tighter, many_images=None)
        return (yield from plan_media(history, tighter, window, unwanted, scope))

    def notice(kind: EventKind, reason: str, what: str, media: Collection[Media]) -> Notice:
        newest = max((item.path[0] for item in media), default=0)
        return Notice(kind, reason, what, len(media), history.call_of(newest))

    cause = max(eviction.causes, key=eviction.causes.__getitem__, default="earlier")
    evicted = len(eviction.out.keys() - refused)
    notices = [
        Notice("offload", cause, "Left out {} images or files", evicted, breaks_at),
        notice("repair", "refused", "Left out {} images or files that would be refused", refused),
        notice("cut", "paste", "Left out {} attachments that cannot fit", eviction.unseen),
        notice("inline", "remote", "Inlined {} remote images", inlined),
        *(notice("repair", why, f"Repaired {{}} images: {why}", m) for why, m in reasons.items()),
    ]
    if scaled_at:
        what = "With {} images, earlier ones were scaled to a lower pixel cap"
        total = sum(media.kind == "image" for media in _still_sent(history, eviction))
        notices.append(Notice("repair", "many_images", what, total, scaled_at))
    rewrite = Rewrite(ordered, [each for each in notices if each.total], breaks_at)
    return MediaPlan(rewrite if ordered else Rewrite([]), eviction, growth)


def _triage(history: Index, settings: Settings, unwanted: Unwanted, unseen_from: Path) -> _Triage:
    found, gone = _Triage([], {}, []), set(unwanted.gone)
    for media in history.media:
        if not media.removable or media in gone or notes.is_ours(media.text):
            continue
        is_unseen = media.is_instruction or (media.from_user and media.path >= unseen_from)
        fault = _diagnose(history, media, settings)
        if fault and fault.reason == "corrupt":
            fault, is_refused = None, not is_unseen or faults.is_plainly_broken(media.data or "")
        else:
            is_refused = not is_unseen and _is_oversized(history, media, settings)
        if media.kind in unwanted.unsupported_kinds or (
            unwanted.rejected_ids and notes.content_id(media) in unwanted.rejected_ids
        ):
            is_refused |= not (media.is_instruction or (is_unseen and is_newest(history, media)))
        if is_refused:
            found.refused.append(media)
        elif fault:
            found.faulty[media] = fault
        elif settings.inline_urls and media.url:
            found.remote.append(media)
    return found


def _diagnose(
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


def _growth(media: Media, length: int, settings: Settings) -> int:
    """The most that a part gains when its image becomes `length` characters, or a placeholder."""
    before = base64_length(media.data or "")
    note = notes.RESCALED_BYTES if length != before else len("image/jpeg")
    return max(length - before + note, settings.placeholder_bytes + _PART_BYTES - media.size)


def _encode(faulty: dict[Media, Fault], lengths_only: bool = False) -> Encode:
    return Encode([(media.data or "", fault) for media, fault in faulty.items()], lengths_only)


def _once_whole(history: Index, refused: list[Media]) -> list[int]:
    """An attachment may have gone out whole for as long as it was the newest."""
    firsts = (history.call_of(media.path[0]) for media in refused if media.from_user)
    return [history.call_of(first) for first in firsts if first <= history.answered]


def _still_sent(history: Index, eviction: Eviction) -> list[Media]:
    return [
        media
        for media in history.media
        if media.kind in ("image", "document") and media.text is None
        if media not in eviction.out or (media.stand_in and media not in eviction.with_call)
    ]


def _for_many_images(
    history: Index, eviction: Eviction, settings: Settings
) -> tuple[dict[Media, Fault], int]:
    """Some providers lower their pixel cap for all images once a request has many.

    Returns the images to scale for that, and the end of the call that rescaled earlier ones.
    """
    many, edge = settings.many_images, settings.many_images_edge
    if not (many and edge) or len(sent := _still_sent(history, eviction)) <= many:
        return {}, 0
    scaled = {
        media: fault
        for media in sent
        if media not in eviction.out and (fault := _diagnose(history, media, settings, edge))
        if fault != _diagnose(history, media, settings)
    }
    crossed = sent[many].path[0]
    return scaled, history.call_of(crossed) if any(m.path[0] < crossed for m in scaled) else 0


def _repair_edit(
    media: Media, result: Repaired | None, settings: Settings, unseen_from: Path
) -> Edit | None:
    if result is None:
        is_whole = media.header is None or media.header.complete
        if is_whole and media.from_user and media.path >= unseen_from:
            return None  # only we may be unable to read it
        return RemoveMedia(
            media, notes.placeholder(media, notes.REFUSED, settings.placeholder_bytes)
        )
    if not result.changed:
        return None
    note = notes.rescaled(result.width, result.height, result.scale) if result.scale != 1 else None
    return SetImage(media, result.data, result.media_type, note)
