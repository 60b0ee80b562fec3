"""What the model is asked for."""

from bytebudget._config.settings import Settings
from bytebudget._request import notes
from bytebudget._request.weight import Weight

_HAND_OVER = (
    notes.PREFIX + " The conversation so far is about to be replaced by a summary that you write "
    "now. Do not go on with the task and do not call a tool. Write a hand-over from which someone "
    "who has seen none of it could continue: the goal; the constraints; what was done and found; "
    "what the images showed; exact names, paths and figures; what comes next. Repeat nothing from "
    "the system prompt. Plain text, at most {words} words.{form}]"
)
_ROLLING = (
    notes.PREFIX + " Summarise the above for the assistant that will go on with this chat, in at "
    "most {chars} characters and in the user's language. Use four short sections: questions "
    "asked; conclusions given; facts the user supplied; open points.{form}]"
)
FORM = " Put it between <summary> and </summary>, and write nothing else."
REMINDER = " Your whole reply must start with <summary> and end with </summary>."


def summary_words(settings: Settings) -> int:
    """A length that leaves most of the limit, the window and the output cap free."""
    cap = Weight.cap(settings.limit, settings.window)
    return max(20, int(min(1200, cap.bytes / 100, cap.tokens / 32, settings.summary_tokens / 3)))


def instruction(settings: Settings, form: str = "", rolling: bool = False) -> str:
    template = _ROLLING if rolling else _HAND_OVER
    return template.format(words=summary_words(settings), chars=settings.summary_chars, form=form)
