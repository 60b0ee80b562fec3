"""What images will weigh once encoded. With a shared store, a new worker need not encode those
that it is not going to send.
"""

from functools import cache

from bytebudget import _core
from bytebudget._formats.media import Data
from bytebudget._media.faults import Fault
from bytebudget._media.work import Batch
from bytebudget._records import Kind, decode, encode
from bytebudget._store import Store

_NEW_IN_A_STEP = 2
"""So few are the newest step's. They will be sent, so asking the store would save nothing."""


def encoded_lengths(images: list[tuple[Data, Fault]], store: Store) -> list[int]:
    batch = Batch.of(images)
    known = batch.known_lengths()
    if not store.blocking:
        return batch.lengths(known, {})
    keys = {n: _key(*key) for n, key in enumerate(batch.keys) if n not in known}
    stored = store.get(list(keys.values())) if len(keys) > _NEW_IN_A_STEP else {}
    told = {n: length for n, key in keys.items() if (length := decode(stored.get(key), int))}
    lengths = batch.lengths(known, told)
    for number in keys.keys() - told.keys():
        store.put(keys[number], encode(lengths[number]))
    return lengths


def _key(image: bytes, fault: Fault) -> bytes:
    return Kind.CALL + _core.digest(["length", _encoder(), image, encode(fault)])


@cache
def _encoder() -> str:
    """Other versions may write other bytes."""
    from importlib.metadata import version

    from PIL import features

    libraries = (features.version(name) for name in ("pil", "webp", "libjpeg_turbo"))
    return str([version("bytebudget"), *libraries])
