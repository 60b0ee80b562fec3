"""OpenAI Responses, where the history is a list of items and not all of them are messages."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from bytebudget._core import Schema
from bytebudget._formats.base import (
    LITERAL_KEYS,
    Reply,
    Role,
    bare_base64,
    nested_strings,
    without_inner,
)
from bytebudget._formats.draft import GONE, Draft, Json, Path, dig, without
from bytebudget._formats.media import Media, kind_of, unnamed_media
from bytebudget._formats.openai_chat import OpenAI, file_media

STAND_IN = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQAAAABbAUdZAAAA"
    "D0lEQVR42mP4DwQMg5cAANrpf4Em8vpjAAAAAElFTkSuQmCC"
)
"""A white square of 32 px, for where only an image may be."""

_SETTINGS_ITEMS = ("configuration_update", "additional_tools")
_OUTPUTS_OF_THE_SERVER = ("program_output", "clock_call_output")
_RESULT_KEYS = ("output", "outputs", "results")
_CLIENT_TOOLS = ("function", "custom", "namespace", "local_shell", "shell", "apply_patch")
_MEDIA_TYPES = (
    *("input_image", "input_file", "input_audio", "computer_screenshot"),
    *("image", "image_generation_call", "video_read_call_output"),
)


class OpenAIResponses(OpenAI):
    name = "openai-responses"
    route = re.compile(r"/responses$")
    history_key = "input"
    system_keys = ("instructions", "prompt")
    text_type = "input_text"
    schema = Schema(
        nests=["content", "output", "outputs"],
        media_types=_MEDIA_TYPES,
        marker_keys=OpenAI.marker_keys,
        text_types=["input_text", "output_text"],
        opaque_keys=["encrypted_content", "fingerprint", "id"],
        literal_keys=LITERAL_KEYS,
    )

    def recognises(self, request: Json) -> bool:
        return "input" in request or isinstance(request.get("prompt"), dict)

    def messages(self, request: Json) -> list[Json]:
        items = request.get("input") or []
        return [self.user_message(items)] if isinstance(items, str) else items

    def is_partial(self, request: Json) -> bool:
        return bool(request.get("previous_response_id") or request.get("conversation")) or any(
            "role" not in item
            and item.get("type") in (None, "item_reference", "compaction_trigger")
            for item in self.messages(request)
        )

    def role(self, message: Json) -> Role:
        tag = message.get("type") or ""
        if tag in _SETTINGS_ITEMS:
            return "system"
        if "role" in message:
            return super().role(message)
        by_server = tag in _OUTPUTS_OF_THE_SERVER or message.get("execution") == "server"
        is_output = tag.endswith(("_output", "_approval_response"))
        return "tool" if is_output and not by_server else "model"

    def texts(self, message: Json) -> Iterator[tuple[Path, str]]:
        return super().texts(message) if "role" in message else iter(())

    def calls(self, message: Json) -> Iterable[tuple[object, Json]]:
        tag = message.get("type") or ""
        if tag == "mcp_approval_request":
            return [(message.get("id"), message)]
        is_call = message.get("call_id") and not tag.endswith("_output")
        return [(message["call_id"], message)] if is_call else []

    def others(self, message: Json) -> list[Json]:
        if "role" in message:
            return super().others(message)
        tag = message.get("type") or ""
        is_known = any(self.calls(message)) or tag.endswith(("_output", "reasoning", "compaction"))
        return [] if is_known else [without(message, "id", "result", *_RESULT_KEYS)]

    def answers(self, message: Json) -> Iterable[tuple[object, bool]]:
        if approval := message.get("approval_request_id"):
            # A call that is approved is open until the server has made it.
            return [(approval, not message.get("approve"))]
        if (message.get("type") or "").endswith("_output"):
            return [(message.get("call_id") or message.get("id"), True)]
        return []

    def awaits_server(self, messages: list[Json]) -> bool:
        return not all(dict(a for message in messages for a in self.answers(message)).values())

    def results(self, message: Json) -> Iterator[tuple[Path, Any]]:
        if "role" not in message and message.get("type") not in _OUTPUTS_OF_THE_SERVER:
            for key in _RESULT_KEYS:
                yield from nested_strings(message.get(key), (key,))

    def media(self, path: Path, part: Json, size: int) -> Iterable[Media]:
        if (tag := part.get("type")) not in _MEDIA_TYPES:
            return [unnamed_media(path, part, size)]
        if tag == "input_file":
            return [file_media(path, part, size, part)]
        media = Media(path, part, size, "image", name=part.get("file_id"))
        if tag in ("input_image", "computer_screenshot"):
            media.detail = part.get("detail")
            media.stand_in = tag == "computer_screenshot"
            return [media.at(part.get("image_url")).by_label()]
        media.repairable = False
        if tag == "input_audio":
            media.kind, media.data = "audio", dig(part, "input_audio", "data")
        elif tag == "image_generation_call":
            media.data = part.get("result")
            if not media.data:
                return []
        elif tag == "video_read_call_output":
            if not isinstance(part.get("output"), dict):
                return []
            # What the server read has to go back as it came.
            media.kind, media.removable = "video", part.get("execution") != "server"
        return [media.at(part.get("audio_url") or part.get("url"))]

    def is_signed(self, message: Json) -> bool:
        return bool(message.get("encrypted_content"))

    def is_sealed(self, message: Json) -> bool:
        return message.get("type") == "compaction"

    def file_part(self, base64: str, media_type: str) -> Json:
        url = f"data:{media_type};base64,{base64}"
        if kind_of(media_type) == "image":
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        return {"type": "input_file", "filename": "file.pdf", "file_data": url}

    def portable(self, media: Media) -> Json | None:
        if media.stand_in:
            return {
                "detail": "auto",
                **without(media.part, *self.marker_keys),
                "type": "input_image",
            }
        if str(media.part.get("type")).startswith("input_"):
            return super().portable(media)
        data, header = bare_base64(str(media.data or "")), media.header
        return self.file_part(str(data), header.media_type) if header else None

    def tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", **function, "strict": False}

    def replace_media(self, draft: Draft, media: Media, text: str) -> None:
        match media.part["type"]:
            case "computer_screenshot":
                self.set_image(draft, media, STAND_IN, "image/png")
                self.annotate(draft, media, text)
            case "image_generation_call":
                # Its id names a stored item, and nothing is stored under `store=False`.
                draft.set(media.path, self.model_message(text))
                _remove_reasoning(draft.messages, media.path[0])
            case "video_read_call_output":
                draft.set((*media.path, "output"), text)
            case "image":
                draft.set(media.path, {"type": "logs", "logs": text})
            case _:
                super().replace_media(draft, media, text)

    def annotate(self, draft: Draft, media: Media, text: str) -> None:
        if media.stand_in:  # its output has no room for text
            draft.insert_after(media.path[:1], self.user_message(text))
        else:
            super().annotate(draft, media, text)

    def set_image(self, draft: Draft, media: Media, data: str | bytes, media_type: str) -> None:
        draft.set(media.path, {**without(media.part, "file_id"), "image_url": data})

    def remove_call(self, draft: Draft, media: Media, text: str) -> None:
        index = media.path[0]
        items, call_id = draft.messages, draft.messages[index].get("call_id")
        earlier = range(index - 1, -1, -1)
        call = next((i for i in earlier if items[i].get("call_id") == call_id), None)
        if call is None:  # the server holds the call, and is owed its output
            self.replace_media(draft, media, text)
            return
        items[index], items[call] = self.user_message(text), GONE
        if not self._reply_goes_on(items, call):
            _remove_reasoning(items, call)

    def _reply_goes_on(self, items: list[Json], index: int) -> bool:
        """Whether a later item of the same reply still needs the reasoning before `index`."""
        later = next(items[i] for i in range(index, len(items)) if items[i])
        return self.role(later) == "model" and later.get("type") != "reasoning"

    def for_summary(self, request: Json, cap: int | None) -> Json:
        request = without(request, "background", "background_options")
        return {**request, "max_output_tokens": cap} if cap else request

    def text_only(self, request: Json) -> Json:
        request = without_inner(without(request, "tool_choice"), "text", "format")
        has_tools = request.get("tools") or _has_hosted_tools(request)
        return {**request, "tool_choice": "none"} if has_tools else request

    def is_constrained(self, request: Json) -> bool:
        choice = request.get("tool_choice")
        return (
            choice not in (None, "auto", "none")
            or dig(request, "text", "format", "type") not in (None, "text")
            or (choice != "none" and _has_hosted_tools(request))
        )

    def reply(self, events: list[Json]) -> Reply | None:
        """A stream ends with the whole reply, but some servers leave out the items sent before."""
        last = dig(events, -1, "response") or dig(events, -1) or {}
        done = [e["item"] for e in events if e.get("type") == "response.output_item.done"]
        return self.said({**last, "output": done} if done and not last.get("output") else last)

    def said(self, event: Json) -> Reply | None:
        if not isinstance(items := event.get("output"), list):
            return None
        said = [item for item in items if "role" in item]
        refused = any(part.get("type") == "refusal" for item in said for part in self.parts(item))
        stop = event.get("status") or ("completed" if "type" not in event else None)
        calls_tool = bool(items) and any(self.calls(items[-1]))
        return Reply("\n".join(map(self.text, said)), calls_tool, "refusal" if refused else stop)

    def usage(self, body: Json) -> Json | None:
        return super().usage(body.get("response") or body)

    def input_tokens(self, usage: Json) -> int | None:
        return usage.get("input_tokens")


def _remove_reasoning(items: list[Json], index: int) -> None:
    """A reasoning item is rejected without the item that followed it."""
    while index and (not items[index - 1] or items[index - 1].get("type") == "reasoning"):
        index -= 1
        items[index] = GONE


def _has_hosted_tools(request: Json) -> bool:
    """Whether the server may have a tool to run. A stored prompt can bring any."""
    items = request.get("input")
    added = [item for item in items if "tools" in item] if isinstance(items, list) else []
    tools = [tool for holder in (request, *added) for tool in holder.get("tools") or ()]
    return bool(request.get("prompt")) or any(map(_is_hosted, tools))


def _is_hosted(tool: Json) -> bool:
    tag, place = tool.get("type") or "", dig(tool, "environment", "type")
    if tag == "shell":
        return place not in (None, "local")
    return bool(tag) and tag not in _CLIENT_TOOLS and not tag.startswith("computer")
