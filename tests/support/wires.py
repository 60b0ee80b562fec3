"""Each wire format as its provider sees it: how to build a request, check it and answer it.

Written apart from the package's own formats, so that it can judge them.
"""

import base64
import hashlib
import json
import random
import struct
import zlib
from functools import lru_cache
from itertools import groupby, pairwise

STOCK = "the order page loads after a click but its total stays wrong until we reload"


class Invalid(Exception):
    """What a provider would answer with a 400."""


def require(condition, message):
    if not condition:
        raise Invalid(message)


@lru_cache(256)
def png(size, seed=0, width=1280, height=800, still=False):
    """A valid PNG of about `size` bytes: a blank picture, padded with a private chunk.

    It has a second frame, so that re-encoding leaves it alone and it keeps its weight. A `still`
    one loses its padding to that.
    """

    def chunk(kind, data):
        return (
            struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    def frame(number, *size):
        return chunk(b"fcTL", struct.pack(">5I2H2x", number, *size, 0, 0, 1, 1))

    pixels = chunk(b"IDAT", zlib.compress(bytes((-(-width // 8) + 1) * height)))
    if not still:
        pixels = chunk(b"acTL", struct.pack(">2I", 2, 0)) + frame(0, width, height) + pixels
        pixels += frame(1, 1, 1) + chunk(b"fdAT", struct.pack(">I", 2) + zlib.compress(bytes(2)))
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    head = b"\x89PNG\r\n\x1a\n" + head + pixels
    padding = random.Random(seed).randbytes(max(8, size - len(head) - 24))
    return head + chunk(b"paDd", padding) + chunk(b"IEND", b"")


def b64(data):
    return base64.b64encode(data).decode()


def call_id(number):
    return "call_" + hashlib.sha256(str(number).encode()).hexdigest()[:24]


def words(count, seed=0):
    """Text of about `count` characters."""
    rng = random.Random(seed)
    stock = STOCK.split()
    return " ".join(rng.choices(stock, k=count // 4 + 1))[:count].rstrip().ljust(count, ".")


def leaves(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def swapped(value, old, new):
    if value == old:
        return new
    if isinstance(value, dict):
        return {key: swapped(item, old, new) for key, item in value.items()}
    return [swapped(item, old, new) for item in value] if isinstance(value, list) else value


def files_in(request, *signatures):
    """Each inline file that starts with one of `signatures`, as base64 or bytes."""
    for leaf in leaves(request):
        if isinstance(leaf, str) and len(leaf) > 24:
            leaf = leaf.partition(",")[2] if leaf.startswith("data:") else leaf
            if leaf.startswith(tuple(b64(signature)[:4] for signature in signatures)):
                yield leaf
        elif isinstance(leaf, bytes) and leaf.startswith(signatures):
            yield leaf


def decoded(file):
    if isinstance(file, str):
        return base64.b64decode(file.replace("-", "+").replace("_", "/"))
    return file


def images_in(request):
    return list(files_in(request, b"\x89PNG", b"\xff\xd8\xff", b"RIFF", b"GIF8"))


def notes_in(request):
    return [s for s in leaves(request) if isinstance(s, str) and s.startswith("[bytebudget:")]


def text_in(request):
    """All but the files."""
    files = (b64(b"\x89PNG")[:4], "/9j/", "UklG", "JVBE", "data:")
    return "\n".join(s for s in leaves(request) if isinstance(s, str) and not s.startswith(files))


def unmarked(value):
    """`value` as the prompt cache sees it: without markers, and with all text in blocks."""
    if isinstance(value, list):
        return [
            unmarked(item)
            for item in value
            if not (isinstance(item, dict) and "cachePoint" in item)
        ]
    if not isinstance(value, dict):
        return value
    value = {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    for key in ("content", "system"):
        if isinstance(value.get(key), str):
            value[key] = [{"type": "text", "text": value[key]}]
    return value


class Wire:
    key = "messages"
    model = "test-model"
    dialect = (False, (",", ":"))
    schema = {"type": "object"}  # noqa: RUF012

    def __repr__(self):
        return self.name

    def dumps(self, request):
        ensure_ascii, separators = self.dialect
        return json.dumps(
            request, ensure_ascii=ensure_ascii, separators=separators, default=b64
        ).encode()

    def agent(self, steps, image_bytes=0, text=20, task="Fix the checkout page.", first=0):
        """A task, then steps that each return some text and perhaps a screenshot."""
        messages = [self.user(task)]
        for n in range(first, first + steps):
            media = [self.image(png(image_bytes, n))] if image_bytes else []
            messages += self.step(n, words(text, n), *media)
        return messages

    def called(self, tool):
        """`tool` is True for a click, or the arguments of `call`."""
        return self.call(0) if tool is True else self.call(*tool)

    def step_with(self, n, name, arguments, result):
        """A step in which another tool than the browser is called."""
        return swapped(self.step(n, result), self.call(n), self.call(n, name, arguments))

    def offering(self, request, tool):
        tools = request.get("toolConfig", request)["tools"]
        return swapped(request, tools, [*tools, tool])

    def user(self, text, *media):
        return {"role": "user", "content": [self.text(text), *media] if media else text}

    def answer(self, text):
        return {"role": "assistant", "content": text}

    def text(self, text):
        return {"type": "text", "text": text}

    def check_parts(self, parts, kinds):
        require(parts, "content must not be empty")
        for part in [] if isinstance(parts, str) else parts:
            require(part.get("type") in kinds, f"a {part.get('type')} block is not allowed here")
            require(part.get("text", "x").strip(), "text blocks must not be empty")


class Chat(Wire):
    name, path = "openai-chat", "/v1/chat/completions"

    def request(self, messages, system="You drive a browser.", **more):
        tools = [{"type": "function", "function": {"name": "browser", "parameters": self.schema}}]
        messages = [{"role": "system", "content": system}, *messages]
        return {"model": self.model, "messages": messages, "tools": tools, **more}

    def image(self, data, media_type="image/png"):
        return self.remote(f"data:{media_type};base64,{b64(data)}")

    def remote(self, url):
        return {"type": "image_url", "image_url": {"url": url}}

    def pdf(self, data, name="report.pdf"):
        file = {"filename": name, "file_data": f"data:application/pdf;base64,{b64(data)}"}
        return {"type": "file", "file": file}

    def call(self, n, name="browser", arguments=None):
        function = {"name": name, "arguments": json.dumps(arguments or {"click": n})}
        return {"id": call_id(n), "type": "function", "function": function}

    def step(self, n, result, *media):
        return [
            {"role": "assistant", "content": None, "tool_calls": [self.call(n)]},
            {"role": "tool", "tool_call_id": call_id(n), "content": result},
            *([self.user("The screen:", *media)] if media else []),
        ]

    def check(self, request):
        waiting = set()
        for message in request["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in waiting, "a tool message must follow its call")
                waiting.remove(message["tool_call_id"])
                self.check_parts(message["content"], ["text"])
                continue
            require(not waiting, "each tool call needs its tool message")
            waiting = {call["id"] for call in message.get("tool_calls") or ()}
            if not waiting:
                self.check_parts(message["content"], ["text", "image_url", "file", "input_audio"])
        require(not waiting, "each tool call needs its tool message")

    def reply(self, text, tokens, cached, tool=False, cut_off=False):
        message = {"role": "assistant", "content": text} | (
            {"tool_calls": [self.called(tool)]} if tool else {}
        )
        finish = "tool_calls" if tool else "length" if cut_off else "stop"
        usage = {"prompt_tokens": tokens, "completion_tokens": 9, "total_tokens": tokens + 9}
        return {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 1,
            "model": self.model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
        }

    def events(self, reply):
        choice = reply["choices"][0]
        delta = choice["message"]
        calls = [call | {"index": 0} for call in delta.get("tool_calls", ())]
        chunk = reply | {"object": "chat.completion.chunk", "usage": None}
        yield chunk | {"choices": [{"index": 0, "delta": delta | {"tool_calls": calls or None}}]}
        yield chunk | {
            "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]
        }
        yield chunk | {"choices": [], "usage": reply["usage"]}
        yield "[DONE]"


class Responses(Wire):
    name, path, key = "openai-responses", "/v1/responses", "input"

    def request(self, messages, system="You drive a browser.", **more):
        tools = [{"type": "function", "name": "browser", "parameters": self.schema}]
        return {
            "model": self.model,
            "instructions": system,
            "input": messages,
            "tools": tools,
            **more,
        }

    def text(self, text):
        return {"type": "input_text", "text": text}

    def image(self, data, media_type="image/png"):
        return self.remote(f"data:{media_type};base64,{b64(data)}")

    def remote(self, url):
        return {"type": "input_image", "image_url": url, "detail": "auto"}

    def pdf(self, data, name="report.pdf"):
        return {"type": "input_file", **Chat().pdf(data, name)["file"]}

    def call(self, n, name="browser", arguments=None):
        return {
            "type": "function_call",
            "call_id": call_id(n),
            **Chat().call(n, name, arguments)["function"],
        }

    def reasoning(self, n):
        return {"type": "reasoning", "id": f"rs_{n}", "summary": [], "encrypted_content": "gAAA"}

    def step(self, n, result, *media):
        output = [self.text(result), *media] if media else result
        answer = {"type": "function_call_output", "call_id": call_id(n), "output": output}
        return [self.reasoning(n), self.call(n), answer]

    def computer_step(self, n, screenshot):
        call = {"type": "computer_call", "call_id": call_id(n), "action": {"type": "screenshot"}}
        output = {"type": "computer_screenshot", "image_url": self.image(screenshot)["image_url"]}
        answer = {"type": "computer_call_output", "call_id": call_id(n), "output": output}
        return [self.reasoning(n), call, answer]

    def check(self, request):
        items, waiting = request["input"], set()
        kinds = ["input_text", "output_text", "input_image", "input_file", "input_audio"]
        for item, after in [] if isinstance(items, str) else pairwise([*items, {"role": "user"}]):
            tag = item.get("type", "message")
            if tag == "reasoning":
                belongs = after.get("role") == "assistant" or after.get("type", "").endswith(
                    "_call"
                )
                require(belongs, "a reasoning item needs the item that follows it")
            elif tag.endswith("_call") and "call_id" in item:
                waiting.add(item["call_id"])
            elif tag.endswith("_output"):
                known = item["call_id"] in waiting or request.get("previous_response_id")
                require(known, "No tool call found for function call output")
                waiting.discard(item["call_id"])
            if tag == "computer_call_output":
                require(images_in(item["output"]), "a computer call's output must be an image")
            elif tag in ("message", "function_call_output"):
                self.check_parts(item.get("content") or item.get("output"), kinds)
        require(not waiting, "No tool output found for function call")

    def reply(self, text, tokens, cached, tool=False, cut_off=False):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        said = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        usage = {"input_tokens": tokens, "output_tokens": 9, "total_tokens": tokens + 9}
        details = {"input_tokens_details": {"cached_tokens": cached}}
        return {
            "id": "resp_1",
            "object": "response",
            "created_at": 1,
            "model": self.model,
            "status": "incomplete" if cut_off else "completed",
            "output": [said | {"content": content}, *([self.called(tool)] if tool else [])],
            "usage": usage | details | {"output_tokens_details": {"reasoning_tokens": 0}},
        }

    def events(self, reply):
        said = reply["output"][0]
        part, place = (
            said["content"][0],
            {"output_index": 0, "content_index": 0, "item_id": "msg_1"},
        )
        yield {"type": "response.created", "response": reply | {"output": [], "usage": None}}
        yield {"type": "response.output_item.added", "item": said | {"content": []}, **place}
        yield {"type": "response.content_part.added", "part": part | {"text": ""}, **place}
        yield {"type": "response.output_text.delta", "delta": part["text"], "logprobs": [], **place}
        for index, item in enumerate(reply["output"]):
            if index:
                yield {"type": "response.output_item.added", "item": item, "output_index": index}
            yield {"type": "response.output_item.done", "item": item, "output_index": index}
        yield {"type": "response.completed", "response": reply}


class Anthropic(Wire):
    name, path = "anthropic", "/v1/messages"

    def request(self, messages, system="You drive a browser.", **more):
        tools = [{"name": "browser", "input_schema": self.schema}]
        fixed = {"model": self.model, "max_tokens": 256, "system": system, "tools": tools}
        return {**fixed, "messages": messages, **more}

    def image(self, data, media_type="image/png"):
        source = {"type": "base64", "media_type": media_type, "data": b64(data)}
        return {"type": "image", "source": source}

    def remote(self, url):
        return {"type": "image", "source": {"type": "url", "url": url}}

    def pdf(self, data, name="report.pdf"):
        return self.image(data, "application/pdf") | {"type": "document", "title": name}

    def call(self, n, name="browser", arguments=None):
        return {
            "type": "tool_use",
            "id": call_id(n),
            "name": name,
            "input": arguments or {"click": n},
        }

    def step(self, n, result, *media):
        content = [self.text(result), *media]
        answer = {"type": "tool_result", "tool_use_id": call_id(n), "content": content}
        return [
            {"role": "assistant", "content": [self.call(n)]},
            {"role": "user", "content": [answer]},
        ]

    def check(self, request):
        require("max_tokens" in request, "max_tokens: Field required")
        require(request["messages"][0]["role"] == "user", "the first message must be the user's")
        require(json.dumps(request).count('"cache_control"') <= 4, "at most 4 cache_control blocks")
        waiting, running = set(), set()
        for role, turn in groupby(request["messages"], lambda message: message["role"]):
            blocks = []
            for message in turn:
                require(message["content"], "content must not be empty")
                blocks += unmarked(message)["content"]
            results = [block for block in blocks if block["type"] == "tool_result"]
            require(blocks[: len(results)] == results, "tool results must come first")
            for result in results:
                require(result["tool_use_id"] in waiting | running, "unexpected `tool_use_id`")
                self.check_parts(result["content"], ["text", "image", "document"])
                waiting.discard(result["tool_use_id"])
                (running.add if result.get("status") == "running" else running.discard)(
                    result["tool_use_id"]
                )
            require(not waiting, "`tool_use` ids were found without `tool_result` blocks")
            require(
                all(block.get("text", "x").strip() for block in blocks), "text must not be empty"
            )
            waiting = {b["id"] for b in blocks if b["type"] == "tool_use" and role == "assistant"}
        require(not waiting, "`tool_use` ids were found without `tool_result` blocks")

    def reply(self, text, tokens, cached, tool=False, cut_off=False):
        usage = {"input_tokens": tokens - cached, "output_tokens": 9}
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [self.text(text), *([self.called(tool)] if tool else [])],
            "stop_reason": "tool_use" if tool else "max_tokens" if cut_off else "end_turn",
            "usage": usage | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0},
        }

    def events(self, reply):
        usage = reply["usage"] | {"output_tokens": 1}
        start = reply | {"content": [], "stop_reason": None, "usage": usage}
        yield {"type": "message_start", "message": start}
        for index, block in enumerate(reply["content"]):
            if block["type"] == "text":
                block, delta = self.text(""), {"type": "text_delta", "text": block["text"]}
            else:
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                block = block | {"input": {}}
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        usage = {"output_tokens": 9, "input_tokens": None}
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": reply["stop_reason"]},
            "usage": usage,
        }
        yield {"type": "message_stop"}


class Gemini(Wire):
    name, path, key = "gemini", "/v1beta/models/test-model:generateContent", "contents"
    dialect = (True, (", ", ": "))

    def request(self, messages, system="You drive a browser.", **more):
        tools = [{"functionDeclarations": [{"name": "browser"}]}]
        system = {"parts": [self.text(system)]}
        return {"contents": messages, "systemInstruction": system, "tools": tools, **more}

    def text(self, text):
        return {"text": text}

    def user(self, text, *media):
        return {"role": "user", "parts": [self.text(text), *media]}

    def answer(self, text):
        return {"role": "model", "parts": [self.text(text)]}

    def image(self, data, media_type="image/png"):
        return {"inlineData": {"mime_type": media_type, "data": b64(data)}}

    def pdf(self, data, name="report.pdf"):
        return self.image(data, "application/pdf")

    def call(self, n, name="browser", arguments=None):
        call = {"name": name, "args": arguments or {"click": n}}
        return {"functionCall": call, "thoughtSignature": b64(call_id(n).encode())}

    def step(self, n, result, *media):
        response = {"name": "browser", "response": {"output": result}}
        response |= {"parts": list(media)} if media else {}
        return [
            {"role": "model", "parts": [self.call(n)]},
            {"role": "user", "parts": [{"functionResponse": response}]},
        ]

    def check(self, request):
        require(request["contents"][0]["role"] == "user", "a call turn must follow a user turn")
        calls = 0
        for content in request["contents"]:
            parts = content["parts"]
            require(
                parts and all(part.get("text") != "" for part in parts), "parts must not be empty"
            )
            responses = [part["functionResponse"] for part in parts if "functionResponse" in part]
            require(len(responses) == calls, "function responses must equal the calls in number")
            for response in responses:
                require(not any("text" in part for part in response.get("parts", ())), "media only")
            calls = sum("functionCall" in part for part in parts)
        require(not calls, "function responses must equal the calls in number")

    def reply(self, text, tokens, cached, tool=False, cut_off=False):
        content = {
            "role": "model",
            "parts": [self.text(text), *([self.called(tool)] if tool else [])],
        }
        usage = {
            "promptTokenCount": tokens,
            "candidatesTokenCount": 9,
            "totalTokenCount": tokens + 9,
        }
        return {
            "candidates": [
                {"content": content, "finishReason": "MAX_TOKENS" if cut_off else "STOP"}
            ],
            "usageMetadata": usage | ({"cachedContentTokenCount": cached} if cached else {}),
        }

    def events(self, reply):
        yield {"candidates": [{"content": reply["candidates"][0]["content"]}]}
        yield reply | {"candidates": [reply["candidates"][0] | {"content": self.answer("")}]}


class Bedrock(Wire):
    name, path, model = "bedrock", "/model/test-model/converse", "test-model"
    dialect = (True, (", ", ": "))

    def request(self, messages, system="You drive a browser.", **more):
        tools = [{"toolSpec": {"name": "browser", "inputSchema": {"json": self.schema}}}]
        fixed = {
            "modelId": self.model,
            "system": [self.text(system)],
            "toolConfig": {"tools": tools},
        }
        return {**fixed, "messages": messages, **more}

    def text(self, text):
        return {"text": text}

    def user(self, text, *media):
        return {"role": "user", "content": [self.text(text), *media]}

    def answer(self, text):
        return {"role": "assistant", "content": [self.text(text)]}

    def image(self, data, media_type="image/png"):
        return {"image": {"format": media_type.removeprefix("image/"), "source": {"bytes": data}}}

    def pdf(self, data, name="report"):
        return {"document": {"format": "pdf", "name": name, "source": {"bytes": data}}}

    def call(self, n, name="browser", arguments=None):
        return {
            "toolUse": {"toolUseId": call_id(n), "name": name, "input": arguments or {"click": n}}
        }

    def step(self, n, result, *media):
        answer = {"toolResult": {"toolUseId": call_id(n), "content": [self.text(result), *media]}}
        return [
            {"role": "assistant", "content": [self.call(n)]},
            {"role": "user", "content": [answer]},
        ]

    def check(self, request):
        waiting = set()
        for index, message in enumerate(request["messages"]):
            require(message["role"] == ("user", "assistant")[index % 2], "roles must alternate")
            blocks = message["content"]
            results = [block["toolResult"] for block in blocks if "toolResult" in block]
            require({result["toolUseId"] for result in results} == waiting, "unpaired toolResult")
            for content in (blocks, *(result["content"] for result in results)):
                require(content, "content must not be empty")
                require(all(len(block) == 1 for block in content), "a block has exactly one key")
                require(all(block.get("text", "x").strip() for block in content), "text is blank")
            waiting = {block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block}
            require(not waiting or "toolConfig" in request, "toolConfig must be defined")
        require(not waiting, "unpaired toolUse")

    def reply(self, text, tokens, cached, tool=False, cut_off=False):
        content = [self.text(text), *([self.called(tool)] if tool else [])]
        usage = {"inputTokens": tokens - cached, "outputTokens": 9, "totalTokens": tokens + 9}
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": "tool_use" if tool else "max_tokens" if cut_off else "end_turn",
            "usage": usage | {"cacheReadInputTokens": cached, "cacheWriteInputTokens": 0},
            "metrics": {"latencyMs": 1},
        }

    def events(self, reply):
        yield {"messageStart": {"role": "assistant"}}
        for index, block in enumerate(reply["output"]["message"]["content"]):
            place = {"contentBlockIndex": index}
            if call := block.get("toolUse"):
                start = {"toolUseId": call["toolUseId"], "name": call["name"]}
                yield {"contentBlockStart": {"start": {"toolUse": start}, **place}}
                block = {"toolUse": {"input": json.dumps(call["input"])}}
            yield {"contentBlockDelta": {"delta": block, **place}}
            yield {"contentBlockStop": place}
        yield {"messageStop": {"stopReason": reply["stopReason"]}}
        yield {"metadata": {"usage": reply["usage"], "metrics": reply["metrics"]}}


CHAT, RESPONSES, ANTHROPIC, GEMINI, BEDROCK = WIRES = (
    Chat(),
    Responses(),
    Anthropic(),
    Gemini(),
    Bedrock(),
)
