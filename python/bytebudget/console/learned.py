"""Learned limits, as the page lists and forgets them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256

import msgspec

from bytebudget._records.limits import HOUR, EndpointLimits, LearnedLimit, binding
from bytebudget._store import Kind, Store, StoreError


@dataclass
class Line:
    """One setting of one host and model, in all the namespaces that have learned it."""

    id: str
    host: str
    model: str
    limit: LearnedLimit
    """One that binds all conversations, or else the latest."""
    conversations: int = 0
    binds_until: float | None = None


def learned_limits(store: Store) -> list[Line]:
    """Newest first."""
    lines: dict[str, Line] = {}
    now = time.time()
    for _, record in _stored(store):
        bound = binding(record.current(now), {}, now)
        for limit in record.current(now):
            id = _id(record, limit.setting)
            line = lines.setdefault(id, Line(id, record.host, record.model, limit))
            line.conversations += 1
            if shared := bound.get(limit.setting):
                line.limit, line.binds_until = shared, shared.time + HOUR
            elif not line.binds_until and limit.time > line.limit.time:
                line.limit = limit
    return sorted(lines.values(), key=lambda line: -line.limit.time)


def forget(store: Store, id: str) -> None:
    for key, record in _stored(store):
        settings = {*record.lessons, *(old.setting for old in record.rejections)}
        if gone := {name: time.time() for name in settings if _id(record, name) == id}:
            rest = msgspec.structs.replace(
                record,
                rejections=tuple(old for old in record.rejections if old.setting not in gone),
                lessons={name: old for name, old in record.lessons.items() if name not in gone},
                forgotten=record.forgotten | gone,
            )
            store.put(key, msgspec.json.encode(rest))
    if not store.flush():
        raise StoreError("The store did not take the change.")


def _stored(store: Store) -> Iterator[tuple[bytes, EndpointLimits]]:
    decode = msgspec.json.Decoder(EndpointLimits).decode
    for key, value in store.scan(Kind.LIMIT).items():
        try:
            yield key, decode(value)
        except msgspec.DecodeError:
            continue  # a guard ignores it too


def _id(record: EndpointLimits, setting: str) -> str:
    return sha256(msgspec.json.encode([record.host, record.model, setting])).hexdigest()[:32]
