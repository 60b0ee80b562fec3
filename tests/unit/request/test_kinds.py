"""A request is the same whether it comes as objects or as JSON."""

import json

import bytebudget
import httpx2
import pytest
from bytebudget import Guard, RequestError
from bytebudget._formats import FORMATS
from bytebudget._formats.base import COMPACT
from bytebudget._request.kinds import ObjectRequest, RawRequest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.behaviour.test_promises import MEDIA, STEPS, calls_of
from tests.support.provider import SUMMARY
from tests.support.wires import CHAT, b64, png

ANY_TEXT = st.text(st.characters(max_codepoint=0xD7FF) | st.sampled_from("😀\udc97"), max_size=200)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | ANY_TEXT
    | st.sampled_from([b64(png(3000)), b64(png(3000)) + "é", f"data:a/b;base64,{'A' * 3000}"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["data", "url", "text", "é\n", "\udc97"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)
STYLES = st.sampled_from(
    [{"separators": (",", ":"), "ensure_ascii": False}, {}, {"indent": "\t", "sort_keys": True}]
)


def serialised(request, **style):
    return json.dumps(request, default=b64, **style).encode(errors="backslashreplace")


def facts(request, wire):
    index = request.index(FORMATS[wire.name], COMPACT, "", lambda data: 1)
    media = [
        (m.path, m.kind, m.size, m.from_user, str(m.data), repr(m.header)) for m in index.media
    ]
    return index.bytes, index.roles, index.sizes, index.tokens, index.digests, index.system, media


def posted(wire, content, **options):
    sent = []
    transport = httpx2.MockTransport(lambda r: sent.append(r.content) or httpx2.Response(200))
    with bytebudget.wrap(httpx2.Client(transport=transport), **options) as client:
        client.post(f"http://127.0.0.1{wire.path}", content=content)
    return sent[0]


@settings(max_examples=25)
@given(task=MEDIA, steps=STEPS, extra=VALUES, style=STYLES, limit=st.integers(40_000, 150_000))
def test_both_kinds_give_one_index_and_equivalent_bodies(wire, task, steps, extra, style, limit):
    *_, (request, _) = calls_of(wire, task, steps)
    request[wire.key][-1] |= {"metadata": {"extra": extra}}
    content = serialised(request, **style)
    request = json.loads(content)
    assert facts(RawRequest(content), wire) == facts(ObjectRequest(request), wire)

    options = {"limit": limit, "strategy": "offload", "images": "off", "format": wire.name}
    fitted = Guard(**options, separators=(",", ":")).fit(request)
    sent = posted(wire, content, **options)
    assert len(sent) <= max(limit, fitted.bytes + 3 * content.count(b"\\udc97"))
    assert json.dumps(json.loads(sent), sort_keys=True).replace("\\udc97", "\\ufffd") == json.dumps(
        fitted.request, sort_keys=True
    ).replace("\\udc97", "\\ufffd")


def test_what_an_edit_does_not_touch_keeps_its_bytes():
    head = b'{ "seed" : 1.50e1, "big": 123456789012345678901234567890,\n "messages": [ '
    first = b'{"role":"user",  "content": "caf\\u00e9 \\/"}'
    rest = serialised(CHAT.agent(9, 20_000)[1:])[1:-1]
    sent = posted(
        CHAT, head + first + b" , " + rest + b' ] , "n":1 }', limit=150_000, strategy="offload"
    )
    assert sent.startswith(head + first)
    assert sent.endswith(serialised(CHAT.agent(9, 20_000)[-1]) + b' ] , "n":1 }')
    assert len(sent) < 150_000


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (b', "n": 1, "n": 2}', "a key twice"),
        (b', "n": {"a": 1, "\\u0061": 2}}', "a key twice"),
        (b', "n": ' + b"[" * 1000 + b"]" * 1000 + b"}", "nested too deeply"),
        (b', "n": NaN}', "NaN is not finite"),
        (b', "n": "\\udc97\n"}', "malformed"),
        (b', "n": "\xff"}', "not valid JSON"),
        (b"} x", "not valid JSON"),
        (b"", "not valid JSON"),
    ],
    ids=range(8),
)
def test_malformed_deep_or_ambiguous_json_goes_untouched_with_a_warning(tail, cause, events):
    content = serialised(CHAT.request(CHAT.agent(9, 20_000)))[:-1] + tail
    with pytest.raises(RequestError, match=cause):
        RawRequest(content)
    assert posted(CHAT, content, limit=150_000, on_event=events.append) == content
    assert [event.reason for event in events] == ["unguarded"]


def test_the_applications_summariser_gets_plain_strings():
    asked = []
    request = CHAT.request(CHAT.agent(13, 20_000))
    posted(CHAT, serialised(request), limit=400_000, summarize=lambda r: asked.append(r) or SUMMARY)
    assert asked[0]["messages"][:-1] == request["messages"][:-3]
