from datetime import datetime

import pytest

from swarmctl.contention.imported import history
from tests.contention.workload import attempts, retries_per_write

RECORDS = attempts()


def predicted(found):
    return {each.shards: each.retries_per_write for each in found.predictions}


def without(*names):
    return [{name: value for name, value in record.items() if name not in names} for record in RECORDS]


@pytest.mark.parametrize("sampled", [False, True])
def test_replay_is_close_to_running_the_writers_again_on_more_shards(report_on, monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr(history, "REPLAYED", 3000)
    [found] = report_on(attempts(seconds=60) if sampled else RECORDS).contended
    assert (found.predicted_by, found.saturated, found.caveats) == ("replay", False, ())
    assert list(predicted(found)) == [2, 4, 8, 16, 30]
    for shards in (2, 4, 8, 16):
        measured = retries_per_write(attempts(shards=shards, seed=2, seconds=30))
        [expected] = (each for each in found.predictions if each.shards == shards)
        assert expected.low < measured < expected.high <= 2 * expected.low
    assert predicted(found)[30] == 0
    assert (found.advice, found.shards) == ("shard", 16)


def test_a_saturated_key_gets_lower_bounds_and_a_shard_per_writer(report_on):
    [found] = report_on(attempts(rate=100, seconds=5)).contended
    assert (found.saturated, found.shards) == (True, 30)
    assert found.predictions[0].high is None
    assert "saturated" in found.caveats[0]
    assert predicted(found)[16] < retries_per_write(attempts(rate=100, seconds=5, shards=16))


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        (without("duration_ms"), "needs the time, writer and duration_ms"),
        (without("time"), "needs the time, writer and duration_ms"),
        ([{**each, "time": int(datetime.fromisoformat(each["time"]).timestamp())} for each in RECORDS], "steps of 1 s"),
        ([{**each, "duration_ms": each["duration_ms"] / 1000} for each in RECORDS], "Replayed on one shard"),
    ],
    ids=["no durations", "no times", "whole seconds", "durations in seconds"],
)
def test_a_log_that_cannot_be_replayed_is_judged_by_counts_and_says_so(report_on, records, cause):
    [found] = report_on(records).contended
    assert found.predicted_by == "counts"
    assert cause in found.caveats[0]
    assert "bursts" in found.caveats[0]
    assert predicted(found)[2] == pytest.approx((1 + retries_per_write(RECORDS)) ** (14 / 29) - 1, rel=0.02)


def test_without_writers_there_is_no_shard_per_writer(report_on):
    [found] = report_on(without("writer")).contended
    assert (found.writers, list(predicted(found))) == (None, [2, 4, 8, 16])


def test_a_log_of_failures_alone_predicts_nothing(report_on):
    [found] = report_on([record for record in RECORDS if record["event"] == "retry"]).contended
    assert (found.predictions, found.collisions_per_write) == ((), None)
    assert "lacks some or all of its successful writes" in found.reason


@pytest.mark.parametrize(
    ("records", "why"),
    [
        ([{**each, "event": each["event"].replace("retry", "busy")} for each in RECORDS], "one write lock"),
        (attempts(writers=4, rate=2, seconds=120), "slight"),
        ([{**each, "writer": "me"} for each in RECORDS], "one writer"),
    ],
    ids=["lock waits", "slight", "one writer"],
)
def test_shards_are_not_advised_where_they_would_do_nothing(report_on, records, why):
    [found] = report_on(records).contended
    assert (found.advice, found.sql) == ("none", None)
    assert why in found.reason


def test_collisions_that_are_spread_out_get_advice_of_their_own(report_on):
    report = report_on([{"key": f"row/{n % 40}", "event": "retry" if n % 3 else "write"} for n in range(300)])
    assert {found.advice for found in report.contended} == {"none"}
    assert any("200 collisions are spread over 40 keys" in warning for warning in report.warnings)


def test_retries_are_blamed_only_on_writers_of_the_same_key(report_on):
    others = [{**each, "key": "other", "writer": "x" + each["writer"]} for each in attempts(writers=2, rate=80, seed=3)]
    report = report_on(attempts(writers=2, rate=80) + others, with_rivals=True)
    pairs = {("agent-1", "agent-2"), ("agent-2", "agent-1"), ("xagent-1", "xagent-2"), ("xagent-2", "xagent-1")}
    assert report.rivals.keys() == pairs
    assert sum(report.rivals.values()) == sum(found.retries for found in report.contended)
