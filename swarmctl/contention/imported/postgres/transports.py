"""Takes PostgreSQL's log out of whatever carried it: a prefix on each line, JSON around it, or several such layers.

No transport is known by name. A sample shows where PostgreSQL's own text sits: at which path in the JSON, or after how
many words of a line. That layer is removed, and what is left is looked at again. A prefix on stderr's lines stays, as
it can't be told from log_line_prefix; `stderr.py` reads around both.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, islice, pairwise, repeat
from typing import Literal, NamedTuple, TypeVar

from swarmctl.contention.imported.columns import Record
from swarmctl.contention.imported.postgres import formats
from swarmctl.contention.imported.records import Reject, json_records, starts_as_json
from swarmctl.model.errors import InvalidInput

SAMPLE = 200
"""Lines, or records, in which a layer is looked for."""
_DEEPEST = 12
_MOST_LAYERS = 6

_MENTION = re.compile(r"[^\W\d_a-z]{3,}: {2}|error_?(?:severity|[lL]evel)|[0-9a-f]{8}\.[0-9a-f]")
_PARTIAL = re.compile(r"(\S+) std(?:out|err) ([PF]) ")
"""Container runtimes cut a long line in parts, and mark all but the last with P."""

T = TypeVar("T")
Line = tuple[int, str, str, str]
"""Its number in the file and its text; then the time and the pid that the JSON around it gave, if any."""
_Path = tuple[str, ...]
"""The names that lead into nested objects. Arrays take no step: the path goes on in each item."""


class UnwrappedLog(NamedTuple):
    format: Literal["stderr", "csvlog", "fields"]
    lines: Iterator[Line] = iter(())
    records: Iterator[tuple[int, Record]] = iter(())
    """In place of lines, for "fields": one object for each entry, as in jsonlog."""
    delimiter: str = ","


def unwrap(
    head: list[str], rest: Iterator[str], file: str, reject: Reject, skip: Callable[[], None]
) -> UnwrappedLog | None:
    """None if it is not PostgreSQL's log. What had to be read of `rest` to see that is then appended to `head`."""
    if not any(_MENTION.search(formats.cleaned(line[:100_000]).replace("\\u00a0", " ")) for line in head):
        return None
    is_decided = False

    def remembered() -> Iterator[str]:
        for line in rest:
            if is_decided:
                yield from chain([line], rest)
                return
            head.append(line)
            yield line

    texts = map(formats.cleaned, chain(list(head), remembered()))
    rejected: list[tuple[int, str]] = []
    peeler = _Peeler(file, lambda *bad: reject(*bad) if is_decided else rejected.append(bad), skip)
    if found := peeler.peel(zip(count(1), texts, repeat(""), repeat("")), _MOST_LAYERS):
        is_decided = True
        for bad in rejected:
            reject(*bad)
    return found


class _Peeler:
    def __init__(self, file: str, reject: Reject, skip: Callable[[], None]) -> None:
        self._file, self._reject, self._skip = file, reject, skip

    def peel(self, lines: Iterator[Line], layers: int) -> UnwrappedLog | None:
        sample = list(islice(lines, SAMPLE))
        lines, starts = chain(sample, lines), [line[1][:2000] for line in sample]
        if not layers or not starts:
            return None
        if any(map(_PARTIAL.match, starts)):
            return self.peel(_rejoined(lines), layers - 1)
        if row := next(filter(None, map(formats.CSVLOG.match, starts)), None):
            return UnwrappedLog("csvlog", lines, delimiter=row[1])
        # A container may print a few plain lines before its log turns to JSON.
        if 5 * sum(map(formats.is_stderr, starts)) > sum(
            '{"' in start and bool(_MENTION.search(start)) for start in starts
        ):
            return UnwrappedLog("stderr", _oldest_first(lines, sample))
        if starts_as_json(starts):
            return self._from_json(lines, layers)
        if any('{"' in start and _MENTION.search(line[1]) for start, line in zip(starts, sample, strict=True)):
            return self._from_json(self._from_first_brace(lines), layers)
        if found := next(filter(None, map(formats.CSVLOG.search, starts)), None):
            return self.peel(self._without_words(lines, found), layers - 1)
        return None

    def _from_first_brace(self, lines: Iterable[Line]) -> Iterator[Line]:
        for number, text, time, pid in lines:
            if (at := text.find('{"')) >= 0:
                yield number, text[at:], time, pid
            elif text.strip():
                self._skip()

    def _without_words(self, lines: Iterable[Line], row: re.Match[str]) -> Iterator[Line]:
        """Drops as many words from each line as stand before this row of csvlog."""
        *_, last = formats.PREFIX_TIME.finditer(row.string, 0, row.start(1))
        prefix = re.compile(rf"(?:\s*\S+){{{len(row.string[: last.start()].split())}}}\s?")
        for number, text, time, pid in lines:
            if found := prefix.match(text):
                yield number, text[found.end() :] or "\n", time, pid
            else:
                self._skip()

    def _from_json(self, lines: Iterator[Line], layers: int) -> UnwrappedLog | None:
        records = self._records(lines)
        try:
            sample = list(islice(records, SAMPLE))
        except InvalidInput:
            return None  # the reader of applications' logs says what is wrong with it
        places = Counter(place for _, record in sample for place in _places(record, ()))
        if not places or any("key" in record for _, record in sample):
            return None
        (path, is_text), _ = places.most_common(1)[0]
        found = self._at(chain(sample, records), path)
        if is_text:
            payloads = list(islice(found, SAMPLE))
            times = [_time_in(value) for _, value, _ in payloads]
            return self.peel(_lines_of(_reversed_if(chain(payloads, found), times), payloads), layers - 1)
        entries = ((number, value) for number, value, _ in found if isinstance(value, dict))
        first = list(islice(entries, SAMPLE))
        times = [formats.fields_of(record).get("time", "") for _, record in first]
        return UnwrappedLog("fields", records=_reversed_if(chain(first, entries), times))

    def _records(self, lines: Iterator[Line]) -> Iterator[tuple[int, Record]]:
        """Numbered as in the file, though layers further out may have dropped or joined lines."""
        shifts = [(1, 0)]

        def texts() -> Iterator[str]:
            for position, line in enumerate(lines, 1):
                if line[0] - position != shifts[-1][1]:
                    shifts.append((position, line[0] - position))
                yield line[1]

        def in_file(position: int) -> int:
            while len(shifts) > 1 and shifts[1][0] <= position:
                del shifts[0]
            return position + shifts[0][1]

        def reject(position: int, problem: str) -> None:
            self._reject(in_file(position), problem)

        return ((in_file(position), record) for position, record in json_records(texts(), self._file, reject))

    def _at(self, records: Iterable[tuple[int, Record]], path: _Path) -> Iterator["_Payload"]:
        for number, record in records:
            found = list(_values_at(record, path, record)) if path else [(record, record)]
            if not found:
                self._skip()
            for value, holder in found:
                yield number, value, holder


