"""`survey`, `digest` and `chain`, against a plain Python account of what they mean."""

import copy
import gc
import json
import subprocess
import sys
import tracemalloc
from operator import sub

import pytest
from bytebudget import measure
from bytebudget._core import Schema, chain, digest, index, sweep, tokens
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.core.test_size import dialects, seeded, strings

NESTS, MARKERS = ["content", "source"], ["cache_control", "cachePoint"]
LAYOUT = Schema(
    nests=NESTS,
    media_types=["image"],
    media_keys=["inlineData"],
    marker_keys=MARKERS,
    text_types=["text"],
    opaque_keys=["signature"],
)
MARK = {"type": "ephemeral"}


def look(*items, ensure_ascii=False, separators=(",", ":")):
    return index(list(items), LAYOUT, ensure_ascii, separators)


def is_marker(value):
    return isinstance(value, dict) and value and value.keys() <= set(MARKERS)


def unmarked(value):
    if isinstance(value, list):
        return [unmarked(item) for item in value if not is_marker(item)]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if key not in MARKERS}
        return {key: unmarked(item) if key in NESTS else item for key, item in kept.items()}
    return value


def normal(value):
    if isinstance(value, dict):
        return {key: normal(item) for key, item in value.items() if item is not None}
    if not isinstance(value, list):
        return value
    match items := [normal(item) for item in value]:
        case [{"type": "text", "text": str(text), **rest}] if not rest:
            return text
    return items


def media(value, path, searched=True):
    """The media parts in `value`, and whether it holds a file that is in none of them."""
    if not isinstance(value, dict | list):
        return [], isinstance(value, bytes) and len(value) >= 256
    found, loose, is_list = [], False, isinstance(value, list)
    for key, item in enumerate(value) if is_list else value.items():
        if not (searched and (is_marker(item) if is_list else key in MARKERS)):
            inner, holds = media(item, (*path, key), searched and (is_list or key in NESTS))
            found, loose = (
                found + inner,
                loose or (holds and key not in ("signature", "text", *NESTS)),
            )
    if searched and not is_list:
        named = value.get("type") == "image" or isinstance(value.get("inlineData"), dict)
        has_text = isinstance(normal(unmarked(value)).get("text"), str)
        if named or (loose and len(path) > 1 and type(path[-1]) is int and not has_text):
            return [(path, value)], False
    return found, loose


keys = st.sampled_from([*NESTS, *MARKERS, "type", "text", "inlineData", "signature", "input", 1])
leaves = st.sampled_from([None, "image", "text", True, -5, 1.5, b"", b"a" * 300]) | strings
blocks = st.builds(lambda text: {"type": "text", "text": text}, strings)
items = st.recursive(
    leaves | blocks | st.just({"type": "image"}),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=4)
        | st.builds(dict.__or__, blocks, st.dictionaries(keys, inner, max_size=1))
    ),
    max_leaves=12,
)


@seeded
@given(st.lists(items, max_size=4), dialects)
def test_agrees_with_the_plain_account(items, dialect):
    for found in look(*items, **dialect), look(*items, **dialect):  # cold, then warm
        sizes = [0 if is_marker(item) else measure(unmarked(item), **dialect) for item in items]
        assert found.sizes == sizes
        wholes = [measure(item, **dialect) for item in items]
        assert found.marker_bytes == list(map(sub, wholes, sizes))
        for item, item_digest in zip(items, found.digests, strict=True):
            assert is_marker(item) or item_digest == digest(normal(unmarked(item)))
        assert found.media == [
            (path, part, measure(unmarked(part), **dialect)) for path, part in media(items, ())[0]
        ]


def test_media_is_found_only_through_nests():
    inner = {"type": "image"}
    outer = {"source": {"content": [inner]}, "type": "image", "cache_control": MARK}
    result = {"type": "tool_result", "content": [{"inlineData": {}}, outer]}
    found = look({"content": [{"input": inner}, result]}, inner, {"inlineData": "no dict"})
    assert [path for path, _, _ in found.media] == [
        (0, "content", 1, "content", 0),
        (0, "content", 1, "content", 1),
        (1,),
    ]
    assert found.media[1][1] is outer
    assert found.media is found.media


@pytest.mark.parametrize("text", ["hi", "中" * 127, "long " * 100_000], ids=len)
def test_what_callers_move_between_calls_keeps_the_digest(text):
    block = {"text": text, "type": "text"}
    found = look(
        {"role": "user", "content": text},
        {"content": [block], "name": None, "role": "user"},
        {"role": "user", "content": [block | {"cache_control": MARK, "citations": None}]},
        {"role": "user", "content": [{"cachePoint": MARK}, block], "cache_control": MARK},
    )
    assert set(found.digests) == {digest({"role": "user", "content": text})}


def test_a_marker_in_a_tools_arguments_is_data():
    found = look({"input": {"cache_control": 1}}, {"input": {"cache_control": 2}})
    assert found.marker_bytes == [0, 0]
    assert found.digests[0] != found.digests[1]


def test_an_item_that_is_only_a_marker_counts_for_nothing():
    point = {"cachePoint": MARK}
    found = look(point)
    assert (found.sizes, found.tokens, found.marker_bytes) == ([0], [0], [measure(point)])


def test_tokens_leave_out_media_markers_and_opaque_values():
    text = "The quick brown fox. " * 50
    image = {"type": "image", "source": {"data": "iVBORw0K" * 1000}}
    found = look(
        {"content": [text, 1234567]},
        {"content": [text, 1234567, image], "signature": "Eq1" * 500, "cache_control": MARK},
    )
    assert found.tokens == [1 + tokens(text) + 3] * 2


