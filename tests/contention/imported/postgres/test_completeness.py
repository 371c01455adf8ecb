"""Rates need every successful write. A log that has only some must not pass for one that has all."""

import random

import pytest

ADD = "UPDATE counters SET n = n + 1 WHERE id = 7"


def log_of(entries):
    return "".join(f"2026-03-02 09:22:00.100 UTC [{pid}] {text}\n" for pid, text in entries)


def workload(is_logged, commit="COMMIT", fails=False):
    """1,000 transactions on one row. Every 33rd waits for a lock, or fails."""
    for number in range(1000):
        pid, collides = 100 + number % 4, number % 33 == 0
        for sql in ("BEGIN", ADD, commit):
            milliseconds = 0.1
            if collides and sql == ADD and fails:
                yield from [
                    (pid, "ERROR:  could not serialize access due to concurrent update"),
                    (pid, f"STATEMENT:  {sql}"),
                ]
                break
            if collides and sql == ADD:
                milliseconds = 20.5
                yield pid, f"LOG:  process {pid} acquired ShareLock on transaction {number} after 20.000 ms"
                yield pid, f"STATEMENT:  {sql}"
            if is_logged(number, milliseconds):
                yield pid, f"LOG:  duration: {milliseconds} ms  statement: {sql}"


CHANCE = random.Random(1)
PARTIAL = {
    "slow statements, and one DDL": [(9, "LOG:  statement: CREATE INDEX ON t (a)"), *workload(lambda _, ms: ms > 10)],
    "sampled statements": list(workload(lambda *_: CHANCE.random() < 0.1)),
    "slow statements, and a sample of the rest": list(workload(lambda _, ms: ms > 10 or CHANCE.random() < 0.1)),
    "sampled transactions": list(workload(lambda number, _: number % 10 == 1)),
    "sampled transactions, and failures": list(workload(lambda number, _: number % 10 == 1, fails=True)),
}


@pytest.mark.parametrize("case", PARTIAL)
def test_a_partial_log_says_that_it_cannot_tell(report_on, case):
    report = report_on(log_of(PARTIAL[case]))
    [found] = report.contended
    assert (found.advice, found.status, found.collisions_per_write, found.sql) == ("none", "unknown", None, None)
    assert "log_min_duration_statement = 0" in report.doubts[0]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "commit", ["COMMIT", "COMMIT /*application='Shop'*/", f"/* {'x' * 300} */ END; -- it's done", "COMMIT AND NO CHAIN"]
)
def test_a_whole_log_gives_the_rate_however_it_spells_a_commit(report_on, commit, fails):
    report = report_on(log_of(workload(lambda *_: True, commit, fails)))
    [found] = report.contended
    assert (found.writes, found.status, report.doubts) == (1000 - 31 * fails, "fine", [])
    assert found.collisions_per_write == pytest.approx(0.03, abs=0.005)