_Payload = tuple[int, object, Record]
"""The number of a record's first line, what the record holds at the path, and the object that holds that."""


def _places(value: object, path: _Path, depth: int = 0) -> Iterator[tuple[_Path, bool]]:
    """Where it has an entry of PostgreSQL's, and whether that is text or an object of fields."""
    if isinstance(value, str):
        if any(map(_is_postgres, formats.cleaned(value[:20_000]).splitlines()[:20])):
            yield path, True
    elif isinstance(value, dict) and formats.is_entry(value):
        yield path, False
    elif isinstance(value, dict | list) and depth < _DEEPEST:
        steps = (
            [((*path, name), it) for name, it in value.items()] if isinstance(value, dict) else zip(repeat(path), value)
        )
        for inner, each in islice(steps, SAMPLE):
            yield from _places(each, inner, depth + 1)


def _is_postgres(text: str) -> bool:
    if (at := text.find('{"')) >= 0:
        with suppress(ValueError, RecursionError):
            return any(_places(json.loads(text[at:]), ()))
    # An application's own record may quote an error, but not with a server's prefix.
    return bool(formats.CSVLOG.search(text[:2000])) or (formats.is_stderr(text) and not text.startswith("ERROR"))


def _values_at(value: object, path: _Path, holder: Record, depth: int = 0) -> Iterator[tuple[object, Record]]:
    if isinstance(value, list) and value and not path and all(type(each) is int and 0 <= each < 256 for each in value):
        yield bytes(value).decode(errors="backslashreplace"), holder  # journald's form for text with control characters
    elif isinstance(value, list):
        for each in value if depth < _DEEPEST else ():
            if not (isinstance(each, str) and each.isdigit()):  # the time in a pair of time and line
                yield from _values_at(each, path, holder, depth + 1)
    elif not path:
        yield value, holder
    elif isinstance(value, dict) and path[0] in value:
        yield from _values_at(value[path[0]], path[1:], value, depth + 1)


def _lines_of(payloads: Iterable[_Payload], sample: Sequence[_Payload]) -> Iterator[Line]:
    """A payload is a line, part of a long one, or a whole message whose later lines may have lost their tabs."""
    texts = [value for _, value, _ in sample if isinstance(value, str)]
    keeps_line_ends = sum(text.endswith("\n") for text in texts) > len(texts) / 2
    unended = ""
    for number, value, holder in payloads:
        if not isinstance(value, str):
            continue
        if keeps_line_ends and len(value) > 1000 and not value.endswith("\n"):
            unended += value
            continue
        text, unended, fields = formats.cleaned(unended + value), "", formats.fields_of(holder)
        time, pid = fields.get("time", ""), fields.get("pid", "")
        first, *others = text.removesuffix("\n").split("\n")
        yield number, first + "\n", time, pid
        is_message = bool(others) and formats.LINE.match(first) and not formats.CSVLOG.match(first)
        for line in others:
            lost_tab = is_message and not line.startswith("\t") and not formats.LINE.match(line)
            yield number, "\t" * bool(lost_tab) + line + "\n", time, pid
        for part in ("detail", "context", "statement"):
            if fields.get(part) and fields[part] != value:
                yield number, f"{part.upper()}:  {fields[part]}\n", time, pid


def _rejoined(lines: Iterable[Line]) -> Iterator[Line]:
    unended = ""
    for number, text, time, pid in lines:
        if not (found := _PARTIAL.match(text)):
            yield number, text, time, pid
        elif found[2] == "P":
            unended += text[found.end() :].removesuffix("\n")
        else:
            yield number, unended + text[found.end() :], found[1], pid
            unended = ""


def _oldest_first(lines: Iterator[Line], sample: Sequence[Line]) -> Iterator[Line]:
    return _reversed_if(lines, [_time_in(line[1]) for line in sample])


def _time_in(value: object) -> str:
    found = formats.PREFIX_TIME.search(value[:600]) if isinstance(value, str) else None
    return found[0] if found else ""


def _reversed_if(items: Iterator[T], first_times: Sequence[str]) -> Iterator[T]:
    """Queries of a log service give the newest first, unless they are told otherwise."""
    steps = list(pairwise(filter(None, first_times)))
    back, forward = sum(after < before for before, after in steps), sum(after > before for before, after in steps)
    if back > max(2, 4 * forward):
        yield from reversed(list(items))
    else:
        yield from items
