"""The cells of a log as numbers. One that is empty becomes MISSING."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress

from swarmctl.contention.imported.columns import parse_pairs, plain
from swarmctl.model.errors import InvalidInput

WRITE, RETRY, CONFLICT, BUSY, WAIT, DEADLOCK, IGNORED, UNSTATED = range(8)
MISSING = -1.0
MAX_NAME = 4096

_EVENTS = {
    "write": WRITE,
    "retry": RETRY,
    "conflict": CONFLICT,
    "busy": BUSY,
    "wait": WAIT,
    "deadlock": DEADLOCK,
    "ignore": IGNORED,
}
_BLANKS = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_LONGEST_MS = 1e10
_MS_IN = {"": 1.0, "ms": 1.0, "s": 1000.0, "us": 0.001, "\u03bcs": 0.001}
_DECIMAL_COMMA = re.compile(r"\s*(0,\d+|\d+,(\d\d?|\d{4,}))\s*[a-z]*\s*")
"""A comma that can't be one between thousands."""


class Unreadable(Exception):
    """Says what is wrong with a cell, in words that follow it."""


class Names(dict[object, int]):
    """Numbers each key, or writer, at first sight. A name left empty is 0, or an error if it is required."""

    def __init__(self, required: bool) -> None:
        self.required = required
        self.names = [""]

    def __missing__(self, cell: object) -> int:
        if type(cell) is str and 0 < len(cell) <= MAX_NAME and cell == cell.strip():
            number = len(self.names)
            self.names.append(cell)
        else:
            name = "" if cell is None else str(cell).strip()
            if len(name) > MAX_NAME or (self.required and not name) or (name and type(cell) not in (str, int)):
                raise Unreadable(f"is not a name of 1 to {MAX_NAME} characters")
            number = self[name] if name else 0
        self[cell] = number
        return number


class Events(dict[object, int]):
    """The events, `read`, which is ignored, and the words given with --event."""

    def __init__(self, pairs: Iterable[str] = ()) -> None:
        self._known = {**_EVENTS, "read": IGNORED, "sqlitebusy": BUSY, "": UNSTATED}
        for word, meaning in parse_pairs(pairs, "--event", "ok=write"):
            if meaning.lower() not in _EVENTS:
                raise InvalidInput(f"--event {word}={meaning}: the part after '=' is one of {', '.join(_EVENTS)}.")
            self._known[plain(word)] = _EVENTS[meaning.lower()]

    def knows(self, cell: object) -> bool:
        return isinstance(cell, str | int) and self._known.get(plain(str(cell)), UNSTATED) != UNSTATED

    def __missing__(self, cell: object) -> int:
        if (event := self._known.get("" if cell is None else plain(str(cell)))) is None:
            raise Unreadable("is unknown (say what it means with --event WORD=write, retry or ignore)")
        self[cell] = event
        return event


class Durations:
    """Milliseconds, for one file. Alone, "1,234" could be either of two numbers; the cells before it may tell."""

    def __init__(self, decimal_comma: bool) -> None:
        self._decimal_comma, self._decimal_point = decimal_comma, False

    def learn(self, cells: Sequence[object]) -> None:
        texts = [cell for cell in cells if type(cell) is str]
        self._decimal_point |= any("." in text for text in texts)
        self._decimal_comma |= any(_DECIMAL_COMMA.fullmatch(text) for text in texts if "," in text)

    def read(self, cell: object) -> float:
        if type(cell) is float and 0 <= cell < _LONGEST_MS:
            return cell
        if not (text := text_of(cell)):
            return MISSING
        number = text.rstrip("mus\u03bc")
        unit = _MS_IN.get(text[len(number) :], math.nan)
        if number.rfind(",") > number.rfind(".") and (self._decimal_comma or "." in number):
            number = number.replace(".", "").replace(",", ".")
        elif self._decimal_point:
            number = number.replace(",", "")
        with suppress(ValueError):
            if 0 <= (milliseconds := float(number.replace(" ", "")) * unit) < _LONGEST_MS:
                return milliseconds
        raise Unreadable("is not a plain number of milliseconds, like 1234.5")


def text_of(cell: object) -> str:
    """Empty for any of the ways to leave a cell blank."""
    text = "[...]" if isinstance(cell, list | dict) else unicodedata.normalize("NFKC", str(cell)).strip().lower()
    return "" if text in _BLANKS else text
