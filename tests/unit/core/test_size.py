"""`measure`, `estimate` and `plain` against `json.dumps` and the SDKs' own encoders."""

import array
import base64
import collections
import datetime
import enum
import json
import math
import random
import types

import pydantic
import pytest
from anthropic._utils._json import openapi_dumps
from bytebudget import estimate, measure
from bytebudget._core import plain
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage

from benches import shapes

COMPACT = {"ensure_ascii": False, "separators": (",", ":")}
SPACED = {"ensure_ascii": True, "separators": (", ", ": ")}

awkward = st.sampled_from('a "\\\n\x00\x0b\x1f\x7f\x80é\u07ff\u0800中\ud800\udfff\uffff😀')
strings = (
    st.text(awkward) | st.text() | st.builds(str.__mul__, st.text(awkward), st.integers(0, 60))
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | strings
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(scalars, inner),
    max_leaves=20,
)
dialects = st.fixed_dictionaries(
    {
        "ensure_ascii": st.booleans(),
        "separators": st.sampled_from([(",", ":"), (", ", ": "), ("", ""), ["\n，", "\t"]]),
    }
)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def dumped(value, **dialect):
    """The oracle. A lone surrogate, which UTF-8 cannot hold, becomes its six-byte escape."""
    return len(json.dumps(value, **COMPACT | dialect).encode(errors="backslashreplace"))


@seeded
@given(values, dialects)
def test_equals_json_dumps(value, dialect):
    expected = dumped(value, **dialect)
    assert measure(value, **dialect) == expected
    assert estimate(value, **dialect) == expected
    assert json.dumps(plain(value)) == json.dumps(value)


@pytest.mark.parametrize("dialect", [COMPACT, SPACED], ids=["compact", "spaced"])
@pytest.mark.parametrize("end", [0x80, 0x100, 0x10000, 0x110000], ids=hex)
def test_every_code_point_in_a_string_long_enough_for_two_threads(end, dialect):
    text = "".join(map(chr, range(end))) * (3_000_000 // end) + "tail"
    assert measure({text: [text]}, **dialect) == dumped({text: [text]}, **dialect)


def test_numbers():
    ints = [sign * (10**n + d) for n in range(25) for d in (-1, 0) for sign in (1, -1)]
    floats = [-0.0, 1e16, 1e-5, 1e23, 5e-324, float("nan"), float("inf"), float("-inf")]
    for number in [*ints, -(2**63), 2**63, 10**4000, *floats]:
        assert measure({number: number}) == dumped({number: number})


def test_floats_of_every_magnitude():
    rng = random.Random(0)
    floats = [rng.uniform(-1, 1) * 10.0 ** rng.randint(-6, 18) for _ in range(20_000)]
    floats += [round(number, rng.randint(-3, 8)) for number in floats]
    floats += [math.nextafter(edge, to) for edge in (1e-4, 1e16) for to in (0, edge, math.inf)]
    floats += [2.0**power for power in range(-20, 60)]
    assert list(map(measure, floats)) == [len(repr(number)) for number in floats]


class Role(enum.StrEnum):
    USER = "üser"


class OldRole(str, enum.Enum):  # noqa: UP042
    USER = "user"


class Level(enum.IntEnum):
    HIGH = 30


def disguised(builtin, value):
    overrides = dict.fromkeys(["__repr__", "__str__", "__int__", "__float__"], lambda _: "?")
    return type("Disguised", (builtin,), overrides)(value)


class Doubled(list):
    def __iter__(self):
        return iter(self[:] * 2)


SUBCLASSES = [
    Role.USER,
    OldRole.USER,
    Level.HIGH,
    disguised(str, "中" * 500),
    disguised(int, 10**30),
    disguised(float, 1.5),
]
CONTAINERS = [
    collections.OrderedDict(a=1),
    collections.defaultdict(list, a=[1]),
    collections.namedtuple("Point", "x y")(1, 2),
    Doubled([1]),
    dict.fromkeys(SUBCLASSES),
]


@pytest.mark.parametrize("value", SUBCLASSES + CONTAINERS, ids=lambda value: type(value).__name__)
def test_subclasses(value):
    assert measure([value]) == dumped([value])
    assert repr(plain([value])) == repr(plain(plain([value])))
    assert json.dumps(plain([value])) == json.dumps([value])
    assert type(plain(value)) in (str, int, float, list, dict)


def test_plain_makes_keys_exact():
    assert [type(key) for key in plain({Role.USER: 1, Level.HIGH: 2, None: 3})] == [
        str,
        int,
        type(None),
    ]


@pytest.mark.parametrize("length", range(5))
@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, type("Blob", (bytes,), {})])
def test_bytes_count_as_base64(kind, length):
    data = b"\xff" * length
    assert measure(kind(data)) == dumped(base64.b64encode(data).decode())
    assert type(plain(kind(data))) is bytes
    assert plain(kind(data)) == data


