"""The media stage: decide what stays, then mend only that, then write the edits."""

from collections.abc import Callable, Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from bytebudget import _core
from bytebudget.formats.draft import Draft, Path
from bytebudget.formats.media import Media
from bytebudget.history import notes
from bytebudget.history.model import History
from bytebudget.history.offload import Plan, plan_offload
from bytebudget.images import repair
from bytebudget.images.header import base64_length
from bytebudget.images.memo import Memo
from bytebudget.images.recipe import tightest
from bytebudget.limits.learned import tightened
from bytebudget.limits.settings import Settings
from bytebudget.limits.vision import seen_size

_AT_ONCE = 4
_PART_BYTES = 128
_SLIGHT_GROWTH = 8192

# Outlives the images themselves, which a long history has too many of. A failure is not kept.
_known_lengths: Memo[int] = Memo(32 * 2**20, usable=bool)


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
    rescaled_at: int = 0
    """The end of the call at which the count of images lowered the pixel cap."""
    edited_at: int = 0
    """The end of the last call at which something already sent was changed."""


class Unwanted(NamedTuple):
    """Media that are left out whatever the size."""

    gone: Collection[Media] = ()
    rejected_ids: Collection[str] = ()
    unsupported_kinds: Collection[str] = ()
    moved_on: Path = ()
    """From this place on, what the user attached and the model has not seen stays all the same."""
    was_rejected: bool = False


def edit_media(
    history: History, settings: Settings, window: int | None, given: Unwanted, scope: bytes = b""
) -> MediaEdits:
    """Bring the media of `history` within the settings. Downloads are shared within `scope`."""
    edits = MediaEdits(history)
    unwanted = dict.fromkeys(given.gone, notes.TO_SAVE_ROOM)
    faults: dict[Media, repair.Fault] = {}
    remote: list[Media] = []
    unseen_from = max((history.answered,), given.moved_on)
    for media in history.media:
        if not media.removable or media in unwanted or notes.is_ours(media.text):
            continue
        is_unseen = media.is_instruction or (media.from_user and media.path >= unseen_from)
        fault = _diagnose(history, media, settings)
        is_rejected = media.kind in given.unsupported_kinds or (
            given.rejected_ids and notes.content_id(media) in given.rejected_ids
        )
        if fault and fault.reason == "corrupt":
            fault, is_refused = None, not is_unseen or repair.is_plainly_broken(media.data or "")
        else:
            is_refused = not is_unseen and _is_oversized(history, media, settings)
        is_kept = media.is_instruction or (is_unseen and history.is_newest(media, 0))
        if is_refused or (is_rejected and not is_kept):
            unwanted[media] = notes.REFUSED
            edits.refused.append(media)
        elif fault:
            faults[media] = fault
            edits.growth[media] = _growth(media, fault.planned, settings)
        elif settings.inline_urls and media.url:
            remote.append(media)
            edits.growth[media] = _growth(media, settings.image_target * 4 // 3, settings)

    downloads, evidence = _Downloads(settings, scope), (given.moved_on, given.was_rejected)
    plan = plan_offload(history, settings, edits.growth, unwanted, window, *evidence)
    # Nothing is given up for growth that may not come: find out, and plan again.
    doubtful = [media for media, growth in edits.growth.items() if growth > _SLIGHT_GROWTH]
    if doubtful and "limit" in plan.causes:
        for media, length in _lengths(doubtful, faults, downloads).items():
            edits.growth[media] = _growth(media, length, settings)
        plan = plan_offload(history, settings, edits.growth, unwanted, window, *evidence)
    edits.plan, edits.edited_at = plan, max(plan.causes.values(), default=0)
    for media in edits.refused:
        # It may have gone out whole for as long as it was the newest.
        if media.from_user and (first := history.call_of(media.path[0])) <= history.answered:
            edits.edited_at = max(edits.edited_at, history.call_of(first))

    for media, length in plan.shrunk.items():
        assert media.data is not None
        faults[media] = repair.shrink(media.data, history.header(media), settings, length)
    as_planned = dict(faults)
    if settings.many_images and settings.many_images_edge:
        _hold_to_tighter_edge(edits, faults, settings)
    remote = [media for media in remote if media not in plan.out]
    if plan.out or faults or remote:
        _write(edits, faults, downloads.of(remote), settings, unseen_from)
    if faults != as_planned and edits.history.bytes > settings.budget:
        # Scaling made files larger, which the plan did not know of.
        tighter = tightened(settings, {"max_image_edge": settings.many_images_edge or 0})
        return edit_media(history, replace(tighter, many_images=None), window, given, scope)
    return edits


def _diagnose(
    history: History, media: Media, settings: Settings, edge: int | None = None
) -> repair.Fault | None:
    if media.kind != "image" or not media.repairable or media.data is None:
        return None
    header = history.header(media)
    if header and history.format.is_never_scaled(history.messages, media):
        edge = tightest(edge, max(seen_size(history.frame.model, header.width, header.height)))
    return repair.diagnose(media.data, header, media.label, settings, edge=edge)


def _is_oversized(history: History, document: Media, settings: Settings) -> bool:
    most_bytes = tightest(settings.max_document_bytes, settings.max_documents_bytes)
    most_pages = settings.max_pdf_pages
    return (
        document.kind == "document"
        and document.data is not None
        and (
            (most_bytes is not None and base64_length(document.data) > most_bytes)
            or (most_pages is not None and history.pages_of(document) > most_pages)
        )
    )


def _growth(media: Media, length: int, settings: Settings) -> int:
    """The most that a part gains when its image becomes `length` characters, or a placeholder."""
    before = base64_length(media.data or "")
    note = notes.RESCALED_BYTES if length != before else len("image/jpeg")
    return max(length - before + note, settings.placeholder_bytes + _PART_BYTES - media.size)


def _lengths(
    images: list[Media], faults: dict[Media, repair.Fault], downloads: "_Downloads"
) -> dict[Media, int]:
    """The base64 length of each image once it is mended or downloaded."""
    settings = downloads.settings

    def key(media: Media) -> Hashable:
        if media.data is None:
            return (
                media.url,
                downloads.scope,
                settings.allow_hosts,
                settings.image_target,
                settings.image_formats,
            )
        return _core.digest(media.data), faults[media]

    def find(media: Media) -> int:
        if media.data is None:
            return base64_length(downloads.get(media) or "")
        mended = repair.mend(media.data, faults[media])
        return base64_length(mended.data) if mended else 0

    def length(media: Media) -> int:
        return _known_lengths.get(key(media), lambda _: find(media))

    _side_by_side(length, [media for media in images if key(media) not in _known_lengths])
    return {media: length(media) for media in images}


def _side_by_side(run: Callable[[Media], object], images: list[Media]) -> None:
    """Get slow work into its cache."""
    if len(images) > 1:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(run, images))


