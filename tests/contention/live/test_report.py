"""The live report's arithmetic, from real contention logs that are fed histories whose truth is known."""

import random
import subprocess
from collections import defaultdict

import pytest

from swarmctl.contention.findings import Figures
from swarmctl.contention.live.report import live_report
from swarmctl.contention.live.survey import Survey
from swarmctl.contention.live.timeline import timelines
from swarmctl.model.attempt import Attempt
from swarmctl.model.contention import RankingQuestion, TalliesQuestion
from swarmctl.model.text import unspelt
from swarmctl.replica.contention.store import ContentionStore

START = 1_800_000_000


def write(time, depth, writer, key="k", kind="register", **details):
    return Attempt(START + time, key, f"agent-{writer}", "write", kind, depth=depth, shape="delta", delta=1, **details)


def increments(count, gap, delay, seed=1):
    """Each reads what had spread `delay` earlier, or its own last write, and adds 1. So its value is its depth."""
    chance, made, own, spread, seen = random.Random(seed), [], defaultdict(int), 0, 0
    for number in range(count):
        while made[seen:] and made[seen].time <= START + number * gap - delay:
            spread, seen = max(spread, made[seen].depth), seen + 1
        writer = chance.randrange(5)
        own[writer] = max(spread, own[writer]) + 1
        made.append(write(number * gap, own[writer], writer))
    return made


@pytest.fixture
def report_on(tmp_path):
    def report(attempts, since=0, meanwhile=(), **options):
        by_writer = defaultdict(list)
        for attempt in attempts:
            by_writer[attempt.writer].append(attempt)
        stores = {writer: ContentionStore(tmp_path / writer) for writer in by_writer}
        for writer, its in by_writer.items():
            stores[writer].add(its, its[-1].time)
        answers = {name: store.ranking(RankingQuestion(since, 2 * START, 5000)) for name, store in stores.items()}
        survey = Survey(answers)
        for attempt in meanwhile:
            stores[attempt.writer].add([attempt], attempt.time)
        keys = [*survey.suspects(), *survey.busiest(10)]
        lines = timelines(store.tallies(TalliesQuestion(keys, survey.edges())) for store in stores.values())
        for store in stores.values():
            store.close()
        return live_report("test", survey, lines, {}, top=10, **options)

    return report


@pytest.mark.parametrize(("gap", "delay"), [(0.01, 0.1), (0.5, 3), (400, 1000)], ids=["seconds", "minutes", "a week"])
def test_conflicts_equal_the_lost_updates(report_on, gap, delay):
    made = increments(1500, gap, delay)
    report = report_on(made)
    [found] = report.contended
    assert (found.writes, found.writers, found.advice, found.trend) == (1500, 5, "counter", "steady")
    assert found.conflicts == 1500 - max(attempt.depth for attempt in made) > 300
    assert sum(found.history) == pytest.approx(found.conflicts, abs=1)
    assert any("less than a week" in warning for warning in report.warnings) == (gap < 400)


def test_writers_who_take_turns_are_not_contended_though_their_clocks_differ(report_on):
    made = [write(depth / 10 + 7 * (depth % 3), depth, depth % 3) for depth in range(1, 600)]
    report = report_on([*made, write(0, 1, 0, key="suspect"), write(0, 1, 1, key="suspect")])
    assert [found.key for found in report.contended] == ["suspect"]
    assert (report.busiest[0].key, report.busiest[0].contended) == ("k", False)


def test_a_silent_replica_can_hide_conflicts_but_invents_none(report_on):
    made = [write(depth / 10, depth, depth % 3) for depth in range(1, 600) if depth % 3]
    assert report_on(made).contended == []


