"""A request, read once into the facts that every policy works from.

An index never changes. `after` gives one with edits made, in which each message still has the
position that it has in the caller's request: one that is left out has the role "gone" and no size.
Only the messages that an edit touches are read again. `rendered` closes the gaps at the end.
"""

import builtins
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, compress, count, groupby, pairwise
from operator import is_not
from typing import Any, Literal

from msgspec import Struct

from bytebudget import _core
from bytebudget._config.settings import Settings
from bytebudget._forking import cached_property
from bytebudget._formats.base import Dialect, Format, Role
from bytebudget._formats.draft import GONE, Draft, Json, Path
from bytebudget._formats.image_tokens import image_tokens, page_tokens
from bytebudget._formats.media import Data, Media
from bytebudget._media.header import base64_length
from bytebudget._request.edits import Edit, Replace, SetFields
from bytebudget._request.notes import PREFIX, RECALLED, is_placeholder
from bytebudget._request.weight import Weight

PageCount = Callable[[Data], int | None]
Roles = list[Role | Literal["gone"]]

_IMAGE_NOTES = (f"{PREFIX} image ", f"{PREFIX} this image ", RECALLED)
_UNSEEN_IMAGE = (1024, 1024)
_PLACEHOLDER_BYTES, _PLACEHOLDER_TOKENS = 400, 80
_BASE64_PER_TOKEN = 500  # of speech at 128 kbit/s; a rough rate that a reported count soon replaces


class Envelope(Struct, frozen=True):
    """All of a request but its messages, and how to read it."""

    fields: Json
    format: Format
    dialect: Dialect
    model: str
    count_pages: PageCount
    """Asked only when the answer matters, since it parses a PDF."""
    system: builtins.bytes
    tools: builtins.bytes
    """The digests of those two."""
    tokens: int
    has_surrogate: bool
    bytes: int

    @classmethod
    def of(
        cls, fields: Json, format: Format, dialect: Dialect, model: str, count_pages: PageCount
    ) -> "Envelope":
        system = [{"content": fields[key]} for key in format.system_keys if fields.get(key)]
        tools = [{"content": fields[key]} for key in format.tool_keys if fields.get(key)]
        prompt = _core.index(system + tools, format.schema, *dialect)
        return cls(
            fields,
            format,
            dialect,
            format.model(fields) or model,
            count_pages,
            b"".join(prompt.digests[: len(system)]),
            b"".join(prompt.digests[len(system) :]),
            sum(prompt.tokens),
            any(prompt.surrogates),
            dialect.measure({**fields, format.history_key: []}),
        )

    def with_fields(self, fields: Json) -> "Envelope":
        return self.of(fields, self.format, self.dialect, self.model, self.count_pages)


