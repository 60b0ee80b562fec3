"""Which media to leave out when a rejection points at one item, whatever is wrong with it."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from bytebudget._formats.media import Media
from bytebudget._media.faults import suspect
from bytebudget._plan.call import Call
from bytebudget._plan.needs import Encode, Planning
from bytebudget._plan.newest import is_newest
from bytebudget._plan.state import CallState
from bytebudget._rejections.media_faults import MediaFault
from bytebudget._request import notes
from bytebudget._request.index import Index

_MAX_REJECTED = 256


def blame(
    call: Call,
    state: CallState,
    sent: Index,
    originals: Mapping[str, str],
    fault: MediaFault,
    words: str,
    sends_left: int,
) -> Planning[CallState | None]:
    """None if the fault can only be in an instruction or the user's newest message."""
    pool = [
        media
        for media in sent.media
        if media.kind in fault.kinds and media.removable and not notes.is_ours(media.text)
    ]

    def must_stay(media: Media) -> bool:
        return media.is_instruction or is_newest(sent, media, state.old_parts)

    def ids_of(media: Iterable[Media]) -> list[str]:
        return [originals.get(id, id) for id in map(notes.content_id, media)]

    free = [media for media in pool if not must_stay(media)]
    if fault.why == "unsupported":
        # With several kinds to choose from, the one that the request has first is tried first.
        kinds = {media.kind: None for media in pool if len(pool) == len(free) or media in free}
        if len(fault.kinds) == 1 and len(free) < len(pool):
            return None
        unsupported = (*state.overrides.unsupported, *list(kinds)[:1])
        return state.knowing(call.index, False, unsupported=unsupported) if kinds else None
    if fault.why == "too_many":
        excess = len(pool) - (fault.figure or len(pool) // 2)
        can_go = [media for media in free if media.path[0] < sent.answered or not media.from_user]
        return _leaving_out(call, state, ids_of(can_go[: max(1, excess)]), certainly=False)

    pool = _that_could_be(pool, fault)
    known = _named(pool, fault, words)
    if known := known or (yield from _broken(sent, [m for m in pool if not must_stay(m)])):
        is_free = not any(map(must_stay, known))
        return _leaving_out(call, state, ids_of(known), True) if is_free else None
    if not state.suspects:
        new = [media for media in pool if media.path[0] >= len(sent.messages) - _new(call, state)]
        # A file that was accepted before is sound, but an address can expire, the oldest first.
        remote = [media for media in pool if media.data is None and media.text is None]
        likely = remote or new if fault.why == "unreachable" else new[::-1] or remote
        ids = ids_of(media for media in likely if not must_stay(media))
        state = replace(state, suspects=tuple(dict.fromkeys(ids)), cleared_suspects=0)
    return _next_suspects(call, state, sends_left, fault.why == "unreachable")


def _that_could_be(pool: list[Media], fault: MediaFault) -> list[Media]:
    if fault.why == "unreachable":
        remote = [media for media in pool if media.data is None and media.text is None]
        pool = remote or [media for media in pool if media.kind == "image"]
    if fault.media_type:
        labelled = [media for media in pool if (media.label or "").lower() == fault.media_type]
        pool = labelled or [media for media in pool if media.kind != "image" or not media.data]
    return pool


def _named(pool: list[Media], fault: MediaFault, words: str) -> list[Media]:
    indices = {media: tuple(k for k in media.path if isinstance(k, int)) for media in pool}
    for depth in range(len(fault.where), 0, -1):
        if named := [media for media in pool if indices[media][:depth] == fault.where[:depth]]:
            return named
    by_name = [media for media in pool if len(media.name or "") > 4 and str(media.name) in words]
    longest = max((len(str(media.name)) for media in by_name), default=0)  # "a/1" is in "a/12"
    return [media for media in by_name if len(str(media.name)) == longest]


def _broken(sent: Index, pool: list[Media]) -> Planning[list[Media]]:
    """Those that do not open here either."""
    images = {m: (m.data, suspect(m.data, m.header)) for m in pool if m.data and m.kind == "image"}
    opened = dict(zip(images, (yield Encode(list(images.values()))), strict=True))
    pdfs = {m: sent.pages_of(m) for m in pool if m.data and "pdf" in (m.label or "")}
    opens = pdfs | opened
    return [media for media in pool if not opens.get(media, True)]


def _new(call: Call, state: CallState) -> int:
    """How many messages have come since a request was accepted."""
    return call.length - state.accepted[0].given if state.accepted else len(call.index.messages)


def _next_suspects(call: Call, state: CallState, sends_left: int, adding: bool) -> CallState | None:
    """Leave out a few at a time, or a few more if `adding`, and at the last send all of them."""
    suspects, done = state.suspects, state.cleared_suspects
    if done > len(suspects) or (done == len(suspects) and done <= 1):
        return None
    count = -(-(len(suspects) - done) // (sends_left - 1)) if sends_left > 1 else 0
    group = suspects[0 if adding else done : done + count] if count else suspects
    rejected = (*state.certain.rejected_media, *group)[-_MAX_REJECTED:]
    state = replace(state, cleared_suspects=done + count if count else len(suspects) + 1)
    return state.knowing(call.index, False, rejected_media=rejected)


def _leaving_out(call: Call, state: CallState, ids: list[str], certainly: bool) -> CallState | None:
    rejected = (*state.overrides.rejected_media, *ids)[-_MAX_REJECTED:]
    return state.knowing(call.index, certainly, rejected_media=rejected) if ids else None