def test_a_memoryview_counts_its_bytes_not_its_items():
    view = memoryview(array.array("q", range(6)))[::2]
    assert measure(view) == measure(bytes(24))


class Parsed(pydantic.BaseModel):
    __api_exclude__ = frozenset({"parsed"})

    sent_at: datetime.datetime = pydantic.Field(alias="sentAt")
    parsed: int
    unset: int = 0


@pytest.mark.parametrize(
    "value",
    [
        Parsed(sentAt=datetime.datetime(2025, 1, 2, tzinfo=datetime.UTC), parsed=1),
        ChatCompletionMessage(role="assistant", content="你好", refusal=None),
        datetime.datetime(2025, 1, 2, 3, 4, 5, 6, tzinfo=datetime.UTC),
        datetime.date(2025, 1, 2),
        types.MappingProxyType({"a": (1, 2)}),
        collections.ChainMap({"a": 1}, {"b": 2}),
        collections.deque("ab"),
        range(3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_types_are_read_as_the_sdk_sends_them(value):
    body = openapi_dumps({"value": [value]})
    assert measure({"value": [value]}) == len(body)
    assert plain({"value": [value]}) == json.loads(body)


def test_plain_copies_only_what_it_must():
    before, after = {"content": ["a", b"b"]}, {"content": []}
    request = {"messages": [before, {"content": (1,)}, after], "tools": [{}]}
    result = plain(request)
    assert result == {"messages": [before, {"content": [1]}, after], "tools": [{}]}
    assert result["messages"][0] is before
    assert result["messages"][2] is after
    assert result["tools"] is request["tools"]
    assert request["messages"][1] == {"content": (1,)}
    assert plain(result) is result


@pytest.mark.parametrize("separators", [(",",), (1, 2), None])
def test_bad_separators(separators):
    with pytest.raises(TypeError, match="separators must be a pair of strings"):
        measure([], separators=separators)


@pytest.mark.parametrize("count", [1, 300, 10_000])
@pytest.mark.parametrize(
    "shape",
    [
        shapes.english,
        shapes.code,
        shapes.json_in_strings,
        shapes.chinese,
        shapes.emoji,
        shapes.clustered_escapes,
    ],
)
def test_estimate_leans_high(shape, count):
    request = shape(5_000_000, count)
    for dialect in (COMPACT, SPACED):
        exact = measure(request, **dialect)
        assert exact == dumped(request, **dialect)
        assert 0.99 <= estimate(request, **dialect) / exact <= 1.05


@pytest.mark.parametrize("filler", ["word ", "x"])
@pytest.mark.parametrize("seed", range(25))
def test_estimate_finds_runs_of_the_costliest_escapes(seed, filler):
    rng = random.Random(seed)
    share, length = rng.uniform(0.01, 0.4), int(10 ** rng.uniform(3, 6))
    run = "\x00" * int(length * share)
    clean = filler * (length // len(filler))
    cuts = [rng.randrange(length) for _ in range(3_000_000 // length)]
    request = [clean[:cut] + run + clean[cut:] for cut in cuts]
    assert 0.99 <= estimate(request) / measure(request) <= 1.05


def test_base64_costs_its_length():
    request = shapes.bare_base64(5_000_000, 5)
    request["messages"].append(shapes.screenshot(1_000_000))
    assert estimate(request) == measure(request)


def test_the_reference_workload():
    request = shapes.reference_workload()
    assert len(request["messages"]) == 229
    assert sum(isinstance(message["content"], list) for message in request["messages"]) == 54
    assert measure(request) == 50_390_000
    assert 0.999 <= estimate(request) / 50_390_000 <= 1.002


def test_equal_requests_get_equal_estimates():
    request = shapes.clustered_escapes(5_000_000)
    assert estimate(request) == estimate(json.loads(json.dumps(request)))
