"""A call's reads and writes of the store."""

import time
from collections.abc import Iterable

from bytebudget._engine.effects import Flow, Load, Save, Unblock
from bytebudget._observe.observer import Observer
from bytebudget._plan import events, recording
from bytebudget._plan.call import Call
from bytebudget._plan.loading import (
    Found,
    Lookup,
    checkpoint_keys,
    cuts_of,
    state_from,
    with_checkpoints,
)
from bytebudget._plan.planner import Plan
from bytebudget._plan.state import CallState
from bytebudget._records.calls import CallRecord
from bytebudget._request.index import Index
from bytebudget._request.measures import measures_of


def load(call: Call, observer: Observer, to_send: bool) -> Flow[CallState]:
    """One round trip, unless another process made the last call, or none did."""
    if call.index.media or observer.is_slow_to_start:
        yield Unblock()
    lookup = Lookup.of(call)
    cuts = lookup.cuts
    if lookup.is_long:
        cuts = lookup.cuts_needed(call, (yield Load(lookup.keys, local=True)), cuts[:1])
    found = yield Load(lookup.keys + checkpoint_keys(call, cuts))
    if lookup.is_long and (
        more := set(lookup.cuts_needed(call, found, lookup.cuts)).difference(cuts)
    ):
        found |= yield Load(checkpoint_keys(call, more))
    state = state_from(call, lookup, found, to_send, time.time())
    if state.last and state.last.checkpoint and not state.checkpoint and lookup.is_long:
        state, _ = yield from load_checkpoints(call, state)
    return state


def load_checkpoints(
    call: Call, state: CallState, also: Iterable[bytes] = ()
) -> Flow[tuple[CallState, Found]]:
    """Look at every cut again, since another caller may have just stored a checkpoint."""
    found = yield Load([*also, *checkpoint_keys(call, cuts_of(call))])
    return with_checkpoints(call, state, found), found


def announce(call: Call, plan: Plan, observer: Observer) -> Flow[None]:
    """Tell the application of a plan's edits, and note that it has been told."""
    for event in events.of_plan(plan, observer.has_seen("compact")):
        observer.emit(event)
    if plan.rewrites:
        yield Save(*recording.plan_records(call, plan))


def save(call: Call, state: CallState, record: CallRecord | None) -> Save:
    return Save(recording.call_records(call, record), (), recording.concerned(call, state))


def finish(
    call: Call,
    state: CallState,
    record: CallRecord | None,
    observer: Observer,
    accepted: Index | None = None,
) -> Flow[None]:
    """Save the call's own record, and what it has shown of the endpoint."""
    keys, now, records = call.keys, time.time(), recording.call_records(call, record)
    found = yield Load([keys.high_water, keys.limits], local=True)
    if accepted and record:
        measures = measures_of(accepted, state.settings, record.tokens)
        records |= recording.high_water_records(call, found, measures, now)
        if record.tokens and recording.is_truncated(record, accepted):
            observer.warn_once(events.truncated(record.tokens), keys.endpoint)
    if state.learned:
        limits, bound = recording.limit_records(call, state, found, now)
        records |= limits
        if bound:
            observer.emit(events.endpoint_bound(bound))
    yield Save(records, (), recording.concerned(call, state))
