"""The planner and recovery as pure functions: no store, no pictures, no clock."""

import pytest
from bytebudget import Guard
from bytebudget._plan.needs import Encode
from bytebudget._plan.outcomes import Rejected
from bytebudget._plan.planner import plan
from bytebudget._plan.recovery import recover
from bytebudget._plan.state import CallState
from bytebudget._records.checkpoints import Checkpoint
from bytebudget._request.edits import Drop, RemoveMedia, Replace
from bytebudget._request.endpoint import Endpoint
from msgspec import structs

from tests.support.wires import CHAT, png


def call_of(messages, **settings):
    class Quiet:
        warn_of_settings = None

    call = Guard(**settings)._context.index(Endpoint(), CHAT.request(messages), Quiet)
    return call, CallState(configured=call.settings, settings=call.settings)


def result(planning):
    """Of a function that asks for nothing."""
    with pytest.raises(StopIteration) as done:
        next(planning)
    return done.value.value


def edits(planned):
    return [edit for applied in planned.rewrites for edit in applied.rewrite.edits]


def test_edits_after_a_checkpoint_are_at_the_callers_positions():
    call, state = call_of(CHAT.agent(10, 500), max_images=4)
    checkpoint = Checkpoint(summary="So far.", cut=call.stored(call.index.starts[5]), made_at=19)
    planned = result(plan(call, structs.replace(state, checkpoint=checkpoint)))
    drop, replace, *removals = edits(planned)
    assert drop == Drop(range(1, call.index.starts[5]))
    assert (type(replace), replace.position) == (Replace, 1)
    assert [edit.media for edit in reversed(removals)] == call.index.media[5:8]
    assert {type(edit) for edit in removals} == {RemoveMedia}


def test_only_an_image_that_stays_is_asked_to_be_encoded():
    steps = [m for n in range(5) for m in CHAT.step(n, "ok", CHAT.image(png(500, n), "image/gif"))]
    call, state = call_of([CHAT.user("Go."), *steps], max_images=4)
    need = next(plan(call, state))
    assert isinstance(need, Encode)
    assert [data for data, _ in need.images] == [media.data for media in call.index.media[3:]]


@pytest.mark.parametrize(
    ("status", "body", "setting", "value"),
    [
        (400, "prompt is too long: 30000 tokens > 20000 maximum", "window", 20_000),
        (400, "At most 5 image(s) may be provided in one request.", "max_images", 5),
        (400, "Exceeded limit on max bytes to request body : 300000", "limit", 300_000),
    ],
)
def test_a_rejection_gives_a_new_state_and_leaves_the_old(status, body, setting, value):
    call, state = call_of(CHAT.agent(20, 20_000, text=4000))
    learned = result(recover(call, state, call.index, {}, Rejected(status, body), 5, now=0))
    assert getattr(learned.state.settings, setting) == value
    assert getattr(state.settings, setting) is None
