"""The pass for media and old results. It takes the first step that is enough: repair, re-encode,
leave out.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from bytebudget._config.settings import Settings
from bytebudget._formats.draft import Path
from bytebudget._formats.media import Data, Media
from bytebudget._media import faults
from bytebudget._media.faults import Fault, Repaired
from bytebudget._media.header import base64_length
from bytebudget._plan import recall, reencoding
from bytebudget._plan.eviction import Eviction, plan_eviction
from bytebudget._plan.needs import Encode, EncodeAhead, Fetch, Planning
from bytebudget._plan.passes import Inputs, Notice, Rewrite
from bytebudget._plan.triage import Triage, diagnose, triage
from bytebudget._records.limits import tightened
from bytebudget._request import notes
from bytebudget._request.edits import Edit, RemoveMedia, SetImage
from bytebudget._request.index import Index
from bytebudget.events import EventKind

_PART_BYTES = 128
_SLIGHT_GROWTH = 8192


class MediaPlan(NamedTuple):
    rewrite: Rewrite
    eviction: Eviction
    growth: dict[Media, int]
    """What each image's new data was expected to add to its bytes, at most."""
    reencoded_at: int = 0
    """The end of the call since which images are re-encoded, if they are."""


class _Decision(NamedTuple):
    eviction: Eviction
    growth: dict[Media, int]
    reencoded_at: int = 0
    smaller: Mapping[Media, Fault] = {}
    """The images whose data re-encoding changes."""


def plan_media(
    history: Index, inputs: Inputs, settings: Settings | None = None
) -> Planning[MediaPlan]:
    """Bring the media of `history` within the settings, by default those in force."""
    settings = settings or inputs.state.settings
    found = triage(history, inputs, settings)
    decision = yield from _decide(history, inputs, settings, found)
    eviction, growth, reencoded_at, smaller = decision

    as_written = set(eviction.in_vain)
    faulty = found.faulty | {m: fault for m, fault in smaller.items() if m not in as_written}
    for media, length in eviction.shrunk.items():
        start = reencoding.of_image(history, media, settings, found.faulty.get(media))
        faulty[media] = faults.shrink(media.data or "", media.header, settings, length, start)
    scaled, scaled_at = _for_many_images(history, decision, settings)
    faulty = {media: f for media, f in (faulty | scaled).items() if media not in eviction.out}
    remote = [media for media in found.remote if media not in eviction.out]
    repaired = (yield Encode(_jobs(faulty))) if faulty else []
    uris = (yield _fetch(remote, inputs, settings)) if remote else []

    edits: dict[Media, Edit] = {
        media: RemoveMedia(media, placeholder, media in eviction.with_call)
        for media, placeholder in eviction.out.items()
    }
    inlined = {media: uri for media, uri in zip(remote, uris, strict=True) if uri}
    edits |= {m: SetImage(m, uri, uri[5 : uri.index(";")]) for m, uri in inlined.items()}
    refused, unseen_from = list(found.refused), max((history.answered,), found.moved_on)
    breaks_at = max([*eviction.causes.values(), *_once_whole(history, refused), scaled_at])
    reasons: dict[str, list[Media]] = {}
    for (media, fault), result in reversed(list(zip(faulty.items(), repaired, strict=True))):
        if edit := _repair_edit(media, result, settings, unseen_from):
            edits[media] = edit
            reason = (fault if result and result.is_reencoded else fault.otherwise or fault).reason
            (reasons.setdefault(reason, []) if result else refused).append(media)
    ordered: list[Edit] = list(eviction.cleared.values())  # first, since these move no part
    ordered += (edits[media] for media in reversed(history.media) if media in edits)
    if scaled and history.after(ordered).bytes > settings.budget:
        # Scaling made files larger, which the plan did not know of.
        tighter = tightened(settings, {"max_image_edge": settings.many_images_edge or 0})
        return (yield from plan_media(history, inputs, replace(tighter, many_images=None)))

    def notice(kind: EventKind, reason: str, what: str, media: Collection[Media]) -> Notice:
        newest = max((item.path[0] for item in media), default=0)
        return Notice(kind, reason, what, len(media), history.call_of(newest))

    cause = max(eviction.causes, key=eviction.causes.__getitem__, default="earlier")
    evicted, reencoded = len(eviction.out.keys() - refused), reasons.pop("reencode", [])
    # Only images that an earlier call sent as they were make that a rewrite.
    oldest = min((media.path[0] for media in smaller), default=len(history.messages))
    rewritten_at = reencoded_at if history.call_of(oldest) < reencoded_at else 0
    notices = [
        Notice("repair", "reencode", "Re-encoded {} images", len(reencoded), rewritten_at),
        Notice("offload", cause, "Left out {} images or files", evicted, breaks_at),
        Notice("offload", cause, "Cleared {} tool results", len(eviction.cleared), breaks_at),
        notice("repair", "refused", "Left out {} images or files that would be refused", refused),
        notice("cut", "paste", "Left out {} attachments that cannot fit", eviction.unseen),
        notice("inline", "remote", "Inlined {} remote images", inlined),
        *(notice("repair", why, f"Repaired {{}} images: {why}", m) for why, m in reasons.items()),
    ]
    if scaled_at:
        what = "With {} images, earlier ones were scaled to a lower pixel cap"
        total = sum(media.kind == "image" for media in _still_sent(history, eviction))
        notices.append(Notice("repair", "many_images", what, total, scaled_at))
    told = [each for each in notices if each.total]
    rewrite = Rewrite(ordered, told, max(breaks_at, rewritten_at)) if ordered else Rewrite([])
    return MediaPlan(rewrite, eviction, growth, reencoded_at)


