"""Scrubbing a summary before it is stored."""

import re
from collections.abc import Iterable

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|(?-i:May)|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_REDACTIONS = {
    "dates": "(?ia)"
    + "|".join(
        (
            r"(?<!\d)\d{4}[-/.]\d{1,2}[-/.]\d{1,2}(?!\d)",
            r"(?<![\d.])\d{1,2}(?:[-/]\d{1,2}[-/]\d\d|[-/.]\d{1,2}[-/.]\d{4})(?!\d)",
            rf"\b{_MONTH} (?:{_DAY}(?:,? \d{{4}})?|\d{{4}})\b",
            rf"\b{_DAY} (?:of )?{_MONTH}(?:,? \d{{4}})?\b",
            r"(?:\d{2,4} ?年 ?)?\d{1,2} ?月 ?\d{1,2} ?[日号]|\d{4} ?年 ?\d{1,2} ?月",
        )
    ),
    "times": r"(?ia)(?<![\d:])\d{1,2}(?:(?::\d\d){1,2}(?: ?[ap]\.?m\b)?| ?[ap]\.?m\b"
    r"| ?[点时](?: ?\d{1,2} ?分|半)?)",
    "emails": r"(?a)[\w.+'-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+",
}


def redacted(summary: str, patterns: Iterable[str]) -> str:
    for pattern in patterns:
        summary = re.sub(_REDACTIONS.get(pattern, pattern), "[redacted]", summary)
    return summary
