"""Whether a model's reply is a summary. What passes here replaces a conversation for 30 days."""

import re
from dataclasses import dataclass

from bytebudget._formats.base import Reply

_FEWEST_WORDS = 6
_SHORTEST_UNTAGGED = 200
_ECHOED_WORDS = 9

# Chinese, Japanese and Thai have no spaces, and about two characters to a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]*\w")
_THINKING = re.compile(r"\A.*?</think(ing)?>", re.DOTALL)
# C# comments and HTML's <details> have these tags too, but with more markup around them.
_TAGGED = re.compile(
    r"(?is)(?:^|[:.!] )[ \t]*<summary>(?=(.*)</summary>[^<]{0,200}\Z)", re.MULTILINE
)
_DECLINES = re.compile(
    r"(?i)\W*(i('m|’m| am) (so |very |really |truly )?(sorry|unable|afraid|not able)|sorry\b"
    r"|i apologi[sz]e|(my )?apologies|i (can't|can’t|cannot|won't)\b|unfortunately, i|as an ai\b"
    r"|(your|this|the) (request|message|content|prompt) (was|has been) (blocked|flagged|rejected)"
    r"|there is no (previous |prior |earlier )?conversation|(your |the )?summary .{0,30}goes here"
    r"|lo siento|(je suis )?désolé|(es )?tut mir leid|desculp|sinto muito|mi dispiace|извините"
    r"|(很|非常)?抱歉|对不起|申し訳|すみません|죄송)"
)
_GOES_ON = re.compile(r"(?i)\W*((ok(ay)?|now|next)\W+)*(let me|let's|i('ll|’ll| will| need to))\b")
_INLINE_CODE = re.compile(r"(?<!`)`[^`\n]{1,200}`(?!`)")
_CALLS_TOOL = re.compile(
    r"""(?imsx) </?(\w+:)?(tool[_ ]?(calls?|use|code)|function[_ ]?calls?)\b(?!>[,.]?\ [a-z]+\ )
    | <(\w+:)?(function|invoke)(=|\ name=) | \[/?TOOL_(CALLS|REQUEST)\] | ```tool_(code|call)
    | <[|｜][^<>\n]{0,20}(tool|python_tag|channel|DSML|call) | \bto=functions\.
    | \A<\w+_\w+>\s*<\w+> | ^Action\ Input:
    | (^|:)[ \t[]*\{\s*"(name|tool|tool_name|function)"\s*:\s*"[^"\n]{1,80}"\s*,
      \s*"(arguments|parameters|args|input)"\s*: (?=.*[]}`]\s*\Z)
    | \{\s*"(tool_calls|function_call|functionCall|toolUse)"\s*: | "type"\s*:\s*"tool_use"
    """
)


@dataclass(frozen=True, slots=True)
class Junk:
    why: str
    lacks_only_tags: bool = False


def summary_in(reply: Reply, instruction: str, second_try: bool, max_bytes: float) -> str | Junk:
    """The summary that `reply` holds, or why it holds none."""
    if reply.calls_tool:
        return Junk("a tool call")
    if not reply.complete:
        return Junk("cut off or refused")
    text, is_tagged = without_tags(reply.text)
    if len(set(_WORD.findall(text[:2000]))) < _FEWEST_WORDS:
        return Junk("a few words" if text else "empty")
    if _CALLS_TOOL.search(_INLINE_CODE.sub("", text)):  # a summary may well mention one
        return Junk("a tool call written as text")
    if _DECLINES.match(text):
        return Junk("an apology")
    if len(text) < _SHORTEST_UNTAGGED and _GOES_ON.match(text):
        return Junk("the task's next step")
    if _repeats(text, instruction):
        return Junk("the instruction again")
    if len(text.encode(errors="replace")) >= max_bytes:
        return Junk("no smaller than what it replaces")
    if not is_tagged and (len(text) < _SHORTEST_UNTAGGED or "<summary>" in text):
        return Junk("not between the tags")
    return text if is_tagged or second_try else Junk("not between the tags", lacks_only_tags=True)


def without_tags(text: str) -> tuple[str, bool]:
    """What is between the tags, or else all of `text`; and whether it had them."""
    if text.lstrip().startswith("<think"):  # local servers leave it in the reply
        text = _THINKING.sub("", text, count=1)
    start = text.lower().find("<summary>")
    tagged = _TAGGED.search(text, max(0, start - 80)) if start >= 0 else None
    return (tagged[1] if tagged else text).strip(), bool(tagged)


def _repeats(text: str, instruction: str) -> bool:
    """A summary may borrow the headings that come after the instruction's colon, and no more."""
    asked = re.sub(r"(?<=[a-z]): [^.]*;[^.]*\.", " ", instruction).lower()
    words, said = re.findall(r"\w+", asked), " ".join(re.findall(r"\w+", text.lower()))
    runs = (words[at : at + _ECHOED_WORDS] for at in range(len(words) - _ECHOED_WORDS + 1))
    return any(" ".join(run) in said for run in runs)
