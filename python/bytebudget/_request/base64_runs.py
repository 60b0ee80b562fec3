"""Files that a tool returned as text, as MCP servers do. To a model they are costly noise."""

import re
from typing import NamedTuple

from bytebudget import _core
from bytebudget._request import notes
from bytebudget._request.known import Known

_SHORTEST = 2048
_DIGIT = "[A-Za-z0-9+/_-]"
# In JSON, which may itself be in JSON, line breaks are escaped, and slashes can be.
_BREAK = r"(?:\r?\n|(?:\\+r)?\\+n)[ \t]{0,16}+"
_PROBE = re.compile(rf"\S{{0,80}}?\s{{0,18}}{_DIGIT}{{40}}")
_RUN = re.compile(
    rf"(?:\\+[nrt])?+({_DIGIT}{{60,}}+(?:\\+/{_DIGIT}*+)*+"
    rf"(?:(?:{_BREAK}{_DIGIT}{{60,}}+)++(?:{_BREAK}{_DIGIT}++(?=[=\r\n\\\"]|$))?)?={{0,2}})"
)
_MIXED = re.compile(r"(?=.*?[a-z])(?=.*?\d)", re.DOTALL)


class Run(NamedTuple):
    start: int
    end: int
    id: str
    note: str


_known = Known[list[Run]](4096)


def runs_in(text: str) -> list[Run]:
    probes = range(0, len(text) - _SHORTEST // 4, _SHORTEST // 2)
    is_asked_for = text.startswith(notes.RECALLED)
    if len(text) < _SHORTEST or is_asked_for or not any(_PROBE.match(text, at) for at in probes):
        return []
    if (runs := _known.get(key := _core.digest(text))) is None:
        spans = (match.span(1) for match in _RUN.finditer(text))
        long = (span for span in spans if span[1] - span[0] >= _SHORTEST)
        runs = _known.keep(key, [_run(text, *span) for span in long if _is_base64(text, *span)])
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


def _is_base64(text: str, start: int, end: int) -> bool:
    """Two in five of its digits are capitals. Paths, hexadecimal and DNA are meant to be read."""
    capitals = sum(map(str.isupper, text[start : start + _SHORTEST]))
    return capitals > _SHORTEST // 4 and bool(_MIXED.match(text, start, end))


def _run(text: str, start: int, end: int) -> Run:
    id, header = notes.id_of(data := payload(text, start, end)), _core.read_header(data)
    return Run(start, end, id, notes.base64_left_out(end - start, header, id))
