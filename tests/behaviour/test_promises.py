"""Untouched, fits, stable and valid, over generated histories in each format."""

import copy
import json

from bytebudget import Guard
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.pictures import pdf
from tests.support.wires import CHAT, RESPONSES, files_in, images_in, notes_in, png, words

TEXTS = st.one_of(
    st.integers(1, 400).map(words), st.text(min_size=1, max_size=30).map("x{}".format)
)
MEDIA = st.lists(
    st.tuples(st.sampled_from(["image"] * 4 + ["pdf"]), st.integers(300, 30_000)), max_size=3
)
STEPS = st.lists(
    st.tuples(st.sampled_from(["tool", "tool", "chat", "computer"]), TEXTS, MEDIA), max_size=14
)
SETTINGS = st.fixed_dictionaries(
    {"limit": st.integers(40_000, 200_000), "images": st.sampled_from(["repair", "off"])},
    optional={
        "max_images": st.integers(0, 8),
        "max_documents": st.integers(0, 3),
        "target_turns": st.integers(0, 4),
        "protected_turns": st.integers(0, 3),
        "reserve": st.sampled_from([0, 1000]),
        "min_fill": st.floats(0.1, 1),
        "strategy": st.sampled_from(["offload", "compact"]),
    },
)
PDF = pdf(1)


def calls_of(wire, task, steps):
    def parts(n, media):
        return [
            wire.image(png(size, 10 * n + i, 64, 48))
            if kind == "image"
            else wire.pdf(PDF + bytes(size))
            for i, (kind, size) in enumerate(media)
        ]

    messages = [wire.user("Do this.", *parts(99, task))]
    yield wire.request(messages), len(task)
    for n, (kind, text, media) in enumerate(steps):
        if kind == "computer" and wire is RESPONSES:
            step = wire.computer_step(n, png(media[0][1] if media else 300, n, 64, 48))
        elif kind == "chat":
            step = [wire.answer(text), wire.user(text, *parts(n, media))]
        else:
            step = wire.step(n, text, *parts(n, media))
        messages = messages + step
        is_users = kind == "chat" or (wire is CHAT and any(what == "pdf" for what, _ in media))
        yield wire.request(messages), len(media) * is_users


def files(message):
    return [*images_in(message), *files_in(message, b"%PDF")]


def ids_in(request):
    return {note.partition("id ")[2][:16] for note in notes_in(request)}


@settings(max_examples=80)
@given(task=MEDIA, steps=STEPS, options=SETTINGS)
def test_the_promises_hold_on_every_call(wire, task, steps, options):
    guard, limit = Guard(**options), options["limit"]
    previous = None
    for request, attached in calls_of(wire, task, steps):
        original = copy.deepcopy(request)
        fitted = guard.fit(request)
        sent, body = fitted.request, wire.dumps(fitted.request)

        assert request == original
        capped = options.keys() & {"max_images", "max_documents"}
        if len(wire.dumps(request)) <= limit * 0.95 and not capped:
            assert sent is request
        edits = [event for event in fitted.actions if event.reason != "over_limit"]
        assert (sent is request) == (not edits)

        assert len(body) == fitted.bytes
        fits = len(body) <= limit and len(images_in(sent)) <= options.get("max_images", 99)
        # Only the user's newest attachments keep it from fitting, and they are all still there.
        assert fits or len(edits) < len(fitted.actions)
        if not attached:
            assert fits
        elif options.get("max_images") != 0:
            assert len(files(sent[wire.key][-1])) == attached

        reloaded = json.loads(wire.dumps(request)) if wire.name != "bedrock" else original
        assert wire.dumps(Guard(**options).fit(reloaded).request) == body
        assert guard.fit(sent).request is sent
        if previous:
            assert ids_in(previous) <= ids_in(sent)
            if all(event.repeated for event in edits):
                assert sent[wire.key][: len(previous[wire.key])] == previous[wire.key]

        wire.check(sent)
        previous = sent