class Index(Struct, frozen=True, dict=True, eq=False):
    """Each list has one entry for each position.

    A *step* is one model reply with the tool results or user message after it, so each step
    starts where an earlier call's request ended.
    """

    envelope: Envelope
    format: Format
    messages: list[Json]
    roles: Roles
    sizes: list[int]
    """Without cache markers, which come and go between calls."""
    marker_sizes: list[int]
    text_tokens: list[int]
    digests: list[builtins.bytes]
    surrogates: list[bool]
    media: list[Media]
    system_count: int
    """The position of the first message after the system prompt."""
    starts: list[int]
    """The position at which each step starts."""
    bytes: int
    """The exact size of the request."""
    recalls: Sequence[int] = ()
    """Where a result of the recall tool may be. Only an index that has had no edit knows."""
    added: dict[int, list[Json]] = {}
    """Messages that edits have inserted. They count in the size of the position before them."""

    @classmethod
    def of(cls, envelope: Envelope, messages: list[Json]) -> "Index":
        format = envelope.format
        items = _core.index(messages, format.schema, *envelope.dialect)
        roles: Roles = list(map(format.role, messages))
        media = _media_in(format, items.media)
        _find_tools_images(format, messages, roles, media)
        system_count, starts = _structure(roles)
        _attribute(format, messages, roles, starts, media)
        size = _size(envelope, items.sizes, items.marker_bytes)
        facts = items.sizes, items.marker_bytes, items.tokens, items.digests, items.surrogates
        shape = system_count, starts, size
        return cls(envelope, format, messages, roles, *facts, media, *shape, items.recalls)

    def after(self, edits: Sequence[Edit]) -> "Index":
        if not edits:
            return self
        envelope, format, draft = self.envelope, self.format, Draft(self.messages, self.added)
        roles = list(self.roles)
        for edit in edits:
            if isinstance(edit, SetFields):
                envelope = envelope.with_fields(edit.fields)
                continue
            edit.apply(draft, format)
            if isinstance(edit, Replace) and self.messages[edit.position] is not GONE:
                was, now = (format.role(m) for m in (self.messages[edit.position], edit.message))
                roles[edit.position] = roles[edit.position] if was == now else now

        messages, added = draft.messages, draft.added
        touched = set(compress(count(), map(is_not, messages, self.messages)))
        touched.update(at for at in added if added[at] is not self.added.get(at))
        sizes, markers, tokens = list(self.sizes), list(self.marker_sizes), list(self.text_tokens)
        digests, surrogates = list(self.digests), list(self.surrogates)
        edited = sorted(at for at in touched if messages[at] is not GONE)
        for at in touched.difference(edited):
            roles[at], sizes[at], markers[at], tokens[at], surrogates[at] = "gone", 0, 0, 0, False
        items = _core.index([messages[at] for at in edited], format.schema, *envelope.dialect)
        facts = items.sizes, items.marker_bytes, items.tokens, items.digests, items.surrogates
        for at, *new in zip(edited, *facts, strict=True):
            sizes[at], markers[at], tokens[at], digests[at], surrogates[at] = new
        for at in touched.intersection(added):
            extra = _core.index(added[at], format.schema, *envelope.dialect)
            sizes[at] += sum(extra.sizes) + envelope.dialect.comma * (
                len(added[at]) - (not sizes[at])
            )
            markers[at] += sum(extra.marker_bytes)
            tokens[at] += sum(extra.tokens)
            surrogates[at] |= any(extra.surrogates)

        is_same = roles == self.roles
        system_count, starts = (self.system_count, self.starts) if is_same else _structure(roles)
        parts = [((edited[path[0]], *path[1:]), part, size) for path, part, size in items.media]
        media = _media_in(format, parts)
        _attribute(format, messages, roles, starts, media)
        media += (item for item in self.media if item.path[0] not in touched)
        media.sort(key=lambda item: item.path[0])
        facts = sizes, markers, tokens, digests, surrogates
        size = _size(envelope, sizes, markers)
        shape = system_count, starts, size
        return Index(envelope, format, messages, roles, *facts, media, *shape, (), added)

    def rendered(self) -> "Index":
        """As the provider will see it: without gaps, so with positions of its own."""
        if not self.added and "gone" not in self.roles:
            return self
        slots = ((message, *self.added.get(at, ())) for at, message in enumerate(self.messages))
        return self.with_messages([m for slot in slots for m in slot if m is not GONE])

    def before(self, end: int) -> "Index":
        """The request as an earlier call had it."""
        return self.with_messages(self.messages[:end])

    def with_messages(self, messages: list[Json]) -> "Index":
        return Index.of(self.envelope, messages)

    def with_body(self, body: Json) -> "Index":
        return Index.of(self.envelope.with_fields(body), list(self.format.messages(body)))

    # The request as a whole

    @property
    def body(self) -> Json:
        return {**self.envelope.fields, self.format.history_key: self.messages}

    @property
    def is_partial(self) -> bool:
        return self.format.is_partial(self.envelope.fields)

    @property
    def has_surrogate(self) -> bool:
        return self.envelope.has_surrogate or True in self.surrogates

    @property
    def system(self) -> builtins.bytes:
        """Changes with the system prompt, wherever the format keeps that."""
        return b"".join([self.envelope.system, *self.digests[: self.system_count]])

    @property
    def images(self) -> list[Media]:
        return [media for media in self.media if media.kind == "image"]

    @cached_property
    def recall_tool(self) -> str | None:
        """The name under which the request offers the recall tool, if it does."""
        tools = [self.envelope.fields.get(key) for key in self.format.tool_keys]
        return next((str(tool["name"]) for tool in _functions(tools) if _is_recall(tool)), None)

    # Its steps and turns

    @property
    def ends(self) -> list[int]:
        """Where each call's request ended, from the first to this one."""
        return [*self.starts, len(self.messages)]

    def call_of(self, position: int) -> int:
        """The end of the first call that held this message."""
        call = bisect_right(self.starts, position)
        return self.starts[call] if call < len(self.starts) else len(self.messages)

    def step_of(self, position: int) -> int:
        """Where the step that this message is in starts."""
        step = bisect_right(self.starts, position)
        return self.starts[step - 1] if step else 0

    def steps(self) -> Iterator[range]:
        return (range(start, end) for start, end in pairwise(self.ends))

    @cached_property
    def user_turns(self) -> list[int]:
        """The position at which each of the user's turns starts."""
        return _runs_of("user", self.roles)

    @property
    def answered(self) -> int:
        """The position up to which the model has replied. A prefill is no reply."""
        replies = self.starts[:-1] if self.roles[-1:] == ["model"] else self.starts
        return replies[-1] if replies else 0

    def user_text(self, position: int) -> str:
        """What the user wrote in a message, also beside a tool's result."""
        is_users = self.roles[position] in ("user", "tool")
        return self.format.text(self.messages[position]) if is_users else ""

    def results(self, position: int) -> list[list[tuple[Path, Any]]]:
        """Each tool result in a message, as its texts or JSON values with their places.

        The guard's own placeholders are no part of it.
        """
        found = self.format.results(self.messages[position])
        own = (each for each in found if not (isinstance(each[1], str) and is_placeholder(each[1])))
        parts = (((position, *path), value) for path, value in own)
        return [
            list(group) for _, group in groupby(parts, lambda p: self.format.whole_result(p[0]))
        ]

    # Its weight

    @cached_property
    def tokens(self) -> list[int]:
        """Each message's estimated tokens, media included."""
        tokens = list(self.text_tokens)
        for media in self.media:
            tokens[media.path[0]] += self.tokens_of(media)
        return tokens

    @property
    def total_tokens(self) -> int:
        return self.envelope.tokens + sum(self.tokens if self.media else self.text_tokens)

    def tokens_of(self, media: Media) -> int:
        if media.text is not None:
            return _core.tokens(media.text)
        if media.kind == "image":
            size = (media.header.width, media.header.height) if media.header else _UNSEEN_IMAGE
            return image_tokens(self.envelope.model, *size, media.detail)
        if media.kind == "document":
            return (self.pages_of(media) or 1) * page_tokens(self.envelope.model)
        return base64_length(media.data) // _BASE64_PER_TOKEN if media.data else 0

    def images_in(self, media: Media, settings: Settings) -> int:
        """What `media` counts for against a cap on images. Text counts for nothing."""
        counts = settings.documents_count_as_images and settings.max_images != 0
        if media.kind == "document" and media.text is None and counts:
            return max(1, self.pages_of(media) if settings.max_pdf_pages is not None else 1)
        return media.kind == "image"

    def pages_of(self, media: Media) -> int:
        is_file = media.kind == "document" and media.data
        return (media.data and is_file and self.envelope.count_pages(media.data)) or 0

    def sizes_with_commas(self) -> list[int]:
        comma = self.envelope.dialect.comma
        return [size and size + comma for size in self.sizes]

    def text_weight(self, span: range) -> Weight:
        """What some messages weigh once their media have given way to placeholders."""
        return Weight(*(totals[span.stop] - totals[span.start] for totals in self._text_totals))

    def steps_over(self, least: Weight) -> list[range]:
        """Those with more text than this. The opening counts as one."""
        sizes, tokens = self._text_totals
        return [
            range(start, end)
            for start, end in pairwise([self.system_count, *self.ends])
            if sizes[end] - sizes[start] > least.bytes or tokens[end] - tokens[start] > least.tokens
        ]

    @cached_property
    def _text_totals(self) -> list[list[int]]:
        sizes, tokens = self.sizes_with_commas(), list(self.text_tokens)
        for media in self.media:
            gone = media.removable and not media.is_instruction and media.size > _PLACEHOLDER_BYTES
            sizes[media.path[0]] -= media.size - _PLACEHOLDER_BYTES if gone else 0
            tokens[media.path[0]] += _PLACEHOLDER_TOKENS if gone else self.tokens_of(media)
        return [[0, *accumulate(sizes)], [0, *accumulate(tokens)]]

    def fixed_weight(self, end: int) -> Weight:
        """The envelope, with the text of the messages before `end`."""
        return self.text_weight(range(end)) + Weight(self.envelope.bytes, self.envelope.tokens)

    def weigh(self, text: str) -> Weight:
        return Weight(self.envelope.dialect.measure(text), _core.tokens(text))

    def weigh_message(self, message: Json) -> Weight:
        items = _core.index([message], self.format.schema, *self.envelope.dialect)
        return Weight(items.sizes[0], items.tokens[0])


