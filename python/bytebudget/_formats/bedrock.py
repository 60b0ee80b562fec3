"""Bedrock Converse, with media as the raw bytes that boto3 takes or as base64."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from bytebudget._core import Schema, from_base64
from bytebudget._formats.base import (
    LITERAL_KEYS,
    SPACED,
    Format,
    Reply,
    Role,
    nested_strings,
    strings_in,
    without_inner,
)
from bytebudget._formats.draft import Draft, Json, Path, dig
from bytebudget._formats.media import Media, MediaKind, kind_of, unnamed_media

_KINDS: tuple[MediaKind, ...] = ("image", "document", "audio", "video")
_OWN_KEYS = ("modelId", "inferenceConfig", "toolConfig")
_GUARDED_TEXT = ("guardContent", "text", "text")
_CITED = ("citationsContent", "content")


class Bedrock(Format):
    name = "bedrock"
    route = re.compile(r"/model/(?P<model>.+)/converse(-stream)?$")
    dialect = SPACED
    model_key = "modelId"
    tool_keys = ("toolConfig",)
    routing_keys = ("requestMetadata", "projectIdentifier", "guardrailConfig", "schemaVersion")
    text_type = None
    marker_keys = ("cachePoint",)
    schema = Schema(
        nests=["content", "toolResult", "tools"],
        media_keys=_KINDS,
        marker_keys=marker_keys,
        opaque_keys=["signature", "redactedContent"],
        literal_keys=LITERAL_KEYS,
    )

    def recognises(self, request: Json) -> bool:
        block = dig(request, "messages", 0, "content", 0)
        untyped = isinstance(block, dict) and "type" not in block
        return "messages" in request and (untyped or any(key in request for key in _OWN_KEYS))

    def role(self, message: Json) -> Role:
        role = message.get("role")
        if role != "user":
            return "system" if role == "system" else "model"
        return "tool" if any(self.answers(message)) else "user"

    def _blocks(self, message: Json, key: str) -> list[Json]:
        return [block[key] for block in self.parts(message) if key in block]

    def texts(self, message: Json) -> Iterator[tuple[Path, str]]:
        for index, block in enumerate(self.parts(message)):
            if isinstance(text := block.get("text"), str):
                yield ("content", index, "text"), text
            elif text := dig(block, *_GUARDED_TEXT):
                yield ("content", index, *_GUARDED_TEXT), text
            else:
                yield from strings_in(dig(block, *_CITED), ("content", index, *_CITED))

    def calls(self, message: Json) -> Iterable[tuple[object, Json]]:
        return [(call.get("toolUseId"), call) for call in self._blocks(message, "toolUse")]

    def answers(self, message: Json) -> Iterable[tuple[object, bool]]:
        return [(result.get("toolUseId"), True) for result in self._blocks(message, "toolResult")]

    def results(self, message: Json) -> Iterator[tuple[Path, Any]]:
        for index, block in enumerate(self.parts(message)):
            for inner, result in enumerate(dig(block, "toolResult", "content") or ()):
                path = ("content", index, "toolResult", "content", inner)
                if value := result.get("json"):
                    yield (*path, "json"), value
                yield from nested_strings(result, path)

    def set_result(self, draft: Draft, path: Path, text: str) -> None:
        if path[-1] == "json":
            draft.set(path[:-1], self.text_part(text))
        else:
            draft.set(path, text)

    def media(self, path: Path, part: Json, size: int) -> Iterable[Media]:
        if not (kind := next((kind for kind in _KINDS if kind in part), None)):
            return [unnamed_media(path, part, size)]
        source = part[kind].get("source") or {}
        label = f"{'application' if kind == 'document' else kind}/{part[kind].get('format')}"
        name = part[kind].get("name") or dig(source, "s3Location", "uri")
        blocks = [text for _, text in strings_in(source.get("content"), ())]
        text = "\n".join(blocks) if blocks else source.get("text")
        return [Media(path, part, size, kind, source.get("bytes"), label, name, text)]

    def is_signed(self, message: Json) -> bool:
        return any(self._blocks(message, "reasoningContent"))

    def is_prefill(self, message: Json) -> bool:
        return True

    def append_user(self, messages: list[Json], text: str) -> list[Json]:
        if not messages or messages[-1].get("role") != "user":
            return super().append_user(messages, text)
        *earlier, last = messages  # roles have to alternate
        return [*earlier, {**last, "content": [*self.parts(last), self.text_part(text)]}]

    def is_error(self, message: Json, path: Path) -> bool:
        return bool(dig(message, *path[:3], "status") == "error")

    def result_holds(self, media: Media, model: str) -> bool:
        """Only these two families take more than text and JSON there."""
        return media.kind != "audio" and bool(re.search("claude|nova", model))

    def file_part(self, base64: str, media_type: str) -> Json:
        kind, source = kind_of(media_type), {"bytes": from_base64(base64)}
        file = {"format": media_type.partition("/")[2], "source": source}
        return {kind: file if kind == "image" else {**file, "name": "file"}}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        spec = {"name": name, "description": description, "inputSchema": {"json": schema}}
        return {"toolSpec": spec}

    def attach(self, draft: Draft, path: Path, text: str, part: Json) -> None:
        if document := part.get("document"):  # no two in a request may have the same name
            name = f"{str(document.get('name'))[:150]} (recalled {path[0]}-{path[2]})"
            part = {"document": {**document, "name": name}}
        super().attach(draft, path, text, part)

    def set_image(self, draft: Draft, media: Media, data: str | bytes, media_type: str) -> None:
        image = {"format": media_type.removeprefix("image/"), "source": {"bytes": data}}
        draft.at((*media.path, "image")).update(image)

    def without_thinking(self, message: Json) -> Json | None:
        if not self.is_signed(message):
            return message
        rest = [block for block in message["content"] if "reasoningContent" not in block]
        return {**message, "content": rest or [self.text_part("[bytebudget: thinking left out]")]}

    def own_marker(self, request: Json) -> Json:
        # Other models refuse a request with a cache point.
        caches = re.search("claude-(?!3-(haiku|sonnet|opus)|v2)|nova", self.model(request))
        return {"cachePoint": {"type": "default"}} if caches else {}

    def marked(self, parts: list[Json], marker: Json) -> list[Json]:
        return [*parts, marker]

    def for_summary(self, request: Json, cap: int | None) -> Json:
        request = without_inner(request, "inferenceConfig", "stopSequences")
        if cap is None:
            return request
        return {
            **request,
            "inferenceConfig": {**request.get("inferenceConfig", {}), "maxTokens": cap},
        }

    def without_prompt(self, request: Json) -> Json:
        # A history that has a call is rejected without tools.
        stub = {"toolSpec": {"name": "unused", "inputSchema": {"json": {"type": "object"}}}}
        tools = {"toolConfig": {"tools": [stub]}} if "toolConfig" in request else {}
        return super().without_prompt(request) | tools

    def text_only(self, request: Json) -> Json | None:
        # Tools cannot be turned off here, nor left out while the history has a call.
        if "toolConfig" in request:
            return None
        return without_inner(request, "outputConfig", "textFormat")

    def is_constrained(self, request: Json) -> bool:
        choice = dig(request, "toolConfig", "toolChoice") or {}
        hosted = any("systemTool" in tool for tool in dig(request, "toolConfig", "tools") or ())
        forced = "any" in choice or "tool" in choice
        return hosted or forced or bool(dig(request, "outputConfig", "textFormat"))

    def said(self, event: Json) -> Reply | None:
        if isinstance(message := dig(event, "output", "message"), dict):
            return Reply(self.text(message), any(self.calls(message)), event.get("stopReason"))
        text = dig(event, "contentBlockDelta", "delta", "text")
        stop = dig(event, "messageStop", "stopReason")
        return Reply(text or "", stop == "tool_use", stop) if text or stop else None

    def error(self, status: int, message: str) -> Json:
        return {"message": message}

    def usage(self, body: Json) -> Json | None:
        return super().usage(body.get("metadata") or body)

    def input_tokens(self, usage: Json) -> int | None:
        keys = ("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")
        return sum(usage.get(key) or 0 for key in keys) or None
