from bytebudget._config.settings import Settings
from bytebudget._plan.eviction import plan_eviction

from tests.support.wires import CHAT, png
from tests.unit.request.test_index import index_of


def evicted(messages, **settings):
    index = index_of(CHAT, messages)
    eviction = plan_eviction(index, Settings(**settings), {}, {}, None)
    return [number for number, media in enumerate(index.media) if media in eviction.out]


def test_a_batch_goes_down_to_min_fill_and_then_nothing_goes_until_the_cap():
    gone = [evicted(CHAT.agent(steps, 500), max_images=10) for steps in (10, 11, 17, 18)]
    assert gone == [[], list(range(7)), list(range(7)), list(range(14))]


def test_the_tasks_own_image_outlasts_the_tools():
    task = CHAT.user("Match this.", CHAT.image(png(500, 99)))
    assert evicted([task, *CHAT.agent(5, 500)[1:]], max_images=2) == [1, 2, 3, 4]


def test_the_newest_message_keeps_all_whatever_the_cap():
    newest = CHAT.user("Compare.", *(CHAT.image(png(500, n)) for n in range(4)))
    assert evicted([newest], max_images=2) == []
    assert evicted([newest], max_images=0) == [0, 1, 2, 3]
