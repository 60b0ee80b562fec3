"""What the policies need from a wire format. Only this package knows a wire key."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple

from bytebudget._core import Schema, measure
from bytebudget._formats.draft import Draft, Json, Path, dig, without
from bytebudget._formats.media import Data, Media
from bytebudget.errors import RequestError

Role = Literal["system", "user", "model", "tool"]

LITERAL_KEYS = ("input", "args", "response", "json", "output", "thinking", "citations")
"""What a model or a tool wrote. A data URI there is text."""

_COMPLETE = ("stop", "end_turn", "stop_sequence", "eos", "eos_token", "complete", "completed")
_THINKING_BUDGETS = ("budget_tokens", "budgetTokens", "thinking_budget", "thinkingBudget")
_ROUTING = re.compile(
    r"(?i)api_|_key$|_url$|^(aws|azure|vertex)_|provider$|headers$|^(organization|project|route)$"
)
"""Where LiteLLM and gateways take the account and the place to send a request to."""
_NOT_FOR_THE_MODEL = re.compile(
    r"(?i)(_id|_?metadata|_?config|_?format|_?choice|_options|_effort|_tier|_version|_retention)$"
    r"|^(user|safety_?\w+|labels|stop\w*|text|reasoning|thinking|verbosity|include|truncation"
    r"|prediction|modalities|cache_control|function_call|context_management|\w*betas?|tags)$"
)
_MISTRAL = re.compile("(mis|mix|code|dev|magi|pix|minis|vox)s?tral", re.IGNORECASE)
_TEXT_KEYS = ("text", "stdout", "stderr", "logs", "output", "content", "source", "searchResult")


class Dialect(NamedTuple):
    """How a client writes JSON."""

    ensure_ascii: bool = False
    separators: tuple[str, str] = (",", ":")

    @property
    def comma(self) -> int:
        return len(self.separators[0])

    def measure(self, value: object) -> int:
        return measure(value, ensure_ascii=self.ensure_ascii, separators=self.separators)


COMPACT = Dialect()
SPACED = Dialect(True, (", ", ": "))


class Reply(NamedTuple):
    """What a model said, or one event's share of that."""

    text: str = ""
    calls_tool: bool = False
    stop: str | None = None
    """Why it ended, in the provider's word."""

    @property
    def complete(self) -> bool:
        """Whether it ended for a reason that is known to mean so."""
        return (self.stop or "").lower() in _COMPLETE


