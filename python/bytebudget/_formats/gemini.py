"""Gemini's generateContent. Its keys come in camel case, snake case, or a mix of the two."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from bytebudget._core import Schema
from bytebudget._formats.base import (
    LITERAL_KEYS,
    SPACED,
    Format,
    Reply,
    Role,
    bare_base64,
    nested_strings,
    without_inner,
)
from bytebudget._formats.draft import Draft, Json, Path, dig, without
from bytebudget._formats.media import Media, kind_of, unnamed_media

_NOTES = "bytebudget_notes"
_LONGEST_URL = 1000


@cache
def _spellings(*names: str) -> tuple[str, ...]:
    return (*names, *(re.sub("[A-Z]", r"_\g<0>", name).lower() for name in names))


def _key(mapping: Json, name: str) -> str:
    """`name` as `mapping` spells it."""
    snake = _spellings(name)[1]
    return snake if snake in mapping else name


def _get(mapping: Json | None, name: str) -> Any:
    return mapping.get(_key(mapping, name)) if mapping else None


class Gemini(Format):
    name = "gemini"
    route = re.compile(r"/(?P<model>[^/]+):(generateContent|streamGenerateContent)$")
    dialect = SPACED
    history_key = "contents"
    content_key = "parts"
    usage_key = "usageMetadata"
    system_keys = _spellings("systemInstruction")
    routing_keys = ("labels",)
    text_type = None
    schema = Schema(
        nests=["parts", *_spellings("functionResponse")],
        media_keys=_spellings("inlineData", "fileData"),
        opaque_keys=_spellings("thoughtSignature"),
        literal_keys=LITERAL_KEYS,
    )

    def recognises(self, request: Json) -> bool:
        return "contents" in request

    def is_partial(self, request: Json) -> bool:
        return bool(_get(request, "cachedContent"))

    def role(self, message: Json) -> Role:
        if message.get("role") == "model":
            return "model"
        return "tool" if any(self.answers(message)) else "user"

    def calls(self, message: Json) -> Iterable[tuple[object, Json]]:
        calls = filter(None, (_get(part, "functionCall") for part in self.parts(message)))
        return [(call.get("id"), call) for call in calls]

    def answers(self, message: Json) -> Iterable[tuple[object, bool]]:
        responses = filter(None, (_get(part, "functionResponse") for part in self.parts(message)))
        return [(response.get("id"), True) for response in responses]

    def results(self, message: Json) -> Iterator[tuple[Path, Any]]:
        for index, part in enumerate(self.parts(message)):
            if response := dig(_get(part, "functionResponse"), "response"):
                yield ("parts", index, _key(part, "functionResponse"), "response"), response
            key = _key(part, "codeExecutionResult")
            yield from nested_strings(part.get(key), ("parts", index, key))

    def model_message(self, text: str) -> Json:
        return self.user_message(text) | {"role": "model"}

    def set_result(self, draft: Draft, path: Path, text: str) -> None:
        if path[-1] != "response":
            draft.set(path, text)
            return
        # A computer-use response is refused without its URL.
        url = draft.at(path).get("url")
        kept = {"url": url[:_LONGEST_URL]} if isinstance(url, str) else {}
        draft.set(path, {**kept, "output": text})

    def media(self, path: Path, part: Json, size: int) -> Iterable[Media]:
        if (blob := _get(part, "inlineData") or _get(part, "fileData")) is None:
            return [unnamed_media(path, part, size)]
        label = _get(blob, "mimeType")
        name = _get(blob, "displayName") or _get(blob, "fileUri")
        media = Media(path, part, size, kind_of(label), blob.get("data"), label, name)
        media.removable = not _get(part, "thoughtSignature")
        # A file URI is the provider's own to read, often with its credentials.
        media.repairable = media.removable and media.data is not None
        return [media]

    def is_signed(self, message: Json) -> bool:
        return any(_get(part, "thoughtSignature") for part in self.parts(message))

    def is_error(self, message: Json, path: Path) -> bool:
        return bool(dig(message, *path, "error"))

    def result_holds(self, media: Media, model: str) -> bool:
        is_inline_image = media.kind == "image" and media.data is not None
        return is_inline_image and bool(re.search("gemini-[3-9]", model))

    def file_part(self, base64: str, media_type: str) -> Json:
        return {"inlineData": {"mimeType": media_type, "data": base64}}

    def portable(self, media: Media) -> Json | None:
        """A display name has to be unique, and only a function's response may have one."""
        key = _key(media.part, "fileData" if media.data is None else "inlineData")
        blob = media.part.get(key)
        return {key: without(blob, *_spellings("displayName"))} if blob else None

    def tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"functionDeclarations": [function]}

    def attach(self, draft: Draft, path: Path, text: str, part: Json) -> None:
        self.set_result(draft, path, text)
        draft.at(path[:-1])["parts"] = [part]

    def move_out(self, draft: Draft, media: Media, label: str, model: str) -> None:
        super().move_out(draft, media, label, model)
        del draft.at(media.path[:-2])["parts"]

    def replace_media(self, draft: Draft, media: Media, text: str) -> None:
        if not _in_response(media):
            super().replace_media(draft, media, text)
            return
        self.annotate(draft, media, text)
        holder = draft.at(media.path[:-2])
        del draft.at(media.path[:-1])[media.path[-1]]
        if not holder["parts"]:
            del holder["parts"]
        if media.name:
            holder["response"] = _without_references(holder["response"], media.name)

    def annotate(self, draft: Draft, media: Media, text: str) -> None:
        if not _in_response(media):
            super().annotate(draft, media, text)
            return
        holder = draft.at(media.path[:-2])  # its parts take media only
        response = holder.get("response") or {}
        holder["response"] = {**response, _NOTES: [text, *response.get(_NOTES, ())]}

    def set_image(self, draft: Draft, media: Media, data: str | bytes, media_type: str) -> None:
        blob = draft.at((*media.path, _key(media.part, "inlineData")))
        blob.update({_key(blob, "mimeType"): media_type, "data": bare_base64(data)})

    def for_summary(self, request: Json, cap: int | None) -> Json:
        key = _key(request, "generationConfig")
        config = without(request.get(key) or {}, *_spellings("stopSequences", "candidateCount"))
        if cap:
            config[_key(config, "maxOutputTokens")] = cap
        return {**without(request, *_spellings("continuationToken")), key: config}

    def without_prompt(self, request: Json) -> Json:
        return without(super().without_prompt(request), *_spellings("toolConfig"))

    def text_only(self, request: Json) -> Json:
        shaping = ("responseMimeType", "responseSchema", "responseJsonSchema", "responseModalities")
        request = without_inner(request, _key(request, "generationConfig"), *_spellings(*shaping))
        return without(request, "tools", *_spellings("toolConfig"))

    def is_constrained(self, request: Json) -> bool:
        calling = _get(_get(request, "toolConfig"), "functionCallingConfig")
        own = _spellings("functionDeclarations", "computerUse")
        return (
            _get(calling, "mode") == "ANY"
            or _get(_get(request, "generationConfig"), "responseMimeType")
            not in (None, "text/plain")
            or any(without(tool, *own) for tool in request.get("tools") or ())
        )

    def said(self, event: Json) -> Reply | None:
        if "candidates" not in event:
            return None
        content = dig(event, "candidates", 0, "content") or {}
        stop = _get(dig(event, "candidates", 0), "finishReason")
        return Reply(self.text(content), any(self.calls(content)), stop)

    def error(self, status: int, message: str) -> Json:
        kind = "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT"
        return {"error": {"code": status, "message": message, "status": kind}}

    def input_tokens(self, usage: Json) -> int | None:
        return usage.get("promptTokenCount")


def _in_response(media: Media) -> bool:
    return len(media.path) > 3


def _without_references(value: Any, name: str) -> Any:
    """A response may point at its media by name, and is refused if that is gone."""
    if value == {"$ref": name}:
        return name
    if isinstance(value, dict):
        return {key: _without_references(item, name) for key, item in value.items()}
    return [_without_references(item, name) for item in value] if isinstance(value, list) else value
