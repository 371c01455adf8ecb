"""Collisions staged one at a time on a real server, and found again in its log."""

import re
from contextlib import ExitStack

import pytest

from swarmctl.contention.imported.report import report_on_files
from swarmctl.model.errors import InvalidInput
from tests.contention.postgres_server import PREFIX
from tests.support.waiting import wait_for

WAITS = {"log_lock_waits": "on", "deadlock_timeout": "10ms"}
ADD = "UPDATE counters SET n = n + 1 WHERE id = {};"
REPEATABLE = "BEGIN ISOLATION LEVEL REPEATABLE READ;"


class Stage:
    def __init__(self, postgres, stack):
        self.postgres, self._stack = postgres, stack

    def session(self, **settings):
        """A function that sends a statement and, unless it is meant to block, waits for its end."""
        psql = self._stack.enter_context(self.postgres.start("psql", "-XAtq", **settings))
        self._stack.callback(psql.kill)

        def send(sql="", blocks=False):
            psql.stdin.write(f"{sql}\n" if blocks else f"{sql}\n\\echo ended\n")
            psql.stdin.flush()
            while not blocks and psql.stdout.readline() not in ("ended\n", ""):
                pass

        return send

    def await_waiter(self):
        self.waiters = getattr(self, "waiters", 0) + 1
        wait_for(lambda: self.postgres.unread("stderr").count(b"still waiting") >= self.waiters, "a wait in the log")

    def clash_with_parameters(self, row, begin, **settings):
        """A prepared update waits for a rival, which then commits."""
        rival = self.session()
        rival("BEGIN;" + ADD.format(row))
        arguments = ("-n", "-t1", "-Mprepared", f"-Drow={row}", "-f-")
        with self.postgres.start("pgbench", *arguments, **WAITS, **settings) as client:
            client.stdin.write(f"{begin}\n{ADD.format(':row')}\n{'COMMIT;' if begin else ''}\n")
            client.stdin.close()
            try:
                self.await_waiter()
            finally:
                rival("COMMIT;")
            client.stdout.read()


@pytest.fixture
def stage(postgres):
    postgres.psql(
        "DROP TABLE IF EXISTS counters; CREATE TABLE counters (id int PRIMARY KEY, n int);"
        "INSERT INTO counters SELECT generate_series(1, 50), 0;"
    )
    postgres.take_logs()
    with ExitStack() as stack:
        yield Stage(postgres, stack)


@pytest.fixture
def report(postgres, report_on):
    """On what was just logged, which must read alike in every format."""

    def report():
        first, *others = (report_on(log) for log in postgres.take_logs().values())
        for other in others:
            assert (counts(other), other.bad_line_count, other.doubts) == (counts(first), 0, first.doubts)
        return first

    return report


def counts(report):
    names = ("writes", "retries", "waits", "deadlocks")
    return {found.key: {name: n for name in names if (n := getattr(found, name))} for found in report.contended}


@pytest.mark.parametrize(
    ("settings", "begin", "expected"),
    [
        ({}, REPEATABLE, {"counters(id=?)": {"retries": 1, "waits": 1}}),
        ({"log_parameter_max_length_on_error": 64}, REPEATABLE, {"counters(id=7)": {"retries": 1, "waits": 1}}),
        ({"log_min_duration_statement": 0}, REPEATABLE, {"counters(id=7)": {"retries": 1, "waits": 1}}),
        ({"log_min_duration_statement": 0}, "BEGIN;", {"counters(id=7)": {"writes": 1, "waits": 1}}),
        ({"log_min_duration_statement": 9}, "", {"counters(id=7)": {"writes": 1, "waits": 1}}),
        ({"log_statement": "all"}, REPEATABLE, {"counters(id=7)": {"retries": 1, "waits": 1}}),
        (
            {"log_statement": "mod", "log_error_verbosity": "verbose"},
            "BEGIN;",
            {"counters(id=7)": {"writes": 1, "waits": 1}},
        ),
    ],
    ids=["defaults", "on error", "every duration", "a success", "only slow ones", "every statement", "verbose"],
)
def test_a_row_is_named_from_whichever_parameters_are_logged(stage, report, settings, begin, expected):
    stage.clash_with_parameters(7, begin, **settings)
    found = report()
    assert counts(found) == expected
    assert (found.contended[0].collisions_per_write is None) == bool(found.doubts)
    assert found.contended[0].lost_seconds >= 0.01
    assert ("log_parameter_max_length_on_error" in found.contended[0].reason) == (not settings)


@pytest.mark.parametrize(
    "prefix",
    [
        "%m [%p] %q%u@%d ",
        "%t:%r:%u@%d:[%p]:",
        "%t [%p]: [%l-1] user=%u,db=%d,app=%a,client=%h ",
        "%t-%c-",
        "%n pid=%p ",
    ],
    ids=["debian", "rds", "pgbadger", "azure", "epoch"],
)
def test_the_common_prefixes(stage, postgres, report, prefix):
    postgres.use_prefix(prefix)
    try:
        stage.clash_with_parameters(7, REPEATABLE, log_min_duration_statement=0)
        found = report()
    finally:
        postgres.use_prefix(PREFIX)
    assert counts(found) == {"counters(id=7)": {"retries": 1, "waits": 1}}
    assert found.period and found.contended[0].writers == 1


def figures(report):
    return [
        (each.key, each.writes, each.retries, each.waits, each.writers, each.lost_seconds) for each in report.contended
    ]


