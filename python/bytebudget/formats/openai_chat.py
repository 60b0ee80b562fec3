"""OpenAI Chat Completions, which most other servers speak too."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from bytebudget._core import Layout
from bytebudget.formats.base import Format, Reply, Role, strings_in
from bytebudget.formats.draft import Draft, Json, Path, dig, without
from bytebudget.formats.media import Media

_ROLES: dict[object, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "model",
    "tool": "tool",
    "function": "tool",
}


class OpenAI(Format):
    """What Chat and Responses share."""

    marker_keys = ("prompt_cache_breakpoint", "cache_control")  # gateways take Anthropic's too
    routing_keys = ("user", "safety_identifier", "store")

    def role(self, message: Json) -> Role:
        return _ROLES.get(message.get("role"), "user")

    def user(self, request: Json) -> object:
        return request.get("safety_identifier") or request.get("user")


class OpenAIChat(OpenAI):
    name = "openai-chat"
    route = re.compile(r"(/openai/deployments/(?P<model>[^/]+))?/chat/completions$")
    system_keys = ()
    tool_keys = ("tools", "functions")
    layout = Layout(
        nests=["content"],
        media_types=["image_url", "file", "input_audio", "video_url", "audio_url"],
        marker_keys=OpenAI.marker_keys,
        text_types=["text"],
        opaque_keys=["signature", "thought_signature", "reasoning_details"],
    )

    def recognises(self, request: Json) -> bool:
        return "messages" in request

    def texts(self, message: Json) -> Iterator[tuple[Path, str]]:
        return iter(()) if self.role(message) == "tool" else super().texts(message)

    def calls(self, message: Json) -> Iterable[tuple[object, Json]]:
        return [(call.get("id"), call) for call in message.get("tool_calls") or ()]

    def answers(self, message: Json) -> Iterable[tuple[object, bool]]:
        return [(message["tool_call_id"], True)] if "tool_call_id" in message else []

    def results(self, message: Json) -> Iterable[tuple[Path, Any]]:
        is_result = self.role(message) == "tool"
        return strings_in(message.get("content"), ("content",)) if is_result else ()

    def media(self, path: Path, part: Json, size: int) -> Iterable[Media]:
        tag = part["type"]
        inner = part.get(tag)
        if not isinstance(inner, dict):
            inner = {"url": inner}  # some servers take a bare string
        if tag == "image_url":
            media = Media(path, part, size, "image", detail=inner.get("detail"))
        elif tag == "file":
            return [file_media(path, part, size, inner)]
        else:
            media = Media(
                path, part, size, "video" if tag == "video_url" else "audio", inner.get("data")
            )
        return [media.at(inner.get("url"))]

    def is_prefill(self, message: Json) -> bool:
        return bool(message.get("prefix") or message.get("partial"))

    def set_image(self, draft: Draft, media: Media, data: str | bytes, media_type: str) -> None:
        inner = ("url",) if isinstance(media.part["image_url"], dict) else ()
        draft.set((*media.path, "image_url", *inner), data)

    def for_summary(self, request: Json, cap: int | None) -> Json:
        dropped = ("stream", "stream_options", "stop", "n", "prediction", "audio", "modalities")
        request = without(request, *dropped)
        if cap is None:
            return request
        return {
            **request,
            "max_tokens" if "max_tokens" in request else "max_completion_tokens": cap,
        }

    def text_only(self, request: Json) -> Json:
        request = without(request, "response_format", "web_search_options", "tool_choice")
        if request.get("functions"):
            request["function_call"] = "none"
        return {**request, "tool_choice": "none"} if request.get("tools") else request

    def is_constrained(self, request: Json) -> bool:
        return (
            request.get("tool_choice", request.get("function_call")) not in (None, "auto", "none")
            or dig(request, "response_format", "type") not in (None, "text")
            or request.get("web_search_options") is not None
        )

    def standalone(self, request: Json, text: str) -> Json:
        # Which name the server has for the output cap shows only in the caller's own request.
        cap = {"max_tokens": request["max_tokens"]} if "max_tokens" in request else {}
        return super().standalone(request, text) | cap

    def reply(self, body: Json) -> Reply | None:
        message = dig(body, "choices", 0, "message")
        if not isinstance(message, dict):
            return None
        stopped = _was_stopped(body)
        return Reply(
            self.text(message), _calls_tool(message), not (stopped or message.get("refusal"))
        )

    def streamed(self, events: list[Json]) -> Reply:
        deltas = [dig(event, "choices", 0, "delta") or {} for event in events]
        text, stopped = "".join(map(self.text, deltas)), any(map(_was_stopped, events))
        return Reply(text, any(map(_calls_tool, deltas)), not stopped)

    def input_tokens(self, usage: Json) -> int | None:
        return usage.get("prompt_tokens")


def file_media(path: Path, part: Json, size: int, file: Json) -> Media:
    """A document from the fields that both OpenAI formats have for one."""
    name = file.get("filename") or file.get("file_url") or file.get("file_id")
    data = file.get("file_data")
    media = Media(path, part, size, "document", data, name=name)
    return media.at(data) if isinstance(data, str) and data.startswith("data:") else media


def _was_stopped(body: Json) -> bool:
    return dig(body, "choices", 0, "finish_reason") in ("length", "content_filter")


def _calls_tool(message: Json) -> bool:
    return bool(message.get("tool_calls") or message.get("function_call"))
