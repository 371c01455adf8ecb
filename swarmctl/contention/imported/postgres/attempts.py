"""Follows each session through the log, and tells its lock waits, failures and committed writes apart."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from swarmctl.contention.imported.columns import Record
from swarmctl.contention.imported.postgres.evidence import SERIALIZABLE, Evidence
from swarmctl.contention.imported.postgres.formats import PostgresEntry
from swarmctl.contention.imported.postgres.statements import parameters_in, rows_of, without_comments
from swarmctl.contention.imported.records import Records, Reject
from swarmctl.contention.imported.times import Times
from swarmctl.contention.imported.values import MISSING, Unreadable

QUICK_MS = 1.0
"""A log with a statement this quick was not made to hold only slow ones."""
_WAITS_HELD = 16
_LAST_LINES = 100
"""A statement that waited this near the log's end may have finished after it."""

_WAIT = re.compile(
    r"process (\d+) (still waiting for|acquired|detected deadlock while waiting for) "
    r"(\w+ on .*?) after (\d+\.?\d*) ms"
)
_LIKE_A_WAIT = re.compile(r"process .{0,40}(?:still waiting for|acquired) ")
_STATEMENT = re.compile(r"(?:duration: (\d+\.?\d*) ms  )?(statement|(parse|bind|execute) [^:]*): (.*)", re.DOTALL)
_GAVE_UP = ("canceling statement due to lock timeout", "could not obtain lock on ")
_RELATION = re.compile(r'(?:tuple \(\d+,\d+\)[^\n]* in|obtain lock on (?:row in )?) ?relation "([^"]*)"')
_INNER = re.compile(r'^SQL statement "(.*?)"$', re.DOTALL | re.MULTILINE)
_RIVAL = re.compile(r"^Process \d+: ", re.MULTILINE)
_BEGINS = re.compile(r"\s*(?:BEGIN|START)\b", re.IGNORECASE)
_ENDS = re.compile(
    r"(?:^|;)\s*(?:(COMMIT|END|PREPARE(?=\s+TRANSACTION))|ROLLBACK|ABORT)(?:\s+WORK|\s+TRANSACTION(?:\s+'[^']*')?)?"
    r"(?:\s+AND\s+(?:NO\s+CHAIN|(CHAIN)))?[;\s]*$",
    re.IGNORECASE,
)


@dataclass
class _Wait:
    entry: PostgresEntry
    lock: str
    milliseconds: float
    over: bool = False
    parameters: dict[int, str] = field(default_factory=dict)
    is_accounted_for: bool = False
    """The log also has its statement, as one that started, finished or failed."""


@dataclass
class _Session:
    bound: tuple[str, dict[int, str]] = ("", {})
    """The statement that it is running, with its parameters."""
    waits: list[_Wait] = field(default_factory=list)
    """Held back, since a statement's parameters may be logged only once it ends."""
    uncommitted: list[tuple[int, Record]] = field(default_factory=list)
    in_transaction: bool = False


