"""A saved conversation, sent again call by call to a model that only counts."""

import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from msgspec.structs import asdict

from bytebudget import _core
from bytebudget._api import Guard
from bytebudget._config.settings import SIZES, Settings
from bytebudget._formats.draft import Draft, Json
from bytebudget._formats.media import Media
from bytebudget._formats.openai_responses import STAND_IN
from bytebudget._media.compress import compress_image
from bytebudget._media.header import file_bytes, in_form_of
from bytebudget._media.pool import pool
from bytebudget._observe.monitor import APPENDED, Outline, compare
from bytebudget._plan.summary.instructions import summary_words
from bytebudget._request.codec import result_text
from bytebudget._request.edits import SetImage
from bytebudget._request.index import Index
from bytebudget._request.notes import RECALLED, is_ours
from bytebudget.errors import ImageError

BASELINES = ("nothing", "last three images", "one at a time", "compress at source")
STRATEGIES = ("offload", "compact", "rolling", "no re-encoding")

_KEPT_IMAGES = 3
_REMOVED = "[image removed]"
_VARIANTS: dict[str, dict[str, Any]] = {
    "one at a time": {"strategy": "offload", "target_turns": 0, "images": "repair"},
    "no re-encoding": {"strategy": "compact", "images": "repair"},
}
_FILLER = "the agent opened each page and wrote down what it found".split()  # noqa: SIM905


@dataclass(frozen=True)
class Sent:
    """One request that reached the model."""

    call: int
    """The conversation's call that it was made for, from 1."""
    summary: bool
    bytes: int
    refused: bool
    rewrite: bool = False
    images: int = 0
    results: int = 0
    """The tool results in it that are no placeholders."""
    recalls: int = 0
    """The recalls in it that have been answered."""
    cached_tokens: int = 0
    uncached_tokens: int = 0
    output_tokens: int = 0


@dataclass
class Run:
    """What one policy did."""

    policy: str
    sends: list[Sent] = field(default_factory=list)
    cost: float | None = None

    @cached_property
    def calls(self) -> list[Sent]:
        """The last try at each of the conversation's own calls."""
        return list({sent.call: sent for sent in self.sends if not sent.summary}.values())

    @cached_property
    def figures(self) -> dict[str, Any]:
        sends, accepted = self.sends, [sent for sent in self.calls if not sent.refused]
        return {
            "refusals": len(self.calls) - len(accepted),
            "rewrites": sum(sent.rewrite for sent in sends),
            "summaries": sum(sent.summary for sent in sends),
            "bytes_sent": sum(sent.bytes for sent in sends),
            "cached_tokens": sum(sent.cached_tokens for sent in sends),
            "uncached_tokens": sum(sent.uncached_tokens for sent in sends),
            "cost": self.cost,
            "images_visible": sum(sent.images for sent in accepted) / len(self.calls),
            "results_visible": sum(sent.results for sent in accepted) / len(self.calls),
        }


class Refused(Exception):
    """Worded as providers word it, so that the guard recovers as it would from theirs."""

    def __init__(self, status_code: int, body: str) -> None:
        self.status_code, self.body = status_code, body


class Replay:
    def __init__(
        self, history: Index, settings: Settings, provider: str | None, words: int | None
    ) -> None:
        """
        Args:
            words: The length of a compaction's summary, if not the most that the guard asks for.
        """
        self.history, self.settings, self.provider = history, settings, provider
        self.words = words or summary_words(settings)
        ends = history.starts if history.roles[-1:] == ["model"] else history.ends
        self.ends = [end for end in ends if end > history.system_count]
        """How many messages each call had."""

    def run(self, policy: str) -> Run:
        model, history = _Model(self, Run(policy)), self.history
        send = self._sender(policy, model)
        messages = self._compressed() if policy == "compress at source" else history.messages
        for model.call, model.end in enumerate(self.ends, 1):
            try:
                send({**history.body, history.format.history_key: messages[: model.end]})
            except Refused:
                continue  # the saved conversation goes on, as a real one could not
        model.run.cost = self._cost(model.run)
        return model.run

    def _sender(self, policy: str, model: "_Model") -> Callable[[Json], object]:
        if policy in ("nothing", "compress at source"):
            return model.answer
        if policy == "last three images":
            return lambda request: model.answer(self._last_images(request))
        options: dict[str, Any] = {
            **{
                key: f"{value}B" if key in SIZES and value else value
                for key, value in asdict(self.settings).items()
            },
            "enabled": True,
            "inline_urls": False,
            "summary_model": None,
            **_VARIANTS.get(policy, {"strategy": policy}),
            "config": os.devnull,  # the settings above are resolved already
            "format": self.history.format.name,
        }
        guard = Guard(**options, namespace=uuid.uuid4().hex, summarize=model.summarise)

        def send(request: Json) -> None:
            guard.send(request, model.answer)
            guard.flush()

        return send

    @cached_property
    def _images(self) -> list[Media]:
        return [image for image in self.history.images if image.removable]

    def _compressed(self) -> list[Json]:
        """The messages, had each image been through `compress_image` when it was made."""

        def edit(image: Media) -> SetImage | None:
            data, model = image.data or "", self.history.envelope.model
            with suppress(ImageError, ValueError):
                small = compress_image(file_bytes(data), provider=self.provider, model=model)
                made = in_form_of(data, small.data, small.media_type)
                return SetImage(image, made, small.media_type) if small.changed else None
            return None

        images = (image for image in self._images if image.header and image.repairable)
        edits = pool.run((partial(edit, image), False) for image in images)
        return self.history.after(list(filter(None, edits))).messages

    def _last_images(self, request: Json) -> Json:
        format = self.history.format
        draft = Draft(format.messages(request))
        images = [image for image in self._images if image.path[0] < len(draft.messages)]
        for image in reversed(images[:-_KEPT_IMAGES]):
            format.replace_media(draft, image, _REMOVED)
        return {**request, format.history_key: draft.messages}

    def _cost(self, run: Run) -> float | None:
        from bytebudget._observe.prices import price

        history, now, total = self.history, time.time(), 0.0
        writes = bool(history.format.own_marker(history.envelope.fields))
        for sent in run.sends:
            tokens = {
                "input_tokens": sent.cached_tokens + sent.uncached_tokens,
                "cache_read_tokens": sent.cached_tokens,
                "cache_write_tokens": sent.uncached_tokens if writes else 0,
                "output_tokens": sent.output_tokens,
            }
            prices = price(tokens, history.envelope.model, "", self.provider, now)
            if prices is None:
                return None
            total += prices[0]
        return total


