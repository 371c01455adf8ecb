"""The entries of a PostgreSQL log, whether it was written as stderr, csvlog or jsonlog."""

import re
from collections.abc import Callable, Iterable, Iterator

from swarmctl.contention.imported.columns import Record
from swarmctl.contention.imported.postgres.formats import SEVERITIES, PostgresEntry, fields_of
from swarmctl.contention.imported.postgres.stderr import stderr_entries
from swarmctl.contention.imported.postgres.transports import Line, unwrap
from swarmctl.contention.imported.records import Reject, csv_rows
from swarmctl.model.errors import InvalidInput

_CSV_COLUMNS = 23
"""Since PostgreSQL 9.0. Later versions add theirs at the end."""
_SESSION_ID = re.compile(r"[0-9a-f]{8}\.([0-9a-f]{1,8})")
_ENTRY_FIELDS = ("time", "pid", "severity", "message", "detail", "context", "statement")


def read_entries(
    head: list[str], rest: Iterator[str], file: str, reject: Reject, skip: Callable[[], None]
) -> Iterator[PostgresEntry] | None:
    """None if it is not PostgreSQL's log. `head` then holds every line that was taken from `rest`."""
    if not (log := unwrap(head, rest, file, reject, skip)):
        return None
    if log.format == "fields":
        entries = _from_fields(log.records, reject)
    elif log.format == "csvlog":
        entries = _from_csvlog(log.lines, log.delimiter, reject)
    else:
        entries = stderr_entries(log.lines, reject, skip)
    return _in_english(entries, file)


def _in_english(entries: Iterable[PostgresEntry], file: str) -> Iterator[PostgresEntry]:
    for entry in entries:
        if entry.severity not in SEVERITIES:
            raise InvalidInput(
                f"{file}, line {entry.line}: PostgreSQL wrote {entry.severity[:30]!r}, and only its English messages "
                "can be read. Set lc_messages = 'C', and give the log that follows."
            )
        yield entry


def _from_fields(records: Iterable[tuple[int, Record]], reject: Reject) -> Iterator[PostgresEntry]:
    for line, record in records:
        if "severity" in (fields := fields_of(record)):
            entry = PostgresEntry(line, *[fields.get(name, "") for name in _ENTRY_FIELDS])
            yield from _with_its_pid(entry, fields.get("session_id", ""), reject)
        else:
            reject(line, "it is not an entry of PostgreSQL's jsonlog")


def _from_csvlog(lines: Iterator[Line], delimiter: str, reject: Reject) -> Iterator[PostgresEntry]:
    def fault(row: list[str]) -> str | None:
        return "it is not an entry of PostgreSQL's csvlog" if len(row) < _CSV_COLUMNS and any(row) else None

    for line, row in csv_rows((line[1] for line in lines), 1, delimiter, fault, reject):
        if row and row[0][:1].isdigit():  # an export of the log's table has a header
            entry = PostgresEntry(line, row[0], row[3].strip(), row[11], row[13], row[14], row[18], row[19])
            yield from _with_its_pid(entry, row[5], reject)


def _with_its_pid(entry: PostgresEntry, session_id: str, reject: Reject) -> Iterator[PostgresEntry]:
    """Checks the pid against the session's id, which ends in it and which no spreadsheet reformats as a number."""
    found = _SESSION_ID.fullmatch(session_id)
    pid = str(int(found[1], 16)) if found else entry.session
    if pid == entry.session:
        yield entry
    elif entry.session.isascii() and entry.session.isdigit():
        reject(entry.line, f"its pid is {entry.session[:20]}, but its session's is {pid}")
    else:
        yield entry._replace(session=pid)