def test_writes_lost_long_ago_do_not_hide_new_conflicts(report_on):
    recent = [write(5000 + n / 10, 1000 + n // 2, n % 2) for n in range(100)]
    [found] = report_on([write(0, 1, 0), write(1, 500, 1), *recent]).contended
    assert found.conflicts == 50


def test_one_writer_is_never_contended(report_on):
    retries = [Attempt(START + n, "k", "agent-1", "retry", "register") for n in range(50)]
    assert report_on([write(n, 1, 1) for n in range(50)] + retries).contended == []


def test_since_counts_only_the_period_and_from_the_depth_reached_before_it(report_on):
    early = [write(n / 10, 1 + n // 2, n % 2) for n in range(200)]
    late = [write(30 + n / 10, 101 + n, n % 2) for n in range(20)]
    stale = [write(30, 3, 2), write(30.5, 101, 3)]
    retry = Attempt(START + 31, "k", "agent-4", "retry", "register", seconds=0.5)
    [found] = report_on([*early, *late, *stale, retry], since=START + 25).contended
    assert (found.writes, found.conflicts, found.retries, found.lost_seconds) == (22, 2, 1, 0.5)


def test_a_partition_is_shown_apart_with_the_seconds_before_anyone_noticed(report_on):
    calm = [write(n / 5, n + 1, n % 2) for n in range(150)]
    cut = [write(30 + n / 10, 151 + n // 2, n % 2, disturbed=n >= 30) for n in range(200)]
    unrelated = [write(29 + n / 100, 1 + n // 2, n % 2, key="hot") for n in range(100)]
    report = report_on(sorted(calm + cut + unrelated))
    assert [(each.key, each.conflicts) for each in report.disturbed] == [("k", 100)]
    assert [(each.key, each.conflicts) for each in report.contended] == [("hot", 50)]
    assert report.worst_key == "hot"


def test_sharding_shows_before_and_after_and_only_what_is_not_cured_can_fail_a_check(report_on):
    before = [write(n / 10, 1 + n // 2, n % 2) for n in range(110)]
    after = [write(11 + n / 10, 0, n % 2, kind="counter") for n in range(300)]
    lesser = [write(n / 10, 1 + n // 2, n % 2, key="lesser") for n in range(40)]
    report = report_on(sorted(before + after + lesser))
    assert [(each.key, each.advice) for each in report.contended] == [("k", "none"), ("lesser", "counter")]
    cured = report.contended[0]
    assert (cured.sharded.before, cured.sharded.after) == (Figures(110, 55), Figures(300))
    assert (cured.sharded.time, cured.trend, cured.collisions_per_write) == (START + 11, "falling", 0)
    assert (report.worst_key, report.worst_collisions_per_write) == ("lesser", 0.5)


def test_the_total_is_no_less_than_a_key_that_is_written_while_the_report_is_made(report_on):
    *before, last = [write(n / 100, 1 + n // 2, n % 2) for n in range(100)]
    report = report_on(before, meanwhile=[last])
    assert (report.writes, report.contended[0].writes) == (100, 100)


def test_a_key_that_was_cured_just_now_is_not_called_rising(report_on):
    quiet = [write(0, 1, 0, key="other")]
    before = [write(50 + n / 10, 1 + n // 2, n % 2) for n in range(100)]
    after = [write(60 + n / 10, 0, n % 2, kind="counter") for n in range(50)]
    assert [each.trend for each in report_on(quiet + before + after).contended] == ["falling"]


def test_writes_made_before_their_replica_learnt_of_the_sharding_count_as_before(report_on):
    late = [write(n / 10, 1 + n // 2, n % 2) for n in range(44)]
    early = [write(3.8 + n / 10, 0, 2, kind="counter") for n in range(50)]
    [found] = report_on(late + early).contended
    assert (found.sharded.before, found.sharded.after) == (Figures(44, 22), Figures(50))


def test_slight_contention_gets_no_advice_but_adds_up_in_its_family(report_on):
    report = report_on([write(n, 1, writer, key=f"task/{n}/status") for n in range(30) for writer in (1, 2)])
    assert {found.advice for found in report.contended} == {"none"}
    assert (len(report.contended), report.contended_count, report.worst_key) == (10, 30, None)
    assert [(each.pattern, each.keys, each.conflicts) for each in report.families] == [("task/*/status", 30, 30)]


def test_keys_that_came_and_went_are_advised_on_as_a_family(report_on):
    report = report_on([write(10 * n, 1, who % 3, key=f"job/{n}") for n in range(6) for who in range(20)])
    assert [found.advice for found in report.contended] == ["none"] * 5 + ["counter"]
    assert [each.rule for each in report.families] == ['- {key: "job/*", as: counter}']


def test_no_rule_is_advised_that_would_take_a_budget(report_on):
    counts = [write(n, 1, who % 3, key=f"job/{n}") for n in range(6) for who in range(20)]
    spent = [write(9 + n, 1 + n, 1, key="job/1/budget")._replace(delta=-1) for n in range(3)]
    [family] = report_on(counts + spent).families
    assert (family.advice, family.rule) == ("none", None)
    assert "'job/1/budget'" in family.reason and "only falls" in family.reason


def test_only_writers_of_the_same_field_of_a_map_conflict(report_on):
    apart = [write(n / 10, 1 + n // 2, n % 2, key="apart", kind="map", slot=f"f{n % 2}") for n in range(60)]
    same = [write(n / 10, 1 + n // 2, n % 2, key="same", kind="map", slot="f") for n in range(60)]
    [found] = report_on(sorted(apart + same), with_rivals=True).contended
    assert (found.key, found.conflicts, found.advice) == ("same", 30, "none")


def test_refused_claims_are_contention_with_the_time_waited_and_no_reason_to_shard(report_on):
    refused = [Attempt(START, "t", f"agent-{n % 4}", "refused-claim", "lease", waited=0.5) for n in range(20)]
    report = report_on([Attempt(START, "t", "agent-9", "claim", "lease"), *refused])
    assert [(each.key, each.granted, each.refused) for each in report.claims] == [("t", 1, 20)]
    [found] = report.contended
    assert (found.waits, found.lost_seconds, found.advice, found.command) == (20, 10, "none", None)
    assert "wait=" in found.reason


def test_claims_that_all_wait_and_are_all_granted_are_contention_too(report_on):
    claims = [Attempt(START + n, "t", f"agent-{n % 4}", "claim", "lease", waited=0.5) for n in range(20)]
    [found] = report_on(claims).contended
    assert (found.writers, found.waits, found.lost_seconds) == (4, 20, 10)
    assert "Hold it for less time" in found.reason


def test_the_gain_is_predicted_from_the_time_waited_and_then_measured(report_on):
    """Four writers, each of which works for 0.1 s and waits for 0.3 s."""
    before = [write(n / 10, 0, n % 4, waited=0.3) for n in range(2000)]
    [found] = report_on(before).contended
    assert (found.waits, found.lost_seconds, found.advice) == (2000, pytest.approx(600), "counter")
    gain = found.gain
    assert (gain.rate, gain.waiting, gain.expected_rate) == pytest.approx((10, 0.75, 40), rel=0.15)
    assert gain.measured_rate is None
    [found] = report_on([write(200 + n / 30, 0, n % 4, kind="counter") for n in range(3000)]).contended
    assert (found.gain.expected_rate, found.gain.measured_rate) == pytest.approx((40, 30), rel=0.15)
    assert (found.sharded.before.waits, found.sharded.after.waits) == (2000, 0)


def test_a_put_after_a_get_loses_updates_and_plain_overwriting_loses_none(report_on):
    stale = [write(n / 10, n + 1, n % 2, blind=True, after_get=True, overwrote=n % 2 == 1) for n in range(40)]
    plain = [write(n / 10, 1 + n // 2, n % 2, key="plain", blind=True) for n in range(40)]
    found = [
        (each.key, each.conflicts, each.lost_updates, each.advice)
        for each in report_on(sorted(stale + plain)).contended
    ]
    assert found == [("k", 20, 20, "update"), ("plain", 20, 0, "per-agent")]


@pytest.mark.parametrize("key", ["a/b", "it's $(date) *", "--yes", "line\nbreak's \x1b[2J é\\"])
def test_the_command_survives_a_shell(report_on, key):
    [found] = report_on([write(n, 1, n % 2, key=key) for n in range(20)], inventory="my swarm.yaml").contended
    script = "swarmctl() { printf '%s\\0' \"$@\"; }; " + found.command
    words = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode().split("\0")[:-1]
    options = ["--as", "counter", "-i", "my swarm.yaml"]
    assert list(map(unspelt, words)) == (["shard", *options, "--", key] if key == "--yes" else ["shard", key, *options])
    assert found.command.isprintable()