def _functions(tools: object) -> Iterator[Json]:
    """Each format wraps a function's definition in its own way."""
    if isinstance(tools, dict) and "name" in tools and "tools" not in tools:
        yield tools
    elif isinstance(tools, dict | list):
        for inner in tools.values() if isinstance(tools, dict) else tools:
            yield from _functions(inner)


def _is_recall(tool: Json) -> bool:
    """An application may have renamed ours, or have a tool of its own by that name."""
    return f"{PREFIX} ...]" in str(tool.get("description"))


def _size(envelope: Envelope, sizes: list[int], marker_sizes: list[int]) -> int:
    commas = max(0, len(sizes) - sizes.count(0) - 1)
    return envelope.bytes + sum(sizes) + sum(marker_sizes) + commas * envelope.dialect.comma


def _structure(roles: Roles) -> tuple[int, list[int]]:
    system_count = 0
    while system_count < len(roles) and roles[system_count] in ("system", "gone"):
        system_count += 1
    return system_count, _runs_of("model", roles, before="model")


def _runs_of(wanted: Role, roles: Roles, before: str = "") -> list[int]:
    """Where each run of one role starts."""
    starts = []
    for position, role in enumerate(roles):
        if role != "gone":
            if role == wanted != before:
                starts.append(position)
            before = role
    return starts


