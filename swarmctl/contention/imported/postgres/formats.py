"""How each of PostgreSQL's formats looks: stderr, csvlog, and an object of fields such as jsonlog's."""

import re
from functools import lru_cache
from typing import NamedTuple

from swarmctl.contention.imported.columns import Record, plain

SEVERITIES = frozenset({"DEBUG", "INFO", "NOTICE", "WARNING", "ERROR", "LOG", "FATAL", "PANIC"})
PARTS = frozenset({"DETAIL", "HINT", "QUERY", "CONTEXT", "LOCATION", "STATEMENT", "BACKTRACE"})
"""What follows an entry's message in stderr, each on a line of its own."""

_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?(?: (?:[A-Z]{3,5}|[+-]\d{2,4})(?![\w@]))?"
PREFIX_TIME = re.compile(_TIME + r"|\b\d{10}\.\d{3}\b")
# A time, and further on a session's id. A spreadsheet may have saved it with quotes and another delimiter.
CSVLOG = re.compile(rf'"?{_TIME}"?([,;\t]).*?\1 ?"?[0-9a-f]{{8}}\.[0-9a-f]+"?\1')
# Whatever log_line_prefix is, a word in capitals, a colon and two spaces end it. The verbose form adds an SQLSTATE.
LINE = re.compile(r"(.{0,600}?)(?<![A-Z])([^\W\d_a-z]{3,}):  (?:[0-9][0-9A-Z]{4}: )?(.*)", re.DOTALL)

_COLOUR = re.compile(r"\x1b\[[\d;]*m")

_FIELDS = {
    "time": ("logtime", "timestamp", "realtimetimestamp", "time", "timegenerated"),
    "pid": ("processid", "syslogpid", "pid"),
    "session_id": ("sessionid",),
    "severity": ("errorseverity", "errorlevel"),
    "message": ("message",),
    "detail": ("detail",),
    "context": ("context",),
    "statement": ("statement", "query"),
}
"""jsonlog's names, csvlog's, and those of the services that parse either; without case or punctuation, best first."""


class PostgresEntry(NamedTuple):
    line: int
    time: str
    session: str
    """A process id, or empty if the log gives none."""
    severity: str
    message: str
    detail: str
    context: str
    statement: str


def cleaned(text: str) -> str:
    """A log that was copied from a web page has no-break spaces, and one from a terminal has colours."""
    return (_COLOUR.sub("", text) if "\x1b" in text else text).replace("\xa0", " ")


def is_stderr(line: str) -> bool:
    """An unpaired quote before the severity means that the line is held in a string of some other format."""
    found = LINE.match(line)
    return bool(found and found[2] in SEVERITIES and not found[1].count('"') % 2 and '{"' not in found[1])


def is_entry(record: Record) -> bool:
    """A service may split off some fields and leave the message as a line of stderr. That is read as text."""
    fields = fields_of(record)
    return "severity" in fields and "message" in fields and not is_stderr(fields["message"])


def fields_of(record: Record) -> dict[str, str]:
    names = _names_of_fields(tuple(record))
    return {field: cleaned(str(value)) for field, name in names if isinstance(value := record[name], str | int | float)}


@lru_cache(maxsize=256)
def _names_of_fields(names: tuple[str, ...]) -> list[tuple[str, str]]:
    plainly = {plain(name): name for name in names}
    found = {field: [plainly[each] for each in known if each in plainly] for field, known in _FIELDS.items()}
    return [(field, its[0]) for field, its in found.items() if its]
