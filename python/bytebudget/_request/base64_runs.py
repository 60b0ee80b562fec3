"""Files that a tool returned as text, as MCP servers do. To a model they are costly noise."""

import re
from typing import NamedTuple

from bytebudget import _core
from bytebudget._request import notes
from bytebudget._request.known import Known

_SHORTEST = 2048
# In JSON, which may itself be in JSON, line breaks are escaped, and slashes can be.
_DIGIT, _BREAK = "[A-Za-z0-9+/_-]", r"(?:\r?\n|(?:\\+r)?\\+n)"
_PROBE = re.compile(r"[A-Za-z0-9+/_\\\r\n-]{256}")
_RUN = re.compile(
    rf"{_DIGIT}{{60,}}+(?:\\+/{_DIGIT}*+)*+"
    rf"(?:(?:{_BREAK}{_DIGIT}{{60,}}+)++(?:{_BREAK}{_DIGIT}++(?=[=\r\n\\\"]|$))?)?={{0,2}}"
)
_MIXED = re.compile(r"(?=.*?[a-z])(?=.*?[A-Z])(?=.*?\d)", re.DOTALL)
"""Hexadecimal and DNA are text that a model may be meant to read."""


class Run(NamedTuple):
    start: int
    end: int
    id: str
    note: str


_known = Known[list[Run]](4096)


def runs_in(text: str) -> list[Run]:
    probes = range(0, len(text) - _SHORTEST // 4, _SHORTEST // 2)
    if len(text) < _SHORTEST or not any(_PROBE.match(text, at) for at in probes):
        return []
    if (runs := _known.get(key := _core.digest(text))) is None:
        spans = (match.span() for match in _RUN.finditer(text))
        long = (span for span in spans if span[1] - span[0] >= _SHORTEST)
        runs = _known.keep(key, [_run(text, *span) for span in long if _MIXED.match(text, *span)])
    return runs


def without_base64(text: str) -> str:
    """With a note in place of each long run."""
    pieces, end = list[str](), 0
    for run in runs_in(text):
        pieces += text[end : run.start], run.note
        end = run.end
    return "".join([*pieces, text[end:]]) if pieces else text


def payload(text: str, start: int, end: int) -> str:
    return re.sub(_BREAK, "", text[start:end]).replace("\\", "")


def _run(text: str, start: int, end: int) -> Run:
    id, header = notes.id_of(data := payload(text, start, end)), _core.read_header(data)
    return Run(start, end, id, notes.base64_left_out(end - start, header, id))
