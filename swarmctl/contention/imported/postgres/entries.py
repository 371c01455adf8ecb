"""The entries of a PostgreSQL log, whether it was written as stderr, csvlog or jsonlog."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from swarmctl.contention.imported.records import Reject, csv_rows, json_records
from swarmctl.model.errors import InvalidInput

_SEVERITIES = {"DEBUG", "INFO", "NOTICE", "WARNING", "ERROR", "LOG", "FATAL", "PANIC"}
_PARTS = {"DETAIL", "HINT", "QUERY", "CONTEXT", "LOCATION", "STATEMENT", "BACKTRACE"}

_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?(?: (?:[A-Z]{3,5}|[+-]\d{2,4})(?![\w@]))?"
# A time, and further on a session's id. A spreadsheet may have saved it with quotes and another delimiter.
_CSVLOG = re.compile(rf'"?{_TIME}"?([,;\t]).*?\1 ?"?[0-9a-f]{{8}}\.[0-9a-f]+"?\1')
_JSONLOG = re.compile(r'\s*(?:\[?\{.*)?"error_severity":')
_CSV_COLUMNS = 23
"""Since PostgreSQL 9.0. Later versions add theirs at the end."""
# Whatever log_line_prefix is, a word in capitals, a colon and two spaces end it. The verbose form adds an SQLSTATE.
_LINE = re.compile(r"(.{0,600}?)(?<![A-Z])([^\W\d_a-z]{3,}):  (?:[0-9][0-9A-Z]{4}: )?(.*)", re.DOTALL)
_PREFIX_TIME = re.compile(_TIME + r"|\b\d{10}\.\d{3}\b")
_PREFIX_SESSION = re.compile(r"\[(\d+)[]:-]|\b(?:pid|process)[=: ](\d+)|\b([0-9a-f]{8}\.[0-9a-f]+)\b", re.IGNORECASE)
_SESSION_ID = re.compile(r"[0-9a-f]{8}\.([0-9a-f]{1,8})")


class Entry(NamedTuple):
    line: int
    time: str
    session: str
    """A process id, or empty if the log gives none."""
    severity: str
    message: str
    detail: str
    context: str
    statement: str


def read_entries(head: Sequence[str], lines: Iterator[str], file: str, reject: Reject) -> Iterator[Entry] | None:
    """None if `head`, the first of `lines`, is not PostgreSQL's."""
    starts, lines = [_spaced(line[:2000]) for line in head], map(_spaced, lines)
    if any(map(_JSONLOG.match, starts[:30])):
        entries = _jsonlog(lines, file, reject)
    elif row := next(filter(None, map(_CSVLOG.match, starts)), None):
        entries = _csvlog(lines, row[1], reject)
    elif any((found := _LINE.match(line)) and found[2] in _SEVERITIES and '"' not in found[1] for line in starts):
        entries = _stderr(lines, reject)
    else:
        return None
    return _in_english(entries, file)


def _spaced(text: str) -> str:
    """A log that was copied from a web page has no-break spaces."""
    return text.replace("\xa0", " ")


def _in_english(entries: Iterable[Entry], file: str) -> Iterator[Entry]:
    for entry in entries:
        if entry.severity not in _SEVERITIES:
            raise InvalidInput(
                f"{file}, line {entry.line}: PostgreSQL wrote {entry.severity[:30]!r}, and only its English messages "
                "can be read. Set lc_messages = 'C', and give the log that follows."
            )
        yield entry


def _jsonlog(lines: Iterator[str], file: str, reject: Reject) -> Iterator[Entry]:
    names = ("timestamp", "pid", "error_severity", "message", "detail", "context", "statement")
    for line, record in json_records(lines, file, reject):
        if "error_severity" in record:
            entry = Entry(line, *(_spaced(str(record.get(name, ""))) for name in names))
            yield from _with_its_pid(entry, str(record.get("session_id")), reject)
        else:
            reject(line, "it is not an entry of PostgreSQL's jsonlog")


def _csvlog(lines: Iterator[str], delimiter: str, reject: Reject) -> Iterator[Entry]:
    def fault(row: list[str]) -> str | None:
        return "it is not an entry of PostgreSQL's csvlog" if len(row) < _CSV_COLUMNS and any(row) else None

    for line, row in csv_rows(lines, 1, delimiter, fault, reject):
        if row and row[0][:1].isdigit():  # an export of the log's table has a header
            entry = Entry(line, row[0], row[3].strip(), row[11], row[13], row[14], row[18], row[19])
            yield from _with_its_pid(entry, row[5], reject)


def _with_its_pid(entry: Entry, session_id: str, reject: Reject) -> Iterator[Entry]:
    """A session's id ends in its pid, and no spreadsheet takes that for a number."""
    found = _SESSION_ID.fullmatch(session_id)
    pid = str(int(found[1], 16)) if found else entry.session
    if pid == entry.session:
        yield entry
    elif entry.session.isascii() and entry.session.isdigit():
        reject(entry.line, f"its pid is {entry.session[:20]}, but its session's is {pid}")
    else:
        yield entry._replace(session=pid)


def _stderr(lines: Iterator[str], reject: Reject) -> Iterator[Entry]:
    """A server writes all lines of an entry at once. Lines of other programs, such as archive_command, are passed."""
    first, prefix, severity, part, mixed = 0, "", "", "", False
    parts: defaultdict[str, list[str]] = defaultdict(list)

    def entry() -> Iterator[Entry]:
        if severity and mixed:
            reject(first, "the lines of its entry have different pids")
        elif severity:
            texts = ("".join(parts[name]).rstrip() for name in (severity, "DETAIL", "CONTEXT", "STATEMENT"))
            yield Entry(first, *_time_and_session(prefix), severity, *texts)

    for number, line in enumerate(lines, 1):
        if line.startswith("\t"):
            parts[part].append(line[1:])
        elif (found := _LINE.match(line)) and (found[1] or found[2] in _SEVERITIES | _PARTS or not prefix):
            part = found[2]
            if part not in _PARTS:
                yield from entry()
                first, prefix, severity, mixed = number, found[1], part, False
                parts.clear()
            elif found[1] not in ("", prefix):
                mixed |= _time_and_session(found[1])[1] != _time_and_session(prefix)[1]
            parts[part].append(found[3])
    yield from entry()


def _time_and_session(prefix: str) -> tuple[str, str]:
    time = _PREFIX_TIME.search(prefix)
    session = _PREFIX_SESSION.search(prefix, time.end() if time else 0) or _PREFIX_SESSION.search(prefix)
    return time[0] if time else "", "".join(session.groups("")) if session else ""
