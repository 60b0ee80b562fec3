"""Edits keep every position, and an edited index says what a fresh one would."""

import copy
import random

from bytebudget._formats import FORMATS
from bytebudget._request.edits import Drop, Insert, RemoveMedia, Replace, SetFields
from bytebudget._request.kinds import ObjectRequest

from tests.support.wires import CHAT


def index_of(wire, messages, **more):
    format = FORMATS[wire.name]
    given = ObjectRequest(wire.request(messages, **more))
    return given.index(format, format.dialect, "", lambda data: 1)


def test_a_dropped_step_moves_nothing():
    index = index_of(CHAT, CHAT.agent(4, 500))
    edited = index.after([Drop(range(index.starts[1], index.starts[2]))])
    assert edited.starts == [index.starts[0], *index.starts[2:]]
    assert edited.media == [index.media[0], *index.media[2:]]
    assert edited.rendered().starts == index.starts[:3]


def test_any_edits_give_the_size_of_the_body_and_leave_the_original_alone(wire):
    for seed in range(40):
        rng, messages = random.Random(seed), wire.agent(6, 500)
        original, index = copy.deepcopy(messages), index_of(wire, messages)
        for _ in range(4):
            at = rng.randrange(index.system_count, len(index.messages))
            choices = [
                Drop(range(at, at + 1)),
                Replace(index.user_turns[0] if index.user_turns else at, wire.user("Other é.")),
                Insert(at, [wire.user("New.")]),
                SetFields(index.body | {"seed": seed}),
                *(RemoveMedia(media, "Gone.") for media in index.media[:1]),
            ]
            index = index.after([rng.choice(choices)])
            sent = index.rendered()
            assert index.bytes == sent.bytes == len(wire.dumps(sent.body))
            assert index.total_tokens == sent.total_tokens
        assert messages == original
