"""Entries from the lines of stderr or syslog, whatever stands at the start of each.

An entry is a line with a severity, then lines for its parts, such as STATEMENT. Text of several lines goes on after a
tab. A transport repeats its prefix on those lines too, so they start like the entry's own line but for the numbers.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from os.path import commonprefix

from swarmctl.contention.imported.postgres.formats import LINE, PARTS, PREFIX_TIME, SEVERITIES, PostgresEntry
from swarmctl.contention.imported.postgres.transports import Line
from swarmctl.contention.imported.records import Reject

_OPEN_ENTRIES = 32
"""syslog interleaves the lines of sessions, and a collector those of servers. Each can go back this many entries."""

_SESSION = re.compile(
    r"\bpostgres[ .](\d+)[] ]|\[(\d+)[]:-]|\b(?:pid|process)[=: ]\"?(\d+)|\b([0-9a-f]{8}\.[0-9a-f]+)\b", re.IGNORECASE
)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_TOKEN = re.compile(r"[0-9a-f]*\d[0-9a-f]*|.", re.DOTALL)
_CLOCK = re.compile(r"\d\d:\d\d:\d\d(?:\.\d+)?|\d{10,}(?:\.\d+)?")
_SYSLOG_NUMBER = re.compile(r"(\[\d+-)\d+\] ")
"""PostgreSQL numbers what it sends to syslog: [entry-line]."""
_TAB = re.compile(r"\t|#011|\^I|\\t|\\x09|\\011| +")
"""As it is, as syslog daemons escape it, or as a terminal shows it."""
_SQL_CLAUSE = re.compile(r"(?:SET|WHERE|AND|OR|FROM|JOIN|ON|USING|WHEN|VALUES|UPDATE|SELECT|ORDER|LIMIT|FOR)\b")


@dataclass(slots=True)
class _OpenEntry:
    line: Line
    prefix: str
    severity: str
    parts: dict[str, list[str]]
    text: list[str]
    """Of the part that came last."""
    has_other_pids: bool = False
    has_lost_tabs: bool = False


def stderr_entries(lines: Iterable[Line], reject: Reject, skip: Callable[[], None]) -> Iterator[PostgresEntry]:
    """`skip` is told of each line of another program, such as archive_command or another container."""
    entries: deque[_OpenEntry] = deque()
    for line in lines:
        text = line[1]
        if text.startswith("\t") and entries:
            _entry_of_pid(entries, line[3]).text.append(text[1:])
            continue
        found = LINE.match(text) if ":  " in text else None
        is_known = found is not None and (found[2] in SEVERITIES or found[2] in PARTS)
        is_plain = found is not None and is_known and "\t" not in found[1] and "#011" not in found[1]
        if not is_plain and _continue(entries, line):
            continue
        # A severity in another language is let through to be refused, if it follows a server's prefix.
        if not found or not (is_known or _is_translated(found)):
            if text.strip():
                skip()
        elif found[2] not in PARTS:
            entries.append(_OpenEntry(line, found[1], found[2], {found[2]: (first := [found[3]])}, first))
            if len(entries) > _OPEN_ENTRIES:
                yield from _closed(entries.popleft(), reject)
        elif entries:
            entry = _entry_of_part(entries, found[1], line[3])
            entry.text = entry.parts.setdefault(found[2], [])
            entry.text.append(found[3])
        else:
            skip()
    for entry in entries:
        yield from _closed(entry, reject)


def _is_translated(found: re.Match[str]) -> bool:
    return all(_time_and_session(found[1])) and len(found[1].rpartition("]")[2].split()) <= 1


def _closed(entry: _OpenEntry, reject: Reject) -> Iterator[PostgresEntry]:
    number, _, outer_time, outer_pid = entry.line
    if entry.has_other_pids:
        reject(number, "the lines of its entry have different pids")
        return
    time, session = _time_and_session(entry.prefix)
    if outer_pid and not time and _SYSLOG_NUMBER.match(entry.prefix):
        session = outer_pid
    parts = entry.parts
    texts = [
        "".join(parts[name]).rstrip() if name in parts else ""
        for name in (entry.severity, "DETAIL", "CONTEXT", "STATEMENT")
    ]
    yield PostgresEntry(number, time or outer_time, session or outer_pid, entry.severity, *texts)


def _entry_of_pid(entries: deque[_OpenEntry], outer_pid: str) -> _OpenEntry:
    if outer_pid == entries[-1].line[3]:
        return entries[-1]
    return next((entry for entry in reversed(entries) if entry.line[3] == outer_pid), entries[-1])


def _entry_of_part(entries: deque[_OpenEntry], prefix: str, outer_pid: str) -> _OpenEntry:
    newest = _entry_of_pid(entries, outer_pid)
    if prefix in ("", newest.prefix):
        return newest
    source, session = _source(prefix), _time_and_session(prefix)[1]
    same_source = (each for each in reversed(entries) if each.line[3] == outer_pid and _source(each.prefix) == source)
    entry = next(same_source, newest)
    entry.has_other_pids |= _time_and_session(entry.prefix)[1] != session
    return entry


def _continue(entries: deque[_OpenEntry], line: Line) -> bool:
    """Add the line to the text that it continues, if it is such a line."""
    if not entries:
        return False
    text, entry = line[1], _entry_of_pid(entries, line[3])
    end = _end_of_shared_prefix(text, entry.prefix)
    if end and not entry.prefix.startswith(text[:end]):
        start = _SYSLOG_NUMBER.sub(r"\1", _CLOCK.sub("", text[:end]))
        ours = (it for it in reversed(entries) if it.line[3] == line[3] and _CLOCK.sub("", it.prefix).startswith(start))
        entry = next(ours, entry)
    prefix, rest = text[:end], text[end:]
    if end < len(_before_own_prefix(entry.prefix).rstrip()) // 2:
        return False  # another program's line, which the transport labelled otherwise
    if tab := _TAB.match(rest):
        entry.text.append(rest[tab.end() :] if tab[0].strip(" ") else rest)
    elif LINE.match(text):
        return False
    elif (numbered := _SYSLOG_NUMBER.search(prefix)) and numbered.end() == end and len(entry.text[-1]) > 400:
        entry.text[-1] = entry.text[-1].removesuffix("\n") + rest  # syslog's limit cut one long line in two
    elif entry.has_lost_tabs or (_SQL_CLAUSE.match(rest) and not entry.text[-1].rstrip().endswith(";")):
        entry.has_lost_tabs = True  # the transport trims each line
        entry.text.append(rest)
    else:
        return False
    return True


def _end_of_shared_prefix(text: str, prefix: str) -> int:
    """How far the line starts as `prefix` does, if any number may stand for another."""
    start = len(commonprefix([text, prefix]))  # noqa: RUF071 - these are no paths
    while start and text[start - 1].isalnum():  # a number may differ in its middle
        start -= 1
    end = start
    for ours, theirs in zip(_TOKEN.finditer(text, start), _TOKEN.finditer(prefix, start), strict=False):
        if ours[0] != theirs[0] and not (_is_number(ours[0]) and _is_number(theirs[0])):
            break
        end = ours.end()
    while end and text[end - 1].isalnum():  # and no word is split
        end -= 1
    return end


def _is_number(token: str) -> bool:
    return len(token) > 1 or token.isdigit()


def _before_own_prefix(prefix: str) -> str:
    """The part that a transport added, as far as that can be told."""
    if numbered := _SYSLOG_NUMBER.search(prefix):
        before = prefix[: numbered.start()]
        if not PREFIX_TIME.search(before):
            return before + numbered[1]
    times = list(PREFIX_TIME.finditer(prefix))
    return prefix[: times[-1].start()] if times else ""


def _source(prefix: str) -> str:
    """What the lines of one entry have in common, and those that are interleaved with them don't."""
    return _CLOCK.sub("", _before_own_prefix(prefix)).strip()


def _time_and_session(prefix: str) -> tuple[str, str]:
    """PostgreSQL's own come last, after any that a transport added."""
    time = PREFIX_TIME.search(prefix)
    if not time:
        outer, session = _ISO_TIME.search(prefix), _SESSION.search(prefix)
        return outer[0] if outer else "", "".join(session.groups("")) if session else ""
    if (later := PREFIX_TIME.search(prefix, time.end())) and (session := _SESSION.search(prefix, later.end())):
        return later[0], "".join(session.groups(""))
    session = _SESSION.search(prefix, time.end()) or _SESSION.search(prefix)
    return time[0], "".join(session.groups("")) if session else ""
