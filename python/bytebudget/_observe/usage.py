"""What each call weighed, read from the cache and cost: recorded as counts, and reported."""

import os
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from bytebudget._store import Row, Store, open_store
from bytebudget._store.backend import DAY, RECENT_ROWS
from bytebudget._store.ledger import DROPPED
from bytebudget.errors import SettingsError
from bytebudget.events import Event

T = TypeVar("T")

_NANO = 10**9
"""Totals are integers, so money is summed in billionths of a dollar."""
_NAME_CHARS = 256
_EVENTS_A_CALL = 32
_MODELS = 1000
"""Names come from traffic. Those past this many in one process share a line of the report."""
_OTHER = "(other)"
_models: set[str] = set()


class CallUsage(msgspec.Struct, frozen=True, kw_only=True):
    """One recorded call. A count that the provider did not report is None."""

    time: float
    """Seconds since the epoch."""
    host: str
    provider: str | None
    model: str
    format: str
    summary: bool
    """Whether the guard made this call to get a summary."""
    bytes: int
    limit: int | None
    input_tokens: int | None
    """All of them: read, written and uncached."""
    output_tokens: int | None
    read_tokens: int | None
    """None is no cache data; 0 is a miss."""
    written_tokens: int | None
    uncached_tokens: int | None
    cost: float | None
    """US dollars at list prices."""
    prefix: str | None
    """The prefix monitor's verdict."""
    events: tuple[Event, ...]
    """With empty messages."""


class ModelUsage(msgspec.Struct, frozen=True, kw_only=True):
    """One model's calls in one window, summary calls included."""

    model: str
    calls: int
    summary_calls: int
    calls_with_cache_data: int
    """The next six figures are of these calls only."""
    hits: int
    """Calls that read any tokens from the cache."""
    hit_rate: float | None
    read_tokens: int
    written_tokens: int
    uncached_tokens: int
    cached_share: float | None
    """Tokens read, over the sum of the three."""
    priced_calls: int
    """Calls with token counts and a known price. The next three figures are of these."""
    cost: float | None
    """US dollars for input and output, at cache prices."""
    summary_cost: float | None
    saved: float | None
    """Against the same calls without a cache. Negative if writes cost more than reads saved."""


class UsageReport(msgspec.Struct, frozen=True, kw_only=True):
    """Usage by model, busiest first, and single calls, newest first."""

    last_7_days: tuple[ModelUsage, ...]
    last_30_days: tuple[ModelUsage, ...]
    calls: tuple[CallUsage, ...]
    dropped_calls: int
    """Calls that are in no figure, mostly because the queue in front of the store was full."""


class Call(msgspec.Struct, kw_only=True, gc=False):
    """A call as the pipeline saw it. Nothing in it may change once it is recorded."""

    time: float
    host: str
    provider: str | None
    model: str
    format: str
    summary: bool
    bytes: int
    limit: int | None
    usage: dict[str, Any] | None
    """The provider's own usage object."""
    prefix: str | None
    events: tuple[Event, ...]

    def row(self) -> Row:
        host, model = _name(self.host), _name(self.model)
        if len(_models) < _MODELS:
            _models.add(model)
        group = model if model in _models else _OTHER
        tokens, prices = self._read_usage(host, group)

        counts = {"calls": 1, "summary_calls": int(self.summary)}
        read, written, uncached = tokens.get("cache_read_tokens"), None, None
        if read is not None:
            written = tokens.get("cache_write_tokens", 0)
            uncached = max(tokens["input_tokens"] - read - written, 0)
            counts |= {"known": 1, "hits": int(read > 0)}
            counts |= {"read": read, "written": written, "uncached": uncached}
        if prices:
            cost, plain = (round(dollars * _NANO) for dollars in prices)
            counts |= {"priced": 1, "cost": cost, "saved": plain - cost}
            counts["summary_cost"] = cost if self.summary else 0

        events = sorted(self.events, key=lambda event: event.repeated)[:_EVENTS_A_CALL]
        call = CallUsage(
            time=self.time,
            host=host,
            provider=self.provider and _name(self.provider),
            model=model,
            format=self.format,
            summary=self.summary,
            bytes=self.bytes,
            limit=self.limit,
            input_tokens=tokens.get("input_tokens"),
            output_tokens=tokens.get("output_tokens"),
            read_tokens=read,
            written_tokens=written,
            uncached_tokens=uncached,
            cost=prices[0] if prices else None,
            prefix=self.prefix,
            events=tuple(replace(event, message="") for event in events),
        )
        named = {f"{name}:{group}": count for name, count in counts.items() if count}
        return Row(self.time, named, msgspec.msgpack.encode(call))

    def _read_usage(self, host: str, model: str) -> tuple[Counter[str], list[float] | None]:
        """The tokens, and the dollars with and without a cache if every part has a price."""
        tokens: Counter[str] = Counter()
        if not isinstance(self.usage, dict):
            return tokens, None
        from bytebudget._observe.prices import price, read_iterations

        prices = []
        for counts, own in read_iterations(self.usage, self.format, host, self.provider):
            tokens.update(counts)
            prices.append(price(counts, _name(own or model), host, self.provider, self.time))
        known = list(filter(None, prices))
        if not known or len(known) < len(prices):
            return tokens, None
        return tokens, [sum(dollars) for dollars in zip(*known, strict=True)]