class Sessions:
    """Gives the same records as an application's log would, and notes in `evidence` what only this log can say."""

    def __init__(self, times: Times, evidence: Evidence) -> None:
        self._times, self._seen = times, evidence

    def attempts(self, entries: Iterable[PostgresEntry], reject: Reject) -> Records:
        sessions: defaultdict[str, _Session] = defaultdict(_Session)
        last_line = 0
        for entry in entries:
            last_line = entry.line
            if entry.severity in ("ERROR", "FATAL"):
                yield from self._on_error(entry, sessions.pop(entry.session, _Session()))
            elif wait := _WAIT.match(entry.message):
                name = entry.session or wait[1]
                if name.isdigit() and name != wait[1]:
                    reject(entry.line, f"its pid is {name[:20]}, but it tells of the wait of process {wait[1][:20]}")
                else:
                    yield from self._on_wait(entry._replace(session=name), wait, sessions[name])
            elif _LIKE_A_WAIT.match(entry.message):
                reject(entry.line, "it tells of a lock wait, but its pid, lock or duration is garbled")
            elif statement := _STATEMENT.match(entry.message):
                # Lines that name no session can't be told from another session's.
                session = sessions[entry.session] if entry.session else _Session()
                yield from self._on_statement(entry, statement, session)
                if not session.in_transaction and (statement[1] or not entry.session):
                    yield from _emptied(session.uncommitted)
                if entry.session and not (
                    session.in_transaction or session.uncommitted or session.waits or session.bound[0]
                ):
                    del sessions[entry.session]
        for session in sessions.values():
            for unfinished in session.waits:
                unfinished.is_accounted_for |= abs(last_line - unfinished.entry.line) < _LAST_LINES
            yield from map(self._waited, session.waits)
            yield from () if session.in_transaction else session.uncommitted

    def _on_wait(self, entry: PostgresEntry, found: re.Match[str], session: _Session) -> Records:
        waits = session.waits
        if not waits or waits[-1].over or waits[-1].lock != found[3]:
            waits.append(_Wait(entry, found[3], 0.0, parameters=self._parameters(entry, session)))
        waits[-1].is_accounted_for = session.bound[0] == entry.statement
        waits[-1].milliseconds, waits[-1].over = float(found[4]), found[2] == "acquired"
        if len(waits) > _WAITS_HELD:
            yield self._waited(waits.pop(0))

    def _on_statement(self, entry: PostgresEntry, found: re.Match[str], session: _Session) -> Records:
        """log_statement logs it as it starts, and log_min_duration_statement, with a duration, once it has worked."""
        milliseconds, step, sql = found[1], found[3], found[4]
        self._seen.logs_quick_writes |= bool(milliseconds) and float(milliseconds) < QUICK_MS
        parameters = parameters_in(entry.detail)
        running = not milliseconds or (step == "bind" and self._seen.logs_quick_writes)
        session.bound = (sql, parameters) if running else ("", {})
        if step in ("parse", "bind"):
            return
        unexplained = float(milliseconds or 0)
        for wait in reversed(session.waits):
            if wait.entry.statement != sql or (unexplained := unexplained - wait.milliseconds) < 0:
                break
            wait.parameters = parameters
        for wait in session.waits:
            wait.is_accounted_for |= wait.entry.statement == sql
            yield self._waited(wait)
        session.waits = []
        if not session.in_transaction:
            yield from _emptied(session.uncommitted)
        for row in rows_of(sql, parameters):
            self._seen.versioned |= row.versioned
            self._seen.causes[row.name, row.use] += 1
            if row.written:
                self._seen.logs_quick_writes |= not milliseconds  # log_statement = ddl logs no write
                self._seen.writes_in_transactions[row.name, session.in_transaction] += 1
                session.uncommitted.append(self._record(entry, row.name, "write"))
        bare = without_comments(sql)
        begins, ends = _BEGINS.match(bare), _ENDS.search(bare[-200:])
        if begins:
            self._seen.expect("the end of the transaction before", is_logged=not session.in_transaction)
        if ends and ends[1]:
            session.in_transaction = bool(ends[2])
            yield from _emptied(session.uncommitted) if ends[2] else ()
        elif ends:
            session.uncommitted.clear()
            session.in_transaction = bool(ends[2])
        elif begins:
            session.in_transaction = True

    def _on_error(self, entry: PostgresEntry, session: _Session) -> Records:
        """Whatever the session had not committed is gone."""
        message, waits = entry.message, session.waits
        unended = waits[-1] if waits and not waits[-1].over else None
        parameters = self._parameters(entry, session)
        for wait in waits:
            wait.is_accounted_for |= wait.entry.statement == entry.statement
        if message.startswith("deadlock detected"):
            key = self._key(entry, parameters)
            rivals = {
                row.name for sql in _RIVAL.split(entry.detail)[1:] for row in rows_of(sql, {}) if row.use != "unnamed"
            }
            self._seen.deadlocked_with[key].update(rivals - {key})
            yield self._record(entry, key, "deadlock", waits.pop().milliseconds if unended else None)
        elif message.startswith("could not serialize access due to read/write"):
            # The statement is where the server noticed, and the rows that it read earlier are why.
            self._seen.causes[SERIALIZABLE, "serializable"] += 1
            self._seen.failed_commits += bool(_ENDS.match(without_comments(entry.statement)))
            yield self._record(entry, SERIALIZABLE, "retry")
        elif message.startswith("could not serialize access"):
            key = self._key(entry, parameters)
            self._seen.failures_in_transactions[key, session.in_transaction] += 1
            yield self._record(entry, key, "retry")
        elif message.startswith(_GAVE_UP) and not unended:
            yield self._record(entry, self._key(entry, parameters), "wait")
        yield from map(self._waited, waits)

    def _waited(self, wait: _Wait) -> tuple[int, Record]:
        if wait.over and any(row.written for row in rows_of(wait.entry.statement, {})):
            self._seen.expect("a statement that waited", wait.is_accounted_for)
        target = wait.lock.partition(" on ")[2]
        if target.startswith(("transaction", "tuple", "speculative")):
            key = self._key(wait.entry, wait.parameters)
        else:
            key = target
            self._seen.causes[key, "advisory" if target.startswith("advisory") else "table"] += 1
        return self._record(wait.entry, key, "wait", wait.milliseconds)

    def _parameters(self, entry: PostgresEntry, session: _Session) -> dict[int, str]:
        return parameters_in(entry.context) or (session.bound[1] if session.bound[0] == entry.statement else {})

    def _key(self, entry: PostgresEntry, parameters: dict[int, str]) -> str:
        # A function, a trigger or a foreign key runs statements of its own, which the outer parameters don't belong to.
        inner = _INNER.search(entry.context)
        rows = rows_of(inner[1], {}) if inner else rows_of(entry.statement, parameters)
        relation = _RELATION.search(entry.context + entry.message)
        if relation and len(rows) > 1:
            rows = [row for row in rows if row.name.partition("(")[0].rpartition(".")[2] == relation[1]]
        if len({row.name for row in rows}) == 1:
            key, use = rows[-1][:2]
            self._seen.versioned |= rows[-1].versioned
        else:
            key, use = f"{relation[1]}(?)" if relation else "unknown rows", "unnamed"
        self._seen.causes[key, use] += 1
        return key

    def _record(
        self, entry: PostgresEntry, key: str, event: str, milliseconds: float | None = None
    ) -> tuple[int, Record]:
        self._seen.events[event] += 1
        try:
            time = self._times.read(entry.time)
        except Unreadable as error:
            time, self._seen.time_problem = MISSING, f"The time {entry.time!r:.40} {error}"
        known = None if time == MISSING else time
        return entry.line, {
            "key": key,
            "event": event,
            "time": known,
            "writer": entry.session,
            "duration_ms": milliseconds,
        }


def _emptied(records: list[tuple[int, Record]]) -> Iterator[tuple[int, Record]]:
    yield from records
    records.clear()
