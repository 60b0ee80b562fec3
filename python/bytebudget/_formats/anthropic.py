"""Anthropic Messages, also as Bedrock, Vertex and Foundry serve it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from bytebudget import _core
from bytebudget._formats.base import (
    COMPACT,
    LITERAL_KEYS,
    Format,
    Reply,
    Role,
    bare_base64,
    nested_strings,
    ran_on_server,
    strings_in,
    without_inner,
)
from bytebudget._formats.draft import Draft, Json, Path, dig, without
from bytebudget._formats.media import Media, kind_of, unnamed_media

_OWN_KEYS = ("system", "anthropic_version", "stop_sequences", "output_config")
_THINKING = ("thinking", "redacted_thinking")
_OWN_BLOCKS = ("image", "document", "tool_use", "tool_result", *_THINKING)
_CHAT_BLOCKS = ("image_url", "file", "input_audio")
_ERRORS = {403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_CLIENT_TOOLS = (
    *("custom", "bash_", "text_editor", "computer", "browser", "memory"),
    *("tool_search", "wait_"),  # the server's, but they have no side effect
)


class Anthropic(Format):
    name = "anthropic"
    route = re.compile(
        r"(/v1/messages"
        r"|/(publishers/anthropic/models|model)/(?!count-tokens:)(?P<model>.+)"
        r"(:(rawPredict|streamRawPredict)|/invoke|/invoke-with-response-stream))$"
    )
    routing_keys = ("anthropic_version", "metadata", "inference_geo", "max_tokens")
    marker_keys = ("cache_control",)
    schema = _core.Schema(
        nests=["content"],
        media_types=["image", "document"],
        marker_keys=marker_keys,
        text_types=["text"],
        opaque_keys=["signature", "encrypted_content", "encrypted_index", "data"],
        literal_keys=LITERAL_KEYS,
    )

    def recognises(self, request: Json) -> bool:
        """Chat has `messages` too, so look for the first thing that only one of them has."""
        if "messages" not in request:
            return False
        for index, message in enumerate(request["messages"]):
            role = message.get("role")
            if role in ("tool", "developer") or (role == "system" and index == 0):
                return False
            if isinstance(content := message.get("content"), list):
                for block in content:
                    if (tag := block.get("type")) in _OWN_BLOCKS or tag in _CHAT_BLOCKS:
                        return tag in _OWN_BLOCKS
        if tools := request.get("tools"):
            return not any(dig(tools, 0, key) for key in ("function", "custom"))
        named = "max_tokens" in request and self.model(request).startswith("claude")
        return named or any(key in request for key in _OWN_KEYS)

    def user(self, request: Json) -> object:
        return dig(request, "metadata", "user_id")

    def is_partial(self, request: Json) -> bool:
        return dig(request, "thread", "type") == "continue" or bool(request.get("compaction"))

    def role(self, message: Json) -> Role:
        role = message.get("role")
        if role != "user":
            return "system" if role == "system" else "model"
        return "tool" if dig(message, "content", 0, "type") == "tool_result" else "user"

    def calls(self, message: Json) -> Iterable[tuple[object, Json]]:
        blocks = self.parts(message)
        return [(b.get("id"), b) for b in blocks if b.get("type", "").endswith("tool_use")]

    def answers(self, message: Json) -> Iterable[tuple[object, bool]]:
        results = (block for block in self.parts(message) if "tool_use_id" in block)
        return [(block["tool_use_id"], block.get("status") != "running") for block in results]

    def results(self, message: Json) -> Iterator[tuple[Path, Any]]:
        for index, block in enumerate(self.parts(message)):
            if "tool_use_id" in block:
                yield from nested_strings(block.get("content"), ("content", index, "content"))

    def media(self, path: Path, part: Json, size: int) -> Iterable[Media]:
        if part.get("type") not in ("image", "document"):
            return [unnamed_media(path, part, size)]
        source = part.get("source") or {}
        name = str(part.get("title") or source.get("url") or source.get("file_id") or "") or None
        media = Media(path, part, size, part["type"], None, source.get("media_type"), name)
        if source.get("type") == "content":
            return self._nested(media, source.get("content"))
        if source.get("type") == "text":
            media.text = str(source.get("data") or "")
        else:
            media.data = source.get("data")
        return [media.by_label()]

    def _nested(self, document: Media, content: Any) -> Iterator[Media]:
        """A document made of blocks stays, for its text; its images count one by one."""
        document.text = "\n".join(text for _, text in strings_in(content, ()))
        document.removable = False
        yield document
        if isinstance(content, list):
            for path, part, size in _core.index(content, self.schema, *COMPACT).media:
                yield from self.media((*document.path, "source", "content", *path), part, size)

    def is_signed(self, message: Json) -> bool:
        return any(block.get("type") in _THINKING for block in self.parts(message))

    def is_never_scaled(self, messages: list[Json], media: Media) -> bool:
        marked = dig(media.part, "transformations", "oversized_image") == "error"
        return marked or bool(dig(messages, *media.path[:-2], "toolset_name"))

    def is_fleeting(self, message: Json) -> bool:
        return message.get("clear_at") == "next_user_message"

    def is_prefill(self, message: Json) -> bool:
        return True

    def is_error(self, message: Json, path: Path) -> bool:
        return bool(dig(message, *path[:2], "is_error"))

    def file_part(self, base64: str, media_type: str) -> Json:
        source = {"type": "base64", "media_type": media_type, "data": base64}
        return {"type": kind_of(media_type), "source": source}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def replace_media(self, draft: Draft, media: Media, text: str) -> None:
        # A web fetch result must hold a document, and citations count documents by position.
        if media.path[-1] == "content" or dig(media.part, "citations", "enabled"):
            source = {"type": "text", "media_type": "text/plain", "data": text}
            draft.set((*media.path, "source"), source)
        else:
            super().replace_media(draft, media, text)

    def set_image(self, draft: Draft, media: Media, data: str | bytes, media_type: str) -> None:
        source = {"type": "base64", "media_type": media_type, "data": bare_base64(data)}
        draft.set((*media.path, "source"), source)

    def without_thinking(self, message: Json) -> Json | None:
        if not self.is_signed(message):
            return message
        rest = [block for block in message["content"] if block.get("type") not in _THINKING]
        return {**message, "content": rest} if rest else None

    def own_marker(self, request: Json) -> Json:
        return {} if request.get("cache_control") else {"cache_control": {"type": "ephemeral"}}

    def for_summary(self, request: Json, cap: int | None) -> Json:
        request = without(request, "stop_sequences", "thread", "resumption")
        return {**request, "max_tokens": cap} if cap else request

    def text_only(self, request: Json) -> Json:
        request = without(request, "tool_choice", "output_format")
        request = without_inner(request, "output_config", "format")
        if request.get("tools"):
            return {**request, "tool_choice": {"type": "none"}}
        return without(request, "mcp_servers")

    def is_constrained(self, request: Json) -> bool:
        choice = dig(request, "tool_choice", "type")
        tools = request.get("tools") or ()
        hosted = any(not (tool.get("type") or "custom").startswith(_CLIENT_TOOLS) for tool in tools)
        return bool(
            choice in ("any", "tool")
            or request.get("output_format")
            or dig(request, "output_config", "format")
            or ((hosted or request.get("mcp_servers")) and choice != "none")
        )

    def said(self, event: Json) -> Reply | None:
        if isinstance(event.get("content"), list):
            calls_tool = any(block.get("type") == "tool_use" for block in event["content"])
            return Reply(self.text(event), calls_tool, event.get("stop_reason") or "end_turn")
        if not isinstance(delta := event.get("delta"), dict):
            return None
        stop = delta.get("stop_reason")
        return Reply(delta.get("text") or "", stop == "tool_use", stop)

    def error(self, status: int, message: str) -> Json:
        kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def usage(self, body: Json) -> Json | None:
        return super().usage(body.get("message") or body)

    def input_tokens(self, usage: Json) -> int | None:
        # A server-side tool loop adds up its rounds. The last one's count is the context's size.
        rounds = [entry for entry in usage.get("iterations") or () if entry["type"] == "message"]
        if not rounds and ran_on_server(usage):
            return None
        counts = rounds[-1] if rounds else usage
        keys = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        return sum(counts.get(key) or 0 for key in keys) or None