class Format(ABC):
    """A wire format. The defaults are what most formats share."""

    name: ClassVar[str]
    route: ClassVar[re.Pattern[str]]
    """The end of its endpoints' paths. A group named `model` gives a model that is named there."""
    schema: ClassVar[Schema]
    dialect: ClassVar[Dialect] = COMPACT
    """How its usual client writes JSON."""

    history_key: ClassVar[str] = "messages"
    content_key: ClassVar[str] = "content"
    model_key: ClassVar[str] = "model"
    usage_key: ClassVar[str] = "usage"
    system_keys: ClassVar[tuple[str, ...]] = ("system",)
    tool_keys: ClassVar[tuple[str, ...]] = ("tools",)
    routing_keys: ClassVar[tuple[str, ...]] = ()
    """What any request to the same deployment must carry, beside the model."""
    text_type: ClassVar[str | None] = "text"
    marker_keys: ClassVar[tuple[str, ...]] = ()
    """The cache markers that a part may carry."""
    results_hold_images: ClassVar[bool] = True
    stream_keys: ClassVar[tuple[str, ...]] = ("stream", "stream_options")

    # Reading a request

    @abstractmethod
    def recognises(self, request: Json) -> bool:
        """Whether `request` has this format's shape. Formats are asked in a fixed order."""

    def messages(self, request: Json) -> list[Json]:
        if self.history_key not in request:
            raise RequestError(f'not a request in the {self.name} format: no "{self.history_key}"')
        messages: list[Json] = request[self.history_key]
        return messages

    def model(self, request: Json) -> str:
        return str(request.get(self.model_key) or "")

    def max_output_tokens(self, request: Json) -> int:
        """The output cap, where servers count that against the window."""
        keys = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        return next(filter(None, map(request.get, keys)), 0)

    def user(self, request: Json) -> object:
        """Whatever names the end user."""
        return None

    def extras(self, request: Json) -> Json:
        """The fields of unknown purpose that hold text. They may be a part of the prompt."""
        known = (self.history_key, self.model_key, *self.system_keys, *self.tool_keys)
        unknown = (key for key in request if key not in known and not _is_setting(key))
        return {key: request[key] for key in unknown if _holds_text(request[key])}

    def is_partial(self, request: Json) -> bool:
        """Whether the server holds a part of the history."""
        return False

    @abstractmethod
    def role(self, message: Json) -> Role: ...

    def parts(self, message: Json) -> list[Json]:
        content = message.get(self.content_key) or []
        return [self.text_part(content)] if isinstance(content, str) else content

    def texts(self, message: Json) -> Iterator[tuple[Path, str]]:
        """What the user or the model wrote in `message`, with the paths from it."""
        return strings_in(message.get(self.content_key), (self.content_key,))

    def text(self, message: Json) -> str:
        return "\n".join([text for _, text in self.texts(message)])

    def is_users(self, message: Json, part: Json) -> bool:
        """Whether a part of `message` is the user's own, and no tool's result."""
        return self.role({**message, self.content_key: [part]}) == "user"

    def pasted(self, message: Json) -> Iterator[tuple[Path, str]]:
        """All the text that the user put in `message`, also inside documents."""
        content = message.get(self.content_key)
        for path, text in nested_strings(content, (self.content_key,)):
            if isinstance(content, str) or self.is_users(message, dig(content, path[1])):
                yield path, text

    def others(self, message: Json) -> list[Json]:
        """The parts of `message` that are not text, a call, a result or thinking."""
        alone = (({**message, self.content_key: [part]}, part) for part in self.parts(message))
        return [
            part
            for one, part in alone
            if not (self.text(one) or any(self.calls(one)) or any(self.answers(one)))
            and not (self.is_signed(one) or self.marker(part) == part or "text" in part)
        ]

    @abstractmethod
    def calls(self, message: Json) -> Iterable[tuple[object, Json]]:
        """The id and the whole of each tool call in `message`."""

    @abstractmethod
    def answers(self, message: Json) -> Iterable[tuple[object, bool]]:
        """For each tool result in `message`, its call's id and whether it is that call's last."""

    @abstractmethod
    def results(self, message: Json) -> Iterable[tuple[Path, Any]]:
        """The texts, or JSON values, of the tool results in `message`, with the paths from it."""

    @abstractmethod
    def media(self, path: Path, part: Json, size: int) -> Iterable[Media]:
        """What is in a part that `schema` found."""

    def whole_result(self, path: Path) -> Path:
        """The place of the tool result that `path` leads into: a part, or a whole message."""
        is_part = self.results_hold_images and path[1:2] == (self.content_key,)
        return path[:3] if is_part else path[:1]

    def alone(self, messages: list[Json], result: Path) -> Json:
        """The message with that result, and with no other."""
        message = messages[result[0]]
        return {**message, self.content_key: [dig(messages, *result)]} if result[1:] else message

    def is_error(self, message: Json, path: Path) -> bool:
        """Whether the result that `results` gave at `path` is marked as a failure."""
        return False

    def result_holds(self, media: Media, model: str) -> bool:
        """Whether a tool result may have `media` in it."""
        return self.results_hold_images and media.kind in ("image", "document")

    def is_signed(self, message: Json) -> bool:
        """Whether `message` holds something that the provider signed."""
        return False

    def is_sealed(self, message: Json) -> bool:
        """Whether `message` is the provider's own summary, which only its model can read."""
        return False

    def awaits_server(self, messages: list[Json]) -> bool:
        """Whether the server would run a tool as soon as it got `messages`."""
        return False

    def is_never_scaled(self, messages: list[Json], media: Media) -> bool:
        """Whether the provider refuses this image where it would otherwise scale it down."""
        return False

    def is_fleeting(self, message: Json) -> bool:
        """Whether a system message in mid-history holds for one turn only."""
        return False

    def needs_reply_after_results(self, model: str) -> bool:
        """Whether a user message right after a tool result is rejected."""
        return bool(_MISTRAL.search(model))

    def is_prefill(self, message: Json) -> bool:
        """Whether a model message that ends a request is the start of the reply."""
        return False

    # Editing messages

    def text_part(self, text: str) -> Json:
        return {"type": self.text_type, "text": text} if self.text_type else {"text": text}

    @abstractmethod
    def file_part(self, base64: str, media_type: str) -> Json:
        """For an image or a PDF."""

    def portable(self, media: Media) -> Json | None:
        """Its part, fit to be sent again in another message. None if only its own can hold it."""
        return without(media.part, *self.marker_keys) if media.is_named else None

    @abstractmethod
    def tool(self, name: str, description: str, schema: Json) -> Json:
        """The definition of a function that the model may call."""

    def user_message(self, content: str | list[Json]) -> Json:
        if isinstance(content, str) and not self.text_type:
            content = [self.text_part(content)]
        return {"role": "user", self.content_key: content}

    def model_message(self, text: str) -> Json:
        return self.user_message(text) | {"role": "assistant"}

    def append_user(self, messages: list[Json], text: str) -> list[Json]:
        return [*messages, self.user_message(text)]

    def prepend_text(self, message: Json, text: str) -> Json:
        return {**message, self.content_key: [self.text_part(text), *self.parts(message)]}

    def set_result(self, draft: Draft, path: Path, text: str) -> None:
        """Put `text` in place of something that `results` gave."""
        draft.set(path, text)

    def attach(self, draft: Draft, path: Path, text: str, part: Json) -> None:
        """Make `text` and `part` the whole of the result whose only text is at `path`."""
        if path[-1] in ("text", "json"):
            path, part = path[:-2], part | self.marker(draft.at(path[:-1]))
        draft.set(path, [self.text_part(text), part])

    def move_out(self, draft: Draft, media: Media, label: str, model: str) -> None:
        """Take `media` out of its tool result, and send it right after all of the results."""
        at, parts = media.path[0], [self.text_part(label), media.part]
        del draft.at(media.path[:-1])[media.path[-1]]
        if self.whole_result(media.path)[1:]:
            draft.at((at, self.content_key)).extend(parts)
            return
        while (later := draft.messages[at + 1 : at + 2]) and self.role(*later) == "tool":
            at += 1
        is_first = at not in draft.added
        draft.added[at] = [*draft.added.get(at, ()), self.user_message(parts)]
        if is_first and self.needs_reply_after_results(model):
            draft.insert_after((at,), self.model_message("Understood."))

    def replace_media(self, draft: Draft, media: Media, text: str) -> None:
        """Put `text` in place of `media`, keeping its cache marker."""
        draft.set(media.path, self.text_part(text) | self.marker(media.part))

    def annotate(self, draft: Draft, media: Media, text: str) -> None:
        """Put `text` beside `media`."""
        draft.insert_after(media.path, self.text_part(text))

    @abstractmethod
    def set_image(self, draft: Draft, media: Media, data: str | bytes, media_type: str) -> None:
        """Give an image new data: in the form it had, or as a data URI if it was remote."""

    def remove_call(self, draft: Draft, media: Media, text: str) -> None:
        """Take out a `stand_in` image with its call."""
        self.replace_media(draft, media, text)

    def without_thinking(self, message: Json) -> Json | None:
        """`message` without what is bound to the history before it; None if nothing is left."""
        return message

    # Cache markers

    def own_marker(self, request: Json) -> Json:
        """The marker to add if the provider caches only what is marked; otherwise empty."""
        return {}

    def marker(self, part: Json) -> Json:
        """The cache marker that `part` has, or is; otherwise empty."""
        return {key: part[key] for key in self.marker_keys if part.get(key)}

    def marked(self, parts: list[Json], marker: Json) -> list[Json]:
        """`parts` with a cache marker at the end."""
        for index in reversed(range(len(parts))):
            if parts[index].get("text") != "" and not self.is_signed({"content": [parts[index]]}):
                return [*parts[:index], parts[index] | marker, *parts[index + 1 :]]
        return parts

    # Asking for a summary

    @abstractmethod
    def for_summary(self, request: Json, cap: int | None) -> Json:
        """`request` set to give one reply of at most `cap` tokens, at no cost in cache."""

    def thinking_budget(self, request: Json) -> int:
        """Thinking is part of the cached prefix, and counts against the output cap."""
        rest = without(request, self.history_key, *self.system_keys, *self.tool_keys)
        budgets = [dig(request, "reasoning", "max_tokens"), *_values_at(rest, _THINKING_BUDGETS)]
        return max([0, *(budget for budget in budgets if isinstance(budget, int))])

    def without_prompt(self, request: Json) -> Json:
        """`request` without its tools, and without a system prompt outside its messages."""
        choices = ("tool_choice", "function_call", "parallel_tool_calls", "mcp_servers")
        return without(request, *self.system_keys, *self.tool_keys, *choices)

    @abstractmethod
    def text_only(self, request: Json) -> Json | None:
        """`request` set to be answered in plain text, or None if the format cannot say that."""

    @abstractmethod
    def is_constrained(self, request: Json) -> bool:
        """Whether it forces a tool or a schema, or has tools that the server would run."""

    def standalone(self, request: Json, text: str) -> Json:
        """A request of one message to the model that `request` goes to."""
        keys = (self.model_key, *self.routing_keys, *self.stream_keys)
        kept = {key: request[key] for key in request if key in keys or _ROUTING.search(key)}
        return {**kept, self.history_key: [self.user_message(text)]}

    # Reading a reply

    def reply(self, events: list[Json]) -> Reply | None:
        """What a stream's events say, or a whole body. None if they are not in this format."""
        said = [share for share in map(self.said, events) if share is not None]
        stop = next((share.stop for share in reversed(said) if share.stop), None)
        text, calls_tool = "".join(s.text for s in said), any(s.calls_tool for s in said)
        return Reply(text, calls_tool, stop) if said else None

    @abstractmethod
    def said(self, event: Json) -> Reply | None:
        """What one event, or a whole body, adds to the reply."""

    def error(self, status: int, message: str) -> Json:
        """The body of an error response."""
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def usage(self, body: Json) -> Json | None:
        """The usage figures in a reply's body, or in one event of a stream."""
        usage: Json | None = body.get(self.usage_key)
        return usage

    @abstractmethod
    def input_tokens(self, usage: Json) -> int | None:
        """The size of the whole request as the provider counted it, cached or not."""