def _decide(
    history: Index, inputs: Inputs, settings: Settings, found: Triage
) -> Planning[_Decision]:
    """Replay with the images as they are, and if bytes become the problem, again re-encoded."""
    out = dict.fromkeys(found.gone, notes.TO_SAVE_ROOM)
    out |= dict.fromkeys(found.refused, notes.REFUSED)
    lengths = {media: fault.planned for media, fault in found.faulty.items()}
    lengths |= dict.fromkeys(found.remote, settings.image_target * 4 // 3)
    growth = {media: _growth(media, length, settings) for media, length in lengths.items()}
    doubtful = {media: None for media, more in growth.items() if more > _SLIGHT_GROWTH}
    moving = [move.media for move in recall.moves(history, inputs)]

    def replay(stop_at: int | None = None) -> Planning[Eviction]:
        """Nothing is given up for growth that may not come: find out, and plan again."""
        while True:
            evidence = found.moved_on, bool(inputs.state.learned)
            may_clear = not inputs.is_prefix  # a summary has to see the results
            more = growth | {media: growth.get(media, 0) + recall.MOVE_BYTES for media in moving}
            eviction = plan_eviction(
                history, settings, more, out, inputs.window, *evidence, stop_at, may_clear
            )
            end = eviction.stopped_at or len(history.messages) * ("limit" in eviction.causes)
            images = {m: found.faulty[m] for m in doubtful if m.data and m.path[0] < end}
            remote = [m for m in doubtful if not m.data and m.path[0] < end]
            if not (images or remote):
                return eviction
            real = yield Encode(_jobs(images), lengths_only=True)
            real += yield _fetch(remote, inputs, settings, lengths_only=True)
            for media, length in zip([*images, *remote], real, strict=True):
                growth[media] = _growth(media, length, settings)
                del doubtful[media]

    def candidates() -> dict[Media, Fault]:
        images = (media for media in history.media if media not in out)
        return reencoding.of_images(history, images, found.faulty, settings)

    if not (since := reencoding.settled_at(history, inputs)):
        threshold = reencoding.threshold(history, settings) if history.media else None
        eviction = yield from replay(threshold)
        if not (since := eviction.stopped_at):
            size = history.bytes - sum(media.size for media in eviction.out)
            if threshold and reencoding.is_near(history, size, threshold):
                yield EncodeAhead(_jobs(candidates()))
            return _Decision(eviction, growth)

    # Real sizes are counted, so each image is encoded, also one that is then left out.
    tried, smaller = candidates(), dict[Media, Fault]()
    real = (yield Encode(_jobs(tried), lengths_only=True)) if tried else []
    for (media, fault), length in zip(tried.items(), real, strict=True):
        if fault.otherwise or length != base64_length(media.data or ""):
            has_note = fault.otherwise is not None or not fault.looks_unscaled
            growth[media], smaller[media] = _growth(media, length, settings, has_note), fault
            doubtful.pop(media, None)
    return _Decision((yield from replay()), growth, since, smaller)


def _growth(media: Media, length: int, settings: Settings, may_have_note: bool = True) -> int:
    """The most that a part gains when its image becomes `length` characters, or a placeholder."""
    before = base64_length(media.data or "")
    note = notes.RESCALED_BYTES if may_have_note and length != before else len("image/jpeg")
    return max(length - before + note, settings.placeholder_bytes + _PART_BYTES - media.size)


def _jobs(faulty: Mapping[Media, Fault]) -> list[tuple[Data, Fault]]:
    return [(media.data or "", fault) for media, fault in faulty.items()]


def _fetch(
    remote: list[Media], inputs: Inputs, settings: Settings, lengths_only: bool = False
) -> Fetch:
    urls = [media.url or "" for media in remote]
    return Fetch(urls, settings, inputs.call.keys.seed, lengths_only)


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
    history: Index, decision: _Decision, settings: Settings
) -> tuple[dict[Media, Fault], int]:
    """Some providers lower their pixel cap for all images once a request has many.

    Returns the images to scale for that, and the end of the call that rescaled earlier ones.
    """
    many, edge, eviction = settings.many_images, settings.many_images_edge, decision.eviction
    if not (many and edge) or len(sent := _still_sent(history, eviction)) <= many:
        return {}, 0
    scaled = {}
    for media in sent:
        recipe = decision.smaller[media].recipe if media in decision.smaller else None
        if media in eviction.out or (
            recipe and max(recipe.size) <= edge and decision.growth[media] < 0
        ):
            continue
        fault = diagnose(history, media, settings, edge)
        if fault and fault != diagnose(history, media, settings):
            smaller = reencoding.instead_of(fault, history, media, settings)
            scaled[media] = smaller if smaller and decision.reencoded_at else fault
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