class _Downloads:
    """Each URL is asked for once in a plan, even if its server forbids keeping the answer."""

    def __init__(self, settings: Settings, scope: bytes) -> None:
        self.settings, self.scope = settings, scope
        self._uris: dict[str, str | None] = {}

    def get(self, media: Media) -> str | None:
        from bytebudget.images.remote import download

        if (url := media.url or "") not in self._uris:
            self._uris[url] = download(url, self.settings, self.scope)
        return self._uris[url]

    def of(self, remote: list[Media]) -> dict[Media, str]:
        if not remote:
            return {}
        from bytebudget.images.remote import fresh

        stale = {m.url: m for m in remote if not fresh(m.url or "", self.settings, self.scope)}
        _side_by_side(self.get, list(stale.values()))
        return {media: uri for media in remote if (uri := self.get(media))}


def _hold_to_tighter_edge(
    edits: MediaEdits, faults: dict[Media, repair.Fault], settings: Settings
) -> None:
    """Some providers lower their pixel cap for all images once a request has many."""
    history, plan, many = edits.history, edits.plan, settings.many_images or 0
    sent = [
        media
        for media in history.media
        if media.kind in ("image", "document") and media.text is None
        if media not in plan.out or (media.stand_in and media not in plan.with_call)
    ]
    for media in sent if len(sent) > many else ():
        fault = _diagnose(history, media, settings, settings.many_images_edge)
        if fault and media not in plan.out and fault != _diagnose(history, media, settings):
            faults[media] = fault
            if media.path[0] < (crossed := sent[many].path[0]):
                edits.rescaled_at = history.call_of(crossed)
                edits.edited_at = max(edits.edited_at, edits.rescaled_at)


def _write(
    edits: MediaEdits,
    faults: dict[Media, repair.Fault],
    downloads: dict[Media, str],
    settings: Settings,
    unseen_from: Path,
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
            is_unseen = media.from_user and media.path >= unseen_from
            if mended is None and is_unseen and (header is None or header.complete):
                continue  # only we may be unable to read it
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