class _Model:
    """Refuses what breaks a limit, and caches every prefix of what it accepts."""

    def __init__(self, replay: Replay, run: Run) -> None:
        self.replay, self.run = replay, run
        self.call = self.end = 0
        self._cache: set[bytes] = set()
        self._known: dict[bytes, list[str]] = {}
        self._previous: Index | None = None

    def answer(self, request: Json) -> Json:
        """The reply that the saved conversation has. The guard reads one in any format."""
        history, format = self.replay.history, self.replay.history.format
        end = self.end
        while history.roles[end : end + 1] == ["model"]:
            end += 1
        self._receive(request, sum(history.tokens[self.end : end]), summary=False)
        said = history.messages[self.end : end]
        calls = [call for message in said for _, call in format.calls(message)]
        message = {"content": "\n".join(map(format.text, said)), "tool_calls": calls}
        return {"choices": [{"message": message}]}

    def summarise(self, request: Json) -> str:
        words = (_FILLER[n % len(_FILLER)] for n in range(self.replay.words))
        text = f"{len(self.run.sends)} {' '.join(words)}"  # no two alike, as the cache would see
        if self.run.policy == "rolling":
            text = text[: self.replay.settings.summary_chars]
        self._receive(request, _core.tokens(text), summary=True)
        return text

    def _receive(self, request: Json, output_tokens: int, summary: bool) -> None:
        got = self.replay.history.with_body(request)
        if refusal := self._refusal(got):
            self.run.sends.append(Sent(self.call, summary, got.bytes, refused=True))
            raise refusal
        chain = _core.chain(_core.digest([got.envelope.tools, got.envelope.system]), got.digests)
        known = sum(link in self._cache for link in chain)
        cached = got.envelope.tokens + sum(got.tokens[: known - 1]) if known else 0
        self._cache.update(chain)
        rewrite = not summary and self._is_rewrite(got)
        images = sum(image.data != STAND_IN for image in got.images)
        tokens = cached, got.total_tokens - cached, output_tokens
        texts = [text for at in range(len(got.messages)) for text in self._results(got, at)]
        seen = images, len(texts), sum(text.startswith(RECALLED) for text in texts)
        self.run.sends.append(Sent(self.call, summary, got.bytes, False, rewrite, *seen, *tokens))

    def _results(self, got: Index, at: int) -> list[str]:
        """The start of each result in a message that the guard has not written as a note."""
        if (digest := got.digests[at]) not in self._known:
            texts = (result_text(value) for _, value in got.format.results(got.messages[at]))
            whole = (t for t in texts if t.startswith(RECALLED) or not is_ours(t))
            self._known[digest] = [text[: len(RECALLED)] for text in whole if text != _REMOVED]
        return self._known[digest]

    def _refusal(self, got: Index) -> Refused | None:
        settings = self.replay.settings
        if settings.limit and got.bytes > settings.limit:
            return Refused(413, "Request Entity Too Large")
        if (most := settings.max_images) is not None and len(got.images) > most:
            return Refused(400, f"At most {most} image(s) may be provided in one request.")
        if (most := settings.window) and got.total_tokens > most:
            return Refused(400, f"prompt is too long: {got.total_tokens} tokens > {most} maximum")
        return None

    def _is_rewrite(self, got: Index) -> bool:
        previous, self._previous = self._previous, got
        if previous is None:
            return False
        change = compare(Outline.of(previous), Outline.of(got))
        # A rolling summary rides in the current question, and leaves it for the next one.
        if self.run.policy == "rolling" and [change.message] == previous.user_turns[-1:]:
            return not is_ours(previous.format.text(previous.messages[previous.user_turns[-1]]))
        return change is not APPENDED
