"""One log, as many transports would hand it over. Each must read as the log itself does."""

import csv
import io
import json
from itertools import zip_longest
from typing import NamedTuple

import pytest

from swarmctl.model.errors import InvalidInput

FAILED = "could not serialize access due to concurrent update"


class Logged(NamedTuple):
    second: int
    pid: int
    sql: str

    @property
    def time(self):
        return f"2026-03-02 09:22:{self.second:02}.100 UTC"

    @property
    def iso(self):
        return f"2026-03-02T09:22:{self.second:02}.100Z"

    def messages(self, prefix=None):
        prefix = f"{self.time} [{self.pid}] " if prefix is None else prefix
        return [f"{prefix}ERROR:  {FAILED}", f"{prefix}STATEMENT:  {self.sql}"]

    def lines(self, prefix=None):
        error, statement = self.messages(prefix)
        return [error, *statement.replace("\n", "\n\t").split("\n")]

    def fields(self, *names):
        names = names or ("timestamp", "pid", "error_severity", "message", "statement")
        return dict(zip(names, (self.time, self.pid, "ERROR", FAILED, self.sql), strict=True))

    def csv_lines(self):
        row = [self.time, "app", "app", self.pid, "", f"69a55711.{self.pid:x}", *[""] * 5, "ERROR", "40001", FAILED]
        csv.writer(text := io.StringIO()).writerow([*row, *[""] * 5, self.sql, *[""] * 3])
        return text.getvalue().splitlines()


LOG = [
    Logged(n, 998 + n % 4, f"UPDATE accounts\n   SET total = total + 5\n WHERE id =\n{42 if n % 7 == 3 else 7}")
    for n in range(35)
]


def each_line(wrap, lines=Logged.lines):
    return [wrap(entry, line) for entry in LOG for line in lines(entry)]


def jsonlog(entry):
    return [json.dumps(entry.fields())]


def syslog(entry, start, tab="\t"):
    lines = enumerate(entry.lines(""), 1)
    return [f"{start}[{entry.second + 1}-{n}] {line.replace(chr(9), tab)}" for n, line in lines]


def interleaved(lines_of):
    pairs = (zip_longest(*map(lines_of, LOG[at : at + 2])) for at in range(0, len(LOG), 2))
    return [line for pair in pairs for lines in pair for line in lines if line]


def cri(entry, line):
    parts = [line[:70], line[70:]] if len(line) > 70 else [line]
    return "\n".join(f"{entry.iso} stderr {'F' if part is parts[-1] else 'P'} {part}" for part in parts)


def docker(entry, line):
    line = line.replace("UPDATE", "UPDATE" + " " * 20_000) + "\n"
    parts = [line[at : at + 16_384] for at in range(0, len(line), 16_384)]
    return "\n".join(json.dumps({"log": part, "stream": "stderr", "time": entry.iso}) for part in parts)


def journal(entry, line, pid=1):
    message = list(line.encode()) if "\t" in line else line
    return {"__REALTIME_TIMESTAMP": f"17724433{20 + entry.second}100000", "_PID": str(pid), "MESSAGE": message}


def azure(entry):
    properties = {"processId": entry.pid, "errorLevel": "ERROR", "statement": entry.sql}
    message = entry.messages(f"{entry.time}-69a55711.{entry.pid:x}-")[0]
    return {"time": entry.iso, "category": "PostgreSQLLogs", "properties": properties | {"message": message}}