def test_different_values_have_different_digests():
    long = "a" * 300_000
    values = [
        *(None, True, False, 0, 1, 1.0, -0.0, 0.0, 2**64, str(2**64), "1", "1.0", "", b"", [], {}),
        *(["a", "b"], ["b", "a"], ["ab"], [["a"], "b"], [["a", "b"]], {"a": "b"}, {"b": "a"}),
        *({"a": None}, {1: 1}, {"1": 1}, [{"type": "text", "text": "a"}], "a", b"a"),
        *("\u6161", "aa", "\u6161" * 200, "aa" * 200, "😀", "\ud83d\ude00"),
        *(long, long.encode(), long + "a", long[:-1] + "b", "b" + long[1:]),
        *(list(range(5000)), list(range(1, 5001)), [-1, *range(1, 5000)]),
    ]
    assert len(set(map(digest, values))) == len(values)


def test_key_order_does_not_matter():
    entries = [(f"key {n}" * n, {"b": n, "a": [n] * n}) for n in range(100)]
    shuffled = [(key, dict(reversed(value.items()))) for key, value in reversed(entries)]
    assert digest(dict(entries)) == digest(dict(shuffled))


def test_digests_never_change():
    """Users store them. A deliberate change needs a new version in rust/canonical.rs."""
    value = {
        "scalars": [None, True, False, -1, 2**70, 0.1, float("nan"), b"\x00"],
        "short": ["a", "é", "中", "😀", "a" * 127],
        "long": ["a" * 128, "é" * 300_000, "中" * 300_000, "😀" * 300_000, bytes(300_000)],
        "folded": [list(range(1000)), {str(n): n for n in range(1000)}],
    }
    assert digest(value).hex() == "654727ca2157bff3df610fae9f4dbfc37bb6867e240aa2c50bc0d1d9084da5c9"
    assert chain(b"seed", [digest(value)])[1].hex() == (
        "da55dbb002159d0788c5ad7c2ce0ad5007aa4213b6c1cc9a41fda74c3a99c98e"
    )


def test_chain_covers_the_seed_and_each_prefix():
    a, b, c = map(digest, "abc")
    links = chain(b"seed", [a, b, c])
    assert len(set(links)) == 4
    assert chain(b"seed", []) == links[:1]
    assert chain(b"seed", (a, b)) == links[:3]
    assert chain(b"seed", [b, a, c])[3] != links[3]
    assert not set(links) & set(chain(b"other", [a, b, c]) + chain(links[1], [b, c]))


def test_memory_never_changes_a_result():
    items = [{"content": f"é\n{n}" * (100 + n)} for n in range(5000)]
    cold = look(*items, ensure_ascii=True)
    warm, reloaded = look(*items), look(*json.loads(json.dumps(items)))
    assert cold.sizes == [measure(item, ensure_ascii=True) for item in items]
    assert warm.sizes == reloaded.sizes == [measure(item) for item in items]
    assert cold.digests == warm.digests == reloaded.digests
    assert cold.tokens == warm.tokens == reloaded.tokens


def test_a_reused_address_is_not_mistaken_for_its_last_string():
    assert len({digest(f"{n:01000}") for n in range(2000)}) == 2000


def test_a_changed_item_is_read_again():
    item = {"content": ["a" * 1000]}
    before = look(item).digests
    item["content"][0] += "b"
    assert look(item).digests == look(copy.deepcopy(item)).digests != before


@pytest.fixture
def traced():
    """A function that gives the bytes allocated since the test began, and still held."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


@pytest.mark.parametrize("sweep", [sweep, gc.collect])
def test_sweep_drops_only_what_nothing_else_holds(traced, sweep):
    kept, dropped = "a" * int(1e6), "b" * int(1e7)
    references = sys.getrefcount(kept)
    look(kept, dropped)
    del dropped
    assert traced() > 1e7
    sweep()
    assert traced() < 2e6
    assert sys.getrefcount(kept) == references + 1


@pytest.mark.parametrize(("count", "length"), [(5, 1_000_000), (5000, 1000)])
def test_reloaded_histories_do_not_pile_up(traced, count, length):
    sweep()
    for call in range(10):
        look(*[f"{call}{n}".ljust(length) for n in range(count)])
        assert traced() < 11e6


def test_warm_calls_alone_let_go_of_a_dropped_history():
    """In a process of its own, since how soon depends on how many other strings are known."""
    script = """if True:
        import gc, tracemalloc
        from bytebudget._core import Schema, index
        gc.disable()  # which would sweep too
        tracemalloc.start()
        def look(*items): return index(list(items), Schema(), False, (",", ":"))
        history = [f"{n}".ljust(200) for n in range(1000)]
        look(*history, "a" * int(1e7))
        assert tracemalloc.get_traced_memory()[0] > 1e7
        assert any(look(*history) and tracemalloc.get_traced_memory()[0] < 1e6 for _ in range(100))
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_memory_is_bounded_while_all_its_strings_are_in_use():
    texts = [f"{n:0128}" for n in range(230_000)]
    unknown = sum(map(sys.getrefcount, texts))
    assert look(*texts).sizes == [130] * len(texts)
    assert 0 < sum(map(sys.getrefcount, texts)) - unknown <= 220_000
    del texts
    sweep()