def strings_in(content: object, path: Path) -> Iterator[tuple[Path, str]]:
    """The texts of content that is a string or a list of parts."""
    if isinstance(content, str):
        yield path, content
    elif isinstance(content, list):
        for index, part in enumerate(content):
            if isinstance(text := part.get("text"), str) and not part.get("thought"):
                yield (*path, index, "text"), text


def nested_strings(value: object, path: Path) -> Iterator[tuple[Path, str]]:
    """The texts of a result or a message, however deep in search results and documents."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from nested_strings(item, (*path, index))
    elif isinstance(value, dict):
        for key in filter(value.__contains__, _TEXT_KEYS):
            if not (key == "source" and isinstance(value[key], str)):  # an address
                yield from nested_strings(value[key], (*path, key))


def ran_on_server(usage: Json) -> bool:
    """Whether `usage` adds up the rounds of a tool loop, and so is not the request's size."""
    return any((usage.get("server_tool_use") or {}).values())


@lru_cache(1024)
def _is_setting(key: str) -> bool:
    return bool(_ROUTING.search(key) or _NOT_FOR_THE_MODEL.search(key))


def _holds_text(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, Data) or any(map(_holds_text, items))


def _values_at(value: object, keys: tuple[str, ...]) -> Iterator[object]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from [item] if key in keys else _values_at(item, keys)


def without_inner(request: Json, key: str, *inner: str) -> Json:
    """`request` without some keys of the object under `key`, or without that if it is emptied."""
    rest = without(request.get(key) or {}, *inner)
    return {**request, key: rest} if rest else without(request, key)


def bare_base64(data: str | bytes) -> str | bytes:
    """`data` without the head of a data URI."""
    return data.partition(",")[2] if isinstance(data, str) and data.startswith("data:") else data
