"""The costs that can be counted: rewrites of history, store reads, and messages read twice."""

import pytest
from bytebudget import Guard, _core
from bytebudget._store import Store

from tests.support.provider import Provider, grow, rewrites, screenshots, tagged
from tests.support.stores import worker
from tests.support.wires import CHAT, png, words


def test_300_screenshots_of_1_mib_under_32_mb_take_20_rewrites():
    fit, messages, sent = Guard(limit="32MB", strategy="offload").fit, CHAT.agent(0), []
    image = CHAT.image(png(2**20))
    for n in range(300):
        messages += CHAT.step(n, "ok", image)
        sent.append(fit(CHAT.request(messages)).request["messages"])
    assert rewrites(sent) == 20


def converse(turns, chars, send):
    messages = []
    for n in range(turns):
        messages.append(CHAT.user(f"Question {n}: what of the order page?"))
        send(list(messages))
        messages.append(CHAT.answer(words(chars, n)))


def test_a_rolling_chat_of_200_turns_takes_28_rewrites():
    guard, sent = Guard(strategy="rolling"), []

    def call(request):
        if "tools" not in request:
            return CHAT.reply(tagged(), 0, 0)
        sent.append(request["messages"][:-1])  # the current question is not history
        return CHAT.reply(words(2000), 0, 0)

    converse(200, 2000, lambda messages: (guard.send(CHAT.request(messages), call), guard.flush()))
    assert rewrites(sent) == 28


@pytest.fixture
def reads(monkeypatch):
    """The keys of each round trip to the store."""
    reads, get = [], Store.get
    monkeypatch.setattr(Store, "get", lambda store, keys: reads.append(keys) or get(store, keys))
    return reads


@pytest.mark.parametrize("is_compacted", [False, True])
@pytest.mark.parametrize(("by", "round_trips"), [("this worker", 1), ("another", 2)])
def test_a_call_in_a_known_conversation_reads_few_keys(
    tmp_path, reads, is_compacted, by, round_trips
):
    first, second = (worker(str(tmp_path / "store.db")) for _ in range(2))
    messages = CHAT.agent(990)
    if is_compacted:
        first.compact(CHAT.request(messages), Provider())
    grow(first, Provider(), 10, lambda n: CHAT.step(1000 + n, "ok"), messages=messages)
    first.flush()
    reads.clear()
    with first if by == "this worker" else second as guard:
        guard.send(CHAT.request([*messages, *CHAT.step(2000, "ok")]), provider := Provider())
    assert len(reads) <= round_trips
    assert sum(map(len, reads)) <= 32
    assert (len(provider.calls[0].history) < 100) is is_compacted


def test_a_small_call_reads_nothing_until_a_small_conversation_has_been_edited(reads):
    guard, request = Guard(), CHAT.request(CHAT.agent(5, text=500))
    grow(guard, Provider(limit=400_000), 20, screenshots(CHAT))
    reads.clear()
    guard.send(request, provider := Provider())
    assert not reads
    guard.compact(request, provider)
    guard.send(request, provider)
    assert len(provider.calls[1].body) < len(provider.calls[0].body)


def test_only_edited_messages_are_read_again(monkeypatch):
    request, read, index = CHAT.request(CHAT.agent(100, 20_000)), [], _core.index
    monkeypatch.setattr(
        _core, "index", lambda items, *how: read.extend(items) or index(items, *how)
    )
    (event,) = Guard(limit=10**6).fit(request).actions
    assert len(read) == 1 + len(request["messages"]) + event.count  # the tools are the one
