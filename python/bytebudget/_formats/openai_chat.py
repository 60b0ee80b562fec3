"""OpenAI Chat Completions, which most other servers speak too."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from bytebudget._core import Blob, Schema
from bytebudget._formats.base import (
    LITERAL_KEYS,
    Format,
    Reply,
    Role,
    nested_strings,
    ran_on_server,
    without_inner,
)
from bytebudget._formats.draft import Draft, Json, Path, dig, without
from bytebudget._formats.media import Media, MediaKind, kind_of, unnamed_media

_ROLES: dict[object, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "model",
    "tool": "tool",
    "function": "tool",
    "user": "user",
}
_MEDIA_TYPES: dict[str, MediaKind] = {
    "image_url": "image",
    "file": "document",
    "document_url": "document",
    "input_audio": "audio",
    "audio_url": "audio",
    "video_url": "video",
}
_THINKING_KEYS = ("thinking_blocks", "reasoning_details")
"""Where LiteLLM and OpenRouter keep Claude's thinking."""
_OLLAMA_KEYS = ("options", "keep_alive", "think")
_SEARCH_KEYS = ("web_search_options", "search_parameters", "enable_search", "plugins")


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
    system_keys = ("system", "documents")  # as vLLM and some gateways take them
    tool_keys = ("tools", "functions")
    results_hold_images = False
    schema = Schema(
        nests=["content", "images"],
        media_types=list(_MEDIA_TYPES),
        marker_keys=OpenAI.marker_keys,
        text_types=["text"],
        opaque_keys=["signature", "thought_signature", "reasoning_details"],
        literal_keys=LITERAL_KEYS,
    )

    def recognises(self, request: Json) -> bool:
        """Many other formats have `messages` too, such as Ollama's and LangChain's."""
        if "messages" not in request or any(key in request for key in _OLLAMA_KEYS):
            return False
        return all(
            message.get("role") in _ROLES
            and (len(message) <= 2 or "tool_call_id" in message or not _is_ollamas(message))
            for message in request["messages"]
        )

    def texts(self, message: Json) -> Iterator[tuple[Path, str]]:
        return iter(()) if self.role(message) == "tool" else super().texts(message)

    def calls(self, message: Json) -> Iterable[tuple[object, Json]]:
        return [(call.get("id"), call) for call in message.get("tool_calls") or ()]

    def answers(self, message: Json) -> Iterable[tuple[object, bool]]:
        return [(message["tool_call_id"], True)] if "tool_call_id" in message else []

    def results(self, message: Json) -> Iterable[tuple[Path, Any]]:
        is_result = self.role(message) == "tool"
        return nested_strings(message.get("content"), ("content",)) if is_result else ()

    def media(self, path: Path, part: Json, size: int) -> Iterable[Media]:
        if (tag := str(part.get("type"))) not in _MEDIA_TYPES:
            return [unnamed_media(path, part, size)]
        inner = part.get(tag)
        if not isinstance(inner, dict):
            inner = {"url": inner}  # some servers take a bare string
        if tag == "file":
            return [file_media(path, part, size, inner)]
        media = Media(path, part, size, _MEDIA_TYPES[tag])
        media.data, media.detail = inner.get("data"), inner.get("detail")
        media.label = inner.get("format") if tag == "image_url" else None  # LiteLLM's, for a URL
        return [media.at(inner.get("url")).by_label()]

    def is_signed(self, message: Json) -> bool:
        return any(map(message.get, _THINKING_KEYS))

    def without_thinking(self, message: Json) -> Json | None:
        if not self.is_signed(message):
            return message
        message = without_inner(message, "provider_specific_fields", *_THINKING_KEYS)
        message = without(message, *_THINKING_KEYS)
        return message if message.get("content") or message.get("tool_calls") else None

    def file_part(self, base64: str, media_type: str) -> Json:
        url = f"data:{media_type};base64,{base64}"
        if kind_of(media_type) == "image":
            return {"type": "image_url", "image_url": {"url": url}}
        return {"type": "file", "file": {"filename": "file.pdf", "file_data": url}}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def replace_media(self, draft: Draft, media: Media, text: str) -> None:
        if media.path[1] != "images":
            super().replace_media(draft, media, text)
            return
        self.annotate(draft, media, text)
        message = draft.at(media.path[:1])
        del draft.at(media.path[:2])[media.path[2]]
        if not message["images"]:
            del message["images"]

    def annotate(self, draft: Draft, media: Media, text: str) -> None:
        if media.path[1] != "images":
            super().annotate(draft, media, text)
            return
        message = draft.at(media.path[:1])  # a model's own images lie beside its content
        if isinstance(said := message.get("content"), list):
            message["content"] = [*said, self.text_part(text)]
        else:
            message["content"] = f"{said}\n{text}" if said else text

    def is_prefill(self, message: Json) -> bool:
        return bool(message.get("prefix") or message.get("partial"))

    def set_image(self, draft: Draft, media: Media, data: str | bytes, media_type: str) -> None:
        inner = ("url",) if isinstance(media.part["image_url"], dict) else ()
        draft.set((*media.path, "image_url", *inner), data)

    def for_summary(self, request: Json, cap: int | None) -> Json:
        request = without(request, "stop", "n", "prediction", "audio", "modalities")
        if cap is None:
            return request
        return {
            **request,
            "max_tokens" if "max_tokens" in request else "max_completion_tokens": cap,
        }

    def text_only(self, request: Json) -> Json:
        request = without(request, "response_format", "tool_choice", *_SEARCH_KEYS)
        if request.get("functions"):
            request["function_call"] = "none"
        return {**request, "tool_choice": "none"} if request.get("tools") else request

    def is_constrained(self, request: Json) -> bool:
        choice = request.get("tool_choice", request.get("function_call"))
        types = {tool.get("type") for tool in request.get("tools") or ()}
        return (
            choice not in (None, "auto", "none")
            or (choice != "none" and not types <= {None, "function", "custom"})
            or dig(request, "response_format", "type") not in (None, "text")
            or any(request.get(key) not in (None, False) for key in _SEARCH_KEYS)
        )

    def standalone(self, request: Json, text: str) -> Json:
        # Which name the server has for the output cap shows only in the caller's own request.
        cap = {"max_tokens": request["max_tokens"]} if "max_tokens" in request else {}
        return super().standalone(request, text) | cap

    def said(self, event: Json) -> Reply | None:
        choice = dig(event, "choices", 0)
        whole = dig(choice, "message")
        if not isinstance(message := whole or dig(choice, "delta"), dict):
            return None
        stop = choice.get("finish_reason") or ("stop" if whole else None)
        calls_tool = bool(message.get("tool_calls") or message.get("function_call"))
        return Reply(self.text(message), calls_tool, "refusal" if message.get("refusal") else stop)

    def usage(self, body: Json) -> Json | None:
        return super().usage(body) or dig(body, "x_groq", "usage")

    def input_tokens(self, usage: Json) -> int | None:
        return None if ran_on_server(usage) else usage.get("prompt_tokens")


def file_media(path: Path, part: Json, size: int, file: Json) -> Media:
    """A document from the fields that both OpenAI formats have for one."""
    name = file.get("filename") or file.get("file_url") or file.get("file_id")
    data = file.get("file_data")
    media = Media(path, part, size, "document", data, name=name)
    media.repairable = False
    return (
        media.at(data).by_label() if isinstance(data, str | Blob) and data[:5] == "data:" else media
    )


def _is_ollamas(message: Json) -> bool:
    images, calls = message.get("images"), message.get("tool_calls")
    if calls and "id" not in calls[0] and isinstance(dig(calls, 0, "function", "arguments"), dict):
        return True
    return "tool_name" in message or bool(images and not isinstance(images[0], dict))
