"""Learned limits, as the page lists and forgets them."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256

import msgspec

from bytebudget.limits.learned import Learned, Lesson
from bytebudget.store import Kind, Store, StoreError


@dataclass
class Line:
    """One setting of one host and model, in all the namespaces that have learned it."""

    id: str
    host: str
    model: str
    setting: str
    lesson: Lesson
    """The tightest."""
    namespaces: int = 0


def learned_limits(store: Store) -> list[Line]:
    """Newest first."""
    lines: dict[str, Line] = {}
    for _, learned in _stored(store):
        for setting, lesson in learned.current().items():
            id = _id(learned, setting)
            line = lines.setdefault(id, Line(id, learned.host, learned.model, setting, lesson))
            line.lesson = min(line.lesson, lesson, key=lambda lesson: lesson.value)
            line.namespaces += 1
    return sorted(lines.values(), key=lambda line: -line.lesson.time)


def forget(store: Store, id: str) -> None:
    for key, learned in _stored(store):
        rest = {name: old for name, old in learned.lessons.items() if _id(learned, name) != id}
        if not rest:
            store.delete(key)
        elif rest != learned.lessons:
            store.put(key, msgspec.json.encode(msgspec.structs.replace(learned, lessons=rest)))
    if not store.flush():
        raise StoreError("The store did not take the change.")


def _stored(store: Store) -> Iterator[tuple[bytes, Learned]]:
    decode = msgspec.json.Decoder(Learned).decode
    for key, value in store.scan(Kind.LIMIT).items():
        try:
            yield key, decode(value)
        except msgspec.DecodeError:
            continue  # a guard ignores it too


def _id(learned: Learned, setting: str) -> str:
    return sha256(msgspec.json.encode([learned.host, learned.model, setting])).hexdigest()[:32]
