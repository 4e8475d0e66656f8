"""What a schema says of a string, as Lark terminals for a text that has no quotes or escapes."""

import json
import re
from collections.abc import Iterator

from llguidance import regex_to_lark

from redraft.runtime.constraints.branches import Branch

ANY_TEXT = "/(?s:.*)/"

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_TIME_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DATE_SPAN = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,48}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL}){{0,4}}"  # which keeps it within 255 characters
_MAILBOX = r"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_LETTER = f"([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_URI_PATH = f"(/{_URI_LETTER}*)*"
_URI_REST = f"({_URI_LETTER}|[/?])*"
# Each allows only valid values, though not always all of them. `enforce` adds patterns that rule
# out such dates as 29 February 2023.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DATE_SPAN}({_TIME_SPAN})?|{_TIME_SPAN}|[0-9]+W)",
    "hostname": _HOSTNAME,
    "email": f"{_MAILBOX}@{_HOSTNAME}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": (
        f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?"
    ),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": (
        f"[a-zA-Z][a-zA-Z0-9+.-]*:(//({_HOSTNAME}(:[0-9]+)?)?|{_URI_LETTER}+){_URI_PATH}"
        rf"(\?{_URI_REST})?(#{_URI_REST})?"
    ),
}
# An escape, a class of characters, or any one character.
_PATTERN_UNIT = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def string_terminals(branch: Branch) -> list[str]:
    """Return the terminals that a string must all match. There are none if it may be any."""
    terminals = []
    if branch.constants is not None:
        terminals.append(f"({' | '.join(map(literal, branch.constants))})")
    terminals += [regex(f"(?s:.{{{length},}})") for length in branch.values_of("minLength")]
    terminals += [regex(f"(?s:.{{0,{length}}})") for length in branch.values_of("maxLength")]
    terminals += [regex(_as_full_match(str(each))) for each in branch.values_of("pattern")]
    formats = map(str, branch.values_of("format"))  # the schema may never have been checked
    terminals += [regex(_FORMATS[name]) for name in formats if name in _FORMATS]
    return terminals


def without(terminal: str) -> str:
    """Return the terminal for any text that has no match of `terminal` in it."""
    return f"~({ANY_TEXT} {terminal} {ANY_TEXT})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"  # \d and \w are ASCII in a JSON schema


def _as_full_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, but a terminal must match all of it."""
    alternatives = []
    for units in _alternatives_in(pattern):
        start = "" if units[:1] == ["^"] else "(?s:.*)"
        end = "" if units[-1:] == ["$"] else "(?s:.*)"
        inner = units[0 if start else 1 : None if end else -1]
        alternatives.append(f"{start}(?:{''.join(inner)}){end}")
    return "|".join(alternatives)


def _alternatives_in(pattern: str) -> Iterator[list[str]]:
    """Split a pattern at each bar that is outside all groups, and each part into its units."""
    units: list[str] = []
    depth = 0
    for unit in _PATTERN_UNIT.findall(pattern):
        if unit == "|" and depth == 0:
            yield units
            units = []
            continue
        units.append(unit)
        if unit == "(":
            depth += 1
        elif unit == ")":
            depth -= 1
    yield units