SHAPES = {
    "compose": each_line(lambda _, line: f"db-1  | {line}"),
    "compose, in colour": each_line(lambda it, line: f"\x1b[36mdb-1  |\x1b[0m {it.iso} {line}"),
    "two servers": interleaved(lambda it: [f"db-{it.second % 2}  | {line}" for line in it.lines()]),
    "journalctl": each_line(lambda it, line: f"Mar 02 09:22:{it.second:02} db postgres[1]: {line.expandtabs()}"),
    "journalctl, full times": each_line(lambda it, line: f"Mon {it.time[:19]} UTC db docker[812]: {line}"),
    "trimmed lines": each_line(lambda it, line: f"{it.iso} db postgres[1]: {line.strip()}"),
    "kubectl": each_line(lambda it, line: f"[pod/pg-0/postgres] {it.iso} {line}"),
    "CRI": each_line(cri),
    "tabs between fields": each_line(lambda it, line: f"EVENTS\t17724433{it.second:02}100\t{line}"),
    "syslog, interleaved": interleaved(lambda it: syslog(it, f"{it.iso} db postgres[{it.pid}]: ", "#011")),
    "RFC 5424": interleaved(lambda it: syslog(it, f"<131>1 {it.iso} db postgres {it.pid} - - ")),
    "a platform's drain": interleaved(lambda it: syslog(it, f"{it.iso} app[postgres.{it.pid}]: [TEAL] ")),
    "json-file": each_line(docker),
    "journald": each_line(journal),
    "journald, from syslog": interleaved(lambda it: [journal(it, line, it.pid) for line in syslog(it, "")]),
    "whole messages": each_line(lambda it, text: {"timestamp": it.iso, "textPayload": text}, Logged.messages),
    "newest first": [json.dumps(each_line(lambda _, text: {"textPayload": text}, Logged.messages)[::-1], indent=2)],
    "newest first, as text": each_line(lambda it, line: f"{it.iso} {{}} {line}")[::-1],
    "CloudWatch": [
        json.dumps(
            {"events": [{"message": "\n".join(it.lines(f"{it.time}:10.0.0.1(5):a@a:[{it.pid}]:"))} for it in LOG]},
            indent=1,
        )
    ],
    "RDS download": [{"LogFileData": "\n".join(each_line(lambda _, line: line)), "Marker": "0"}],
    "Azure": [{"records": [azure(entry) for entry in LOG]}],
    "Loki": [{"data": {"result": [{"stream": {"app": "pg"}, "values": each_line(lambda it, line: ["177", line])}]}}],
    "OpenTelemetry": each_line(
        lambda _, line: {"logRecords": [{"attributes": [{"key": "a"}], "body": {"stringValue": line}}]}
    ),
    "an operator's fields": [
        {"record": it.fields("log_time", "process_id", "error_severity", "message", "query")} for it in LOG
    ],
    "jsonlog behind a prefix": each_line(lambda it, line: f"{it.iso} stdout F {line}", jsonlog),
    "jsonlog in a string": each_line(lambda _, line: {"log": line + "\n"}, jsonlog),
    "csvlog behind a prefix": each_line(lambda _, line: f"db-1  | {line}", Logged.csv_lines),
    "csvlog in a string": each_line(lambda _, line: {"log": line + "\n"}, Logged.csv_lines),
    "three layers": each_line(
        lambda it, line: f"{it.iso} " + json.dumps({"line": json.dumps({"log": f"db | {line}"})})
    ),
}


def text_of(items):
    return "".join((item if isinstance(item, str) else json.dumps(item)) + "\n" for item in items)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_log_reads_the_same_through_any_transport(report_on, shape):
    plain, found = report_on(text_of(each_line(lambda _, line: line))), report_on(text_of(SHAPES[shape]))
    assert [(each.key, each.retries, each.writers) for each in found.contended] == [
        ("accounts(id=7)", 30, 4),
        ("accounts(id=42)", 5, 4),
    ]
    assert (found.period, found.warnings, found.doubts) == (plain.period, plain.warnings, plain.doubts)
    assert found.bad_line_count == found.skipped_lines == 0


@pytest.mark.parametrize(
    ("shape", "other"),
    [("compose", "web-1  | \tat Shop.checkout"), ("compose", "db-1  | cp: no room"), ("journald", {"_PID": "9"})],
)
def test_the_lines_of_other_programs_are_counted_and_change_nothing(report_on, shape, other):
    lines = list(SHAPES[shape])
    lines[10:10] = lines[50:50] = [other]
    found = report_on(text_of(lines))
    assert ([each.retries for each in found.contended], found.skipped_lines) == ([30, 5], 2)
    assert "Left out as not PostgreSQL's: 2 of the lines." in found.warnings


def test_a_line_that_syslog_cut_in_two_is_joined(report_on):
    sql = f"UPDATE accounts SET note = '{'x' * 850}' WHERE id = 1"
    lines = [f"[1-1] ERROR:  {FAILED}", f"[1-2] STATEMENT:  {sql}", "[1-3] 7"]
    [found] = report_on(text_of(f"Mar  2 09:22:00 db postgres[40]: {line}" for line in lines)).contended
    assert found.key == "accounts(id=17)"


def test_an_applications_log_that_quotes_the_server_is_still_the_applications(report_on):
    records = [{"key": "k", "event": "retry", "error": LOG[0].lines()[0]}] * 300
    assert [(each.key, each.retries) for each in report_on(records).contended] == [("k", 300)]


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-02T09:22:00.100000Z 0 [System] [MY-010116] [Server] /usr/sbin/mysqld (mysqld 8.0.36) starting\n",
        "/usr/sbin/mysqld, Version: 8.0.36 (MySQL Community Server - GPL). started with:\n"
        "Tcp port: 3306  Unix socket: /run/mysqld.sock\nTime                 Id Command    Argument\n"
        "# Query_time: 2.1  Lock_time: 2.0 Rows_sent: 0\nUPDATE accounts SET a = 1, b = 2, c = 3 WHERE id = 7;\n",
        "*** (1) TRANSACTION:\nTRANSACTION 421, ACTIVE 3 sec starting index read\nmysql tables in use 1, locked 1\n"
        "LOCK WAIT 3 lock struct(s), heap size 1128, 2 row lock(s)\n",
    ],
    ids=["errors", "slow queries", "deadlocks"],
)
def test_mysqls_log_is_refused_with_what_is_read(report_on, text):
    with pytest.raises(InvalidInput, match=r"MySQL.*PostgreSQL's own log") as refusal:
        report_on(text)
    assert "--column" not in str(refusal.value)