def _media_in(format: Format, parts: list[tuple[Path, Json, int]]) -> list[Media]:
    found = [media for part in parts for media in format.media(*part)]
    for media in found:
        if media.data and media.kind == "image":
            media.header = _core.read_header(media.data)
    return found


def _attribute(
    format: Format, messages: list[Json], roles: Roles, starts: list[int], found: list[Media]
) -> None:
    """Note whose each of the media is."""
    for media in found:
        at, role = media.path[0], roles[media.path[0]]
        if role == "model":  # the latest signed reply has to go back exactly as it came
            is_latest = starts and at >= starts[-1]
            media.removable &= not (is_latest and format.is_signed(messages[at]))
        elif role != "tool":
            media.from_user, media.is_instruction = role == "user", role == "system"
        elif format.results_hold_images and media.path[1:2] == (format.content_key,):
            parts, number = messages[at][format.content_key], media.path[2]
            is_recalled = str(parts[number - 1].get("text"))[:30].startswith(RECALLED)
            media.from_user = format.is_users(messages[at], parts[number]) and not is_recalled


def _find_tools_images(
    format: Format, messages: list[Json], roles: Roles, found: list[Media]
) -> None:
    """Where results take only text, agents send each tool's image as the user.

    So does the guard with its notes, which matters when a request is fitted twice.
    """
    if "tool" not in roles:
        return
    # pydantic-ai puts a system message between the two.
    spoken = [at for at, role in enumerate(roles) if role != "system"]
    after_tool = [
        (result, at)
        for result, at in pairwise(spoken)
        if roles[at] == "user" and roles[result] == "tool"
    ]
    if not after_tool:
        return
    images = {media.path[0] for media in found if not format.results_hold_images}
    images -= {media.path[0] for media in found if media.kind != "image"}

    def is_tools(at: int) -> bool:
        return at in images or any(
            t.startswith(_IMAGE_NOTES) for _, t in format.texts(messages[at])
        )

    for last, first in after_tool:
        results = 1
        while results <= last and roles[last - results] == "tool":
            results += 1
        for at in range(first, min(first + results, len(roles))):
            if roles[at] != "user" or not is_tools(at):
                break
            roles[at] = "tool"
