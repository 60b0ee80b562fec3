"""A request, read once into the facts that every policy works from."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise

from bytebudget import _core
from bytebudget.forking import cached_property
from bytebudget.formats.base import Dialect, Format
from bytebudget.formats.draft import Json, Path
from bytebudget.formats.media import Media
from bytebudget.history.notes import PREFIX
from bytebudget.history.weight import Weight
from bytebudget.images.documents import page_count
from bytebudget.images.header import Header, base64_length, read_header
from bytebudget.limits.settings import Settings
from bytebudget.limits.vision import image_tokens, page_tokens

_IMAGE_NOTES = (f"{PREFIX} image ", f"{PREFIX} this image ")
_UNSEEN_IMAGE = (1024, 1024)
_PLACEHOLDER_BYTES, _PLACEHOLDER_TOKENS = 400, 80
_BASE64_PER_TOKEN = 500  # of speech at 128 kbit/s; a rough figure that an anchor soon replaces


class Frame:
    """All of a request but its messages."""

    def __init__(self, request: Json, format: Format, dialect: Dialect, model: str) -> None:
        self.request = request
        self.format = format
        self.dialect = dialect
        self.model = format.model(request) or model
        self.bytes = _core.measure(
            {**request, format.history_key: []},
            ensure_ascii=dialect.ensure_ascii,
            separators=dialect.separators,
        )
        system = [{"content": request[key]} for key in format.system_keys if request.get(key)]
        tools = [{"content": request[key]} for key in format.tool_keys if request.get(key)]
        self.system = self.tools = b""
        self.tokens, self.has_surrogate = 0, False
        if system or tools:
            survey = _core.survey(system + tools, format.layout, *dialect)
            self.system = b"".join(survey.digests[: len(system)])
            self.tools = b"".join(survey.digests[len(system) :])
            self.tokens, self.has_surrogate = sum(survey.tokens), survey.has_surrogate


class History:
    """Messages in a frame. Never changed: an edit gives a new History.

    A *step* is one model reply with the tool results or user message after it, so each step
    starts where an earlier call's request ended.
    """

    def __init__(self, frame: Frame, messages: list[Json]) -> None:
        self.frame = frame
        self.format = frame.format
        self.messages = messages
        survey = _core.survey(messages, frame.format.layout, *frame.dialect)
        self.sizes = survey.sizes
        self.digests = survey.digests
        self.comma = len(frame.dialect.separators[0])
        commas = self.comma * max(0, len(messages) - 1)
        self.marker_bytes = survey.marker_bytes
        self.bytes = frame.bytes + sum(self.sizes) + commas + self.marker_bytes
        self._survey = survey

        self.roles = roles = [self.format.role(message) for message in messages]
        self.media = [media for part in survey.media for media in self.format.media(*part)]
        self._find_tools_images()
        self.lead = 0
        """How many system messages open the history."""
        while self.lead < len(roles) and roles[self.lead] == "system":
            self.lead += 1
        self.system = b"".join([frame.system, *self.digests[: self.lead]])
        """Changes with the system prompt, wherever the format keeps that."""
        self.starts = [i for i in range(1, len(roles)) if roles[i] == "model" != roles[i - 1]]
        """The index at which each step starts."""
        self.ends = [*self.starts, len(messages)]
        """How many messages each call had, from the first to this one."""

        self._headers: dict[Media, Header | None] = {}
        newest = self.starts[-1] if self.starts else len(messages)
        for media in self.media:
            index, key, *inner = (*media.path, None)
            if roles[index] == "model":
                # The latest signed reply has to go back exactly as it came.
                media.removable &= index < newest or not self.format.is_signed(messages[index])
            elif roles[index] == "system":
                media.is_instruction = True
            elif roles[index] == "user":
                media.from_user = True
            elif self.format.results_hold_images and key == self.format.content_key:
                part = messages[index][key][inner[0]]
                media.from_user = self.format.is_users(messages[index], part)

    def _find_tools_images(self) -> None:
        """Where results take only text, agents send each tool's image as the user.

        So does the guard with its notes, which matters when a request is fitted twice.
        """
        roles, format = self.roles, self.format
        after_tool = [i + 1 for i, pair in enumerate(pairwise(roles)) if pair == ("tool", "user")]
        if not after_tool:
            return
        images = {media.path[0] for media in self.media if not format.results_hold_images}
        images -= {media.path[0] for media in self.media if media.kind != "image"}

        def is_tools(index: int) -> bool:
            texts = format.texts(self.messages[index])
            return index in images or any(text.startswith(_IMAGE_NOTES) for _, text in texts)

        for first in after_tool:
            results = next((n for n in range(first) if roles[first - 1 - n] != "tool"), first)
            for index in range(first, min(first + results, len(roles))):
                if roles[index] != "user" or not is_tools(index):
                    break
                roles[index] = "tool"

    @classmethod
    def of(cls, request: Json, format: Format, dialect: Dialect, model: str = "") -> "History":
        """Both containers are copied: the caller may append while a stream is still watched."""
        history = cls(Frame(dict(request), format, dialect, model), list(format.messages(request)))
        if not isinstance(request.get(format.history_key), list):  # a string, for one message
            history.bytes = history.measure(request)
        return history

    def with_messages(self, messages: list[Json]) -> "History":
        return History(self.frame, messages)

    def with_request(self, request: Json) -> "History":
        return History.of(request, self.format, self.frame.dialect, self.frame.model)

    @property
    def request(self) -> Json:
        return {**self.frame.request, self.format.history_key: self.messages}

    @property
    def is_partial(self) -> bool:
        return self.format.is_partial(self.frame.request)

    @property
    def has_surrogate(self) -> bool:
        return self._survey.has_surrogate or self.frame.has_surrogate

    @property
    def answered(self) -> int:
        """How many messages the model has replied to. A prefill is no reply."""
        replies = self.starts[:-1] if self.roles[-1:] == ["model"] else self.starts
        return replies[-1] if replies else 0

    def is_newest(self, media: Media, old_parts: int) -> bool:
        """Whether it is in the user's newest message, and the model has not answered that."""
        later = self.roles[media.path[0] + 1 :] if media.path[0] >= self.answered else ["user"]
        is_old = old_parts and media.path < self.moved_on([], old_parts)
        return media.from_user and "user" not in later and not is_old

    def user_text(self, index: int) -> str:
        """What the user wrote in a message, also beside a tool's result."""
        is_users = self.roles[index] in ("user", "tool")
        return self.format.text(self.messages[index]) if is_users else ""

    def moved_on(self, rejected: list[int], old_parts: int) -> Path:
        """The place before which a user message that cannot fit may be cut.

        One later user message does not show that the user has moved on, since an attachment and
        its question often come as two. It does after a rejection, of a request with one of
        these numbers of messages, or once the model has replied to it.
        """
        if old_parts:
            return len(self.messages) - 1, self.format.content_key, old_parts
        users = (i for i in reversed(range(len(self.roles))) if self.roles[i] == "user")
        last, before_last = next(users, 0), next(users, 0)
        if last < self.answered:
            return (last,)
        return (max([before_last, *(end for end in rejected if end <= last)]),)

    @property
    def images(self) -> list[Media]:
        return [media for media in self.media if media.kind == "image"]

    def header(self, media: Media) -> Header | None:
        if media not in self._headers:
            data = media.data if media.kind == "image" else None
            self._headers[media] = read_header(data) if data else None
        return self._headers[media]

    def call_of(self, index: int) -> int:
        """The end of the first call that held the message at `index`."""
        return self.ends[bisect_right(self.starts, index)]

    def steps(self) -> Iterator[range]:
        return (range(start, end) for start, end in pairwise(self.ends))

    @cached_property
    def questions(self) -> list[int]:
        """The index at which each of the user's turns starts."""
        pairs = enumerate(pairwise(["system", *self.roles]))
        return [index for index, (before, role) in pairs if role == "user" != before]

    @property
    def text_tokens(self) -> list[int]:
        return self._survey.tokens

    @cached_property
    def tokens(self) -> list[int]:
        """Each message's estimated tokens, media included."""
        tokens = list(self.text_tokens)
        for media in self.media:
            tokens[media.path[0]] += self.tokens_of(media)
        return tokens

    @property
    def total_tokens(self) -> int:
        return self.frame.tokens + sum(self.tokens)

    def tokens_of(self, media: Media) -> int:
        if media.text is not None:
            return _core.tokens(media.text)
        if media.kind == "image":
            header = self.header(media)
            size = (header.width, header.height) if header else _UNSEEN_IMAGE
            return image_tokens(self.frame.model, *size, media.detail)
        if media.kind == "document":
            return (self.pages_of(media) or 1) * page_tokens(self.frame.model)
        return base64_length(media.data) // _BASE64_PER_TOKEN if media.data else 0

    def images_in(self, media: Media, settings: Settings) -> int:
        """What `media` counts for against a cap on images. Text counts for nothing."""
        counts = settings.documents_count_as_images and settings.max_images != 0
        if media.kind == "document" and media.text is None and counts:
            return max(1, self.pages_of(media) if settings.max_pdf_pages is not None else 1)
        return media.kind == "image"

    def pages_of(self, media: Media) -> int:
        return (page_count(media.data) or 0) if media.kind == "document" and media.data else 0

    def text_weight(self, span: range) -> Weight:
        """What some messages weigh once their media have given way to placeholders."""
        return Weight(*(totals[span.stop] - totals[span.start] for totals in self._text_totals))

    @cached_property
    def _text_totals(self) -> list[list[int]]:
        sizes = [size + self.comma for size in self.sizes]
        tokens = list(self.text_tokens)
        for media in self.media:
            gone = media.removable and not media.is_instruction and media.size > _PLACEHOLDER_BYTES
            sizes[media.path[0]] -= media.size - _PLACEHOLDER_BYTES if gone else 0
            tokens[media.path[0]] += _PLACEHOLDER_TOKENS if gone else self.tokens_of(media)
        return [[0, *accumulate(sizes)], [0, *accumulate(tokens)]]

    def fixed_weight(self, messages: int) -> Weight:
        """The frame, with the text of so many opening messages."""
        return self.text_weight(range(messages)) + Weight(self.frame.bytes, self.frame.tokens)

    def weigh(self, text: str) -> Weight:
        return Weight(self.measure(text), _core.tokens(text))

    def measure(self, value: object) -> int:
        ensure_ascii, separators = self.frame.dialect
        return _core.measure(value, ensure_ascii=ensure_ascii, separators=separators)
