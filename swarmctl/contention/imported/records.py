"""Lines as records. A bad record costs only its first line, so that a stray quote or brace swallows no others."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from swarmctl.contention.imported.columns import Naming, Record, logfmt_fields
from swarmctl.contention.imported.source import MAX_LINE
from swarmctl.model.errors import InvalidInput

MAX_TITLE_LINES = 50
LINES_AT_ONCE = 256

Records = Iterator[tuple[int, Record]]
"""Each with the number of its first line."""
Reject = Callable[[int, str], None]

_ARRAY = re.compile(r"\s*\[(?=\s*[{\]])")
_OBJECT = re.compile(r'\s*\{\s*(["}]|$)')
# Files that were joined end to end have a byte-order mark in the middle.
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_MYSQL = re.compile(r"\[MY-\d+\]|\bInnoDB\b|\b(?:mysqld|mariadbd)\b|^# Query_time: |^mysql tables in use")
_WHAT_IS_READ = (
    "Give PostgreSQL's own log, or CSV, JSON or logfmt with a record for each attempt, such as: "
    "time=2026-03-02T09:22:01Z key=tasks/done writer=agent-7 event=retry"
)


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    roles: dict[str, list[str]]


def read_records(lines: Iterator[str], naming: Naming, file: str, reject: Reject) -> tuple[Records, bool]:
    """Also tells whether commas in its numbers are decimal ones, as they are between semicolons."""
    head = list(islice(lines, MAX_TITLE_LINES))
    header = find_header(head, naming)
    above = head[: header.line] if "key" in header.roles else head
    if not any(map(str.strip, head)) or _ARRAY.match("".join(head)) or starts_as_json(above):
        return json_records(chain(head, lines), file, reject), False
    if "key" not in header.roles:
        written = [line[:100_000] for line in head if line.strip()]
        if any(map(_MYSQL.search, written)):
            raise InvalidInput(f"{file} looks like MySQL's or MariaDB's log, which can't be read. {_WHAT_IS_READ}")
        if sum(len(logfmt_fields(line)) > 1 for line in written) > len(written) / 2:
            return _logfmt_records(chain(head, lines)), False
        if (
            not all(re.fullmatch(r"[^\x00-\x1f\\{}<>:]{0,60}", name) for name in header.names)
            or not header.names
            or (len(header.names) == 1 and " " in header.names[0])
            or not _is_table(head[header.line :], header)
        ):
            start = written[0].strip()[:60]
            raise InvalidInput(f"{file} is in no format that can be read: it begins {start!r}. {_WHAT_IS_READ}")
    naming.require(header.roles, header.names, file)
    return _csv_records(chain(head[header.line :], lines), header, reject), header.delimiter == ";"


def starts_as_json(lines: Sequence[str]) -> bool:
    return bool(_ARRAY.match("".join(lines))) or any(map(_OBJECT.match, lines))


def _is_table(lines: Sequence[str], header: Header) -> bool:
    """A line of prose may have commas too, but the lines after it don't have as many."""
    rows = [line for line in lines if line.strip()]
    return 2 * sum(line.count(header.delimiter) >= len(header.names) - 1 for line in rows) >= len(rows)


def csv_rows(
    lines: Iterator[str], line: int, delimiter: str, fault: Callable[[list[str]], str | None], reject: Reject
) -> Iterator[tuple[int, list[str]]]:
    """`line` is the number of the first, and `fault` says what is wrong with a row, if anything."""
    taken: list[str] = []
    again: list[str] = []

    def feed() -> Iterator[str]:
        while text := again.pop() if again else next(lines, ""):
            taken.append(text)
            yield text

    csv.field_size_limit(MAX_LINE)
    while True:
        try:
            for row in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                if problem := fault(row):
                    break
                yield line, row
                line += len(taken)
                taken.clear()
            else:
                return
        except csv.Error:
            problem = "its quotes don't pair up"
        reject(line, problem)
        line += 1
        again += taken[:0:-1]
        taken.clear()


def find_header(lines: Sequence[str], naming: Naming) -> Header:
    """The line, and the delimiter, that give the most known columns. Titles above it give none."""
    candidates = [Header(1, ",", [], {})]
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            with suppress(csv.Error):
                cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
                names = [name.strip() for name in cells]
                candidates.append(Header(number, delimiter, names, naming.match(names)))
    return max(candidates, key=lambda each: ("key" in each.roles, len(each.roles), min(len(each.names), 3)))


def _csv_records(lines: Iterator[str], header: Header, reject: Reject) -> Records:
    names, width = header.names, len(header.names)
    needed = max(names.index(found[0]) for role, found in header.roles.items() if role != "duration_ms")
    key = names.index(header.roles["key"][0])
    fields = ["" if name in names[:at] else name for at, name in enumerate(names)]  # of two alike, the first counts

    def fault(row: list[str]) -> str | None:
        misfit = len(row) != width and "".join(row if len(row) <= needed else row[width:]).strip()
        return f"the header has {width} columns, and this has {len(row)}" if misfit else None

    for line, row in csv_rows(lines, header.line + 1, header.delimiter, fault, reject):
        # Files that were joined end to end repeat their header.
        if "".join(row).strip() and (row[key].strip() != names[key] or [cell.strip() for cell in row] != names):
            yield line, dict(zip(fields, row, strict=False))


def _logfmt_records(lines: Iterator[str]) -> Records:
    return ((number, logfmt_fields(line)) for number, line in enumerate(lines, 1) if line.strip())


def json_records(lines: Iterator[str], file: str, reject: Reject) -> Records:
    """Objects one after another, on one line each or on many, or in one array."""
    decode, text, line = json.JSONDecoder().raw_decode, "".join(islice(lines, LINES_AT_ONCE)), 1
    array = _ARRAY.match(text)
    counted, at = 0, array.end() if array else 0
    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", counted, start)
        counted = start
        try:
            record, at = decode(text, start)
        except (ValueError, RecursionError) as error:
            unfinished = getattr(error, "pos", 0) == len(text) and len(text) - start < MAX_LINE
            # Twice as much each time, so that a long record is parsed only a few times.
            if unfinished and (more := "".join(islice(lines, LINES_AT_ONCE + text.count("\n", start)))):
                text, at, counted = text[start:] + more, 0, 0
                continue
            if array and text.startswith("]", start):
                array, at = None, start + 1
                continue
            if array:
                raise InvalidInput(f"{file} starts as a JSON array, but line {line} breaks it.") from None
            if start == len(text):
                return
            record = None
        if type(record) is dict:
            yield line, record
            continue
        if not array:
            at = text.find("\n", start) + 1 or len(text)
        reject(line, f"it is not a JSON object: {text[start : min(at, start + 40)].strip()!r}")