def _name(name: str) -> str:
    return name[:_NAME_CHARS].encode(errors="replace").decode()


def record(store: Store, call: Call) -> None:
    """Queue a call for the ledger. It is read and priced later, off the reply's path."""
    store.note(call)


def usage_report(
    store: str | os.PathLike[str] | Store | None = None, *, calls: int = 100
) -> UsageReport:
    """What the guards that share `store` have recorded, with the last `calls` single calls.

    A window starts at the first full hour inside it. Raises `SettingsError` if there is no such
    store, and `StoreError` if it cannot be read. What only a newer release can read is skipped.
    """
    if not isinstance(calls, int) or calls < 0:
        raise SettingsError(f"calls: give a whole number from 0 up, not {calls!r}", "calls")
    if not isinstance(store, Store):
        store = open_store(store, create=False)
    now = time.time()
    week, month = (store.totals(now - days * DAY, now) for days in (7, 30))
    week.pop(DROPPED, 0)
    dropped = month.pop(DROPPED, 0)
    rows = map(_read_row, store.recent(min(calls, RECENT_ROWS)))
    recent = sorted(filter(None, rows), key=lambda call: -call.time)
    return UsageReport(
        last_7_days=_by_model(week),
        last_30_days=_by_model(month),
        calls=tuple(call for call in recent if call.time >= now - 30 * DAY),
        dropped_calls=dropped,
    )


def _read_row(row: bytes) -> CallUsage | None:
    """Without the fields and events that this release does not know."""
    if call := _decode(row, CallUsage):
        return call
    with suppress(msgspec.DecodeError, KeyError):
        fields = msgspec.msgpack.decode(row, type=dict[str, msgspec.Raw])
        events = msgspec.msgpack.decode(fields["events"], type=list[msgspec.Raw])
        known = [event for event in events if _decode(event, Event)]
        return _decode(msgspec.msgpack.encode({**fields, "events": known}), CallUsage)
    return None


def _decode(data: bytes | msgspec.Raw, kind: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError:
        return None


def _by_model(totals: Counter[str]) -> tuple[ModelUsage, ...]:
    models: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for key, count in totals.items():
        name, _, model = key.partition(":")
        models[model][name] = count
    lines = (_model_usage(model, counts) for model, counts in models.items() if counts["calls"])
    return tuple(sorted(lines, key=lambda line: (-line.calls, line.model)))


def _model_usage(model: str, total: Counter[str]) -> ModelUsage:
    tokens = total["read"] + total["written"] + total["uncached"]
    cost, summary_cost, saved = (
        total[name] / _NANO if total["priced"] else None
        for name in ("cost", "summary_cost", "saved")
    )
    return ModelUsage(
        model=model,
        calls=total["calls"],
        summary_calls=total["summary_calls"],
        calls_with_cache_data=total["known"],
        hits=total["hits"],
        hit_rate=total["hits"] / total["known"] if total["known"] else None,
        read_tokens=total["read"],
        written_tokens=total["written"],
        uncached_tokens=total["uncached"],
        cached_share=total["read"] / tokens if tokens else None,
        priced_calls=total["priced"],
        cost=cost,
        summary_cost=summary_cost,
        saved=saved,
    )