def test_no_break_spaces_change_nothing_and_an_altered_pid_is_never_believed(stage, postgres, report_on):
    stage.clash_with_parameters(7, REPEATABLE, log_min_duration_statement=0)
    for form, log in postgres.take_logs().items():
        text = log.decode()
        clean = figures(report_on(text))
        for space in ("\xa0", "\\u00a0")[: 1 + (form == "jsonlog")]:
            found = report_on(text.replace(" ", space))
            assert (figures(found), found.bad_line_count) == (clean, 0)

        # An entry of one line in stderr has its pid only once, so these are the entries of the wait and the error.
        pid = re.search(r"process (\d+) still", text)[1]
        pattern = rf'(?:\[|process |"pid":|",)({pid})\b(?=.*(still waiting|acquired|serialize|STATEMENT))'
        places = [found.span(1) for found in re.finditer(pattern, text)]
        assert len(places) >= 5
        for start, end in places:
            for other in (str(int(pid) + 1), "#N/A"):
                quoted = f'"{other}"' if text.endswith('"pid":', 0, start) else other
                found = report_on(text[:start] + quoted + text[end:])
                assert found.bad_line_count or figures(found) == clean, (form, start, other)


def fail_repeatedly(stage, statement, **settings):
    loser, winner = stage.session(**settings), stage.session(**settings)
    for _ in range(12):
        loser(REPEATABLE + ADD.format(1))
        winner(statement)
        loser(statement + "ROLLBACK;")


def test_a_row_that_is_only_added_to_gets_shards_and_rolled_back_writes_do_not_count(stage, report):
    fail_repeatedly(
        stage, "UPDATE counters\n  SET n = n + 1 -- it's hot\n  WHERE id = 7;", log_min_duration_statement=0
    )
    found = report()
    assert (counts(found), found.writes) == ({"counters(id=7)": {"writes": 12, "retries": 12}}, 12)
    assert (found.contended[0].advice, list(found.contended[0].sql)) == ("shard", ["postgresql"])
    assert found.contended[0].predictions
    assert (found.exceeds(0.5), found.exceeds(1)) == (True, False)


def test_a_budget_gets_no_shards_and_a_log_without_successes_passes_no_check(stage, report):
    fail_repeatedly(stage, "UPDATE counters SET n = n - 1 WHERE id = 7 AND n > -100;")
    found = report()
    assert (counts(found), found.contended[0].advice) == ({"counters(id=7)": {"retries": 12}}, "none")
    with pytest.raises(InvalidInput, match="log_min_duration_statement"):
        found.exceeds(0.2)


def test_a_deadlock_is_no_wait_and_its_cure_is_the_order_of_locks(stage, report):
    first, second = stage.session(**WAITS), stage.session(**WAITS)
    first("BEGIN;" + ADD.format(7))
    second("BEGIN;" + ADD.format(42))
    first(ADD.format(42), blocks=True)
    stage.await_waiter()
    second(ADD.format(7))
    first("COMMIT;")
    found = report()
    assert counts(found) == {"counters(id=7)": {"deadlocks": 1}, "counters(id=42)": {"waits": 1}}
    [victim] = (each for each in found.contended if each.deadlocks)
    assert (victim.advice, victim.sql) == ("lock-order", None)
    assert "counters(id=42)" in victim.reason


def test_read_write_dependencies_are_blamed_on_no_row(stage, report):
    sessions = stage.session(), stage.session()
    for row, session in enumerate(sessions, 1):
        session("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT sum(n) FROM counters;" + ADD.format(row))
    for session in sessions:
        session("COMMIT;")
    [found] = report().contended
    assert (found.key, found.retries, found.advice) == ("serializable transactions", 1, "narrow-reads")
    assert "1 of them at commit" in found.reason


def test_waits_that_give_up_and_waits_for_a_whole_table(stage, report):
    holder, waiter = stage.session(), stage.session(**WAITS)
    holder("BEGIN;" + ADD.format(7))
    waiter("SELECT n FROM counters WHERE id = 7 FOR UPDATE NOWAIT;")
    waiter("ALTER TABLE counters ADD note text;", blocks=True)
    stage.await_waiter()
    holder("COMMIT;")
    waiter()
    row, table = sorted(report().contended, key=lambda found: found.key)
    assert (row.key, row.waits, table.waits) == ("counters(id=7)", 1, 1)
    assert "whole table" in table.reason


def test_a_log_in_another_language_is_refused_and_not_called_clear(report_on):
    start = "2026-03-02 09:22:01.679 CET [41] "
    with pytest.raises(InvalidInput, match=r"line 2.*lc_messages"):
        report_on(f"{start}LOG:  Checkpoint beginnt\n{start}FEHLER:  Verklemmung entdeckt\n")


def test_a_zone_with_two_meanings_costs_only_the_times(report_on):
    start = "2026-03-02 09:22:01.679 CST [41] "
    found = report_on(f"{start}ERROR:  deadlock detected\n{start}STATEMENT:  {ADD.format(7)}\n")
    assert (counts(found), found.period) == ({"counters(id=7)": {"deadlocks": 1}}, None)
    assert any("--timezone" in warning for warning in found.warnings)


def test_an_applications_log_beside_it_keeps_its_own_rates(tmp_path):
    (tmp_path / "server").write_text(f"ERROR:  deadlock detected\nSTATEMENT:  {ADD.format(7)}\n")
    (tmp_path / "app").write_text("key,event\n" + "k,write\nk,retry\n" * 10)
    report = report_on_files([str(tmp_path / "server"), str(tmp_path / "app")])
    assert {each.key: each.collisions_per_write for each in report.contended} == {"k": 1, "counters(id=7)": None}
