"""The live report's arithmetic, from real contention logs that are fed histories whose truth is known."""

import random
import subprocess
from collections import defaultdict

import pytest

from swarmctl.cli.views.contention_page import render_page
from swarmctl.cli.views.contention_text import advice_label, answer
from swarmctl.contention.findings import Figures
from swarmctl.contention.live.report import live_report
from swarmctl.contention.live.survey import ContentionSurvey
from swarmctl.contention.live.timeline import timelines
from swarmctl.model.encoding.text import unspelt
from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.recording.contention import RankingQuestion, TalliesQuestion
from swarmctl.replica.contention.store import ContentionStore

START = 1_800_000_000


def write(time, depth, writer, key="k", kind="register", **details):
    details = {"shape": "delta", "delta": 1, "usage": ("adds", "unread"), **details}
    return Attempt(START + time, key, f"agent-{writer}", "write", kind, depth=depth, **details)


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
        survey = ContentionSurvey(answers)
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
    assert [(each.key, each.advice) for each in report.contended] == [("lesser", "counter"), ("k", "none")]
    cured = report.contended[1]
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
    assert [found.advice for found in report.contended] == ["counter"] + ["none"] * 5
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


def refused_then_made(time, writer, **details):
    return [Attempt(START + time, "k", f"agent-{writer}", "retry", "register"), write(time, 0, writer, **details)]


def test_the_gain_is_predicted_as_a_range_and_then_measured(report_on):
    """Four writers, each of which works for 0.01 s and waits for 0.03 s."""
    before = [each for n in range(2000) for each in refused_then_made(n / 100, n % 4, waited=0.03)]
    [found] = report_on(before).contended
    assert (found.waits, found.lost_seconds, found.advice) == (2000, pytest.approx(60), "counter")
    gain = found.gain
    assert (gain.rate, gain.waiting) == pytest.approx((100, 0.75), rel=0.01)
    assert gain.rate < gain.low_rate < gain.expected_rate < 400 < gain.high_rate < 1200
    assert gain.measured_rate is None
    [crowded] = report_on(before[-8:], replicas_per_core=25).contended
    assert crowded.gain.high_rate < gain.high_rate / 2

    [found] = report_on([write(20 + n / 300, 0, n % 4, kind="counter") for n in range(3000)]).contended
    assert found.gain.measured_rate == pytest.approx(300, rel=0.01)
    assert (found.sharded.before.waits, found.sharded.after.waits) == (2004, 0)


def test_a_bursty_keys_rates_are_what_its_agents_count_however_wide_the_buckets_grow(report_on):
    """Bursts of 20 writes, with 3 s between them. One takes 0.6 s, and 0.02 s once the key is sharded."""
    starts = [3.6 * burst for burst in range(30)]
    before = [each for at in starts for n in range(20) for each in refused_then_made(at + n * 0.03, n % 4, waited=0.06)]
    after = [write(110 + 3.02 * burst + n / 1000, 0, n % 4, kind="counter") for burst in range(30) for n in range(20)]
    gains = [report_on(before + after).contended[0].gain]
    for later in (600, 3000, 30_000):
        gains.append(report_on([write(later, 0, writer, key="other") for writer in range(4)]).contended[0].gain)
    first = gains[0]
    assert (first.rate, first.measured_rate) == pytest.approx((20 / 3.6, 20 / 3.02), rel=0.04)
    assert first.low_rate < first.measured_rate < first.high_rate < 2 * first.rate
    assert all(vars(gain) == pytest.approx(vars(first)) for gain in gains)


def test_no_command_is_printed_where_there_is_nothing_to_gain(report_on):
    [found] = report_on([each for n in range(400) for each in refused_then_made(n / 8, n % 8, waited=0.004)]).contended
    assert (found.waits, found.status, found.command) == (400, "fine", None)
    assert "nothing to gain" in found.reason


def test_a_guard_that_ran_only_in_a_partition_is_evidence_too(report_on):
    counted = [write(n / 10, 0, n % 4, waited=0.1) for n in range(100)]
    [found] = report_on([*counted, write(40, 0, 1, usage=("bounded",), disturbed=True)]).contended
    assert (found.advice, found.command) == ("adjust", None)


def test_a_key_whose_writers_have_moved_to_adjust_needs_no_more(report_on):
    before = [write(n / 10, 0, n % 4, waited=0.1, usage=("bounded",)) for n in range(100)]
    assert report_on(before).contended[0].advice == "adjust"
    report = report_on([write(20 + n / 10, 0, n % 4, shape="adjust", usage=()) for n in range(100)])
    [found] = report.contended
    assert (found.status, found.exact.adjusts, report.worst_key) == ("fine", 100, None)


def test_a_long_pause_does_not_lower_the_rate(report_on):
    runs = [write(start + n / 10, 0, n % 4, waited=0.1) for start in (0, 2000, 90_000) for n in range(2000)]
    assert report_on(runs).contended[0].gain.rate == pytest.approx(10, rel=0.01)


def test_lost_data_comes_first_however_little_and_then_lost_time(report_on):
    hot = [write(n / 10, 0, n % 4, key="abcdefgh"[k], waited=(k + 1) / 100) for k in range(8) for n in range(99 - k)]
    stale = [write(n, n + 1, n % 2, key="n", blind=True, after_get=True, overwrote=n == 3) for n in range(9)]
    report = report_on(sorted(hot + stale))
    assert [found.key for found in report.contended] == list("nhgfedcba")
    lines = dict(answer(report))
    assert list(lines) == ["Loses data", "Loses most time", "Do first"]
    assert lines["Loses data"] == "n (an estimated 1 update)."
    assert lines["Loses most time"].startswith("h: ")
    assert lines["Do first"].startswith("n: use update.")
    assert "swarm.update('n', " in report.contended[0].code["write"]


def test_a_key_that_was_just_sharded_is_shown_however_many_are_worse(report_on):
    hot = [write(n / 10, 0, n % 4, key=key, waited=0.1) for key in "abcdefghij" for n in range(40)]
    cured = [
        write(n / 10, 0, n % 4, kind="counter" if n > 20 else "register", waited=0.1 * (n <= 20)) for n in range(40)
    ]
    assert [(each.key, each.status) for each in report_on(sorted(hot + cured)).contended[10:]] == [("k", "sharded")]


def test_writes_in_a_partition_count_after_sharding_and_so_do_the_updates_lost_in_one(report_on):
    before = [write(n / 10, 1 + n // 2, n % 2) for n in range(100)]
    after = [write(30 + n / 50, 0, n % 2, kind="counter", disturbed=n > 50) for n in range(130)]
    split = {"key": "split", "blind": True, "after_get": True, "disturbed": True}
    report = report_on(sorted(before + after + [write(30 + n / 10, 1 + n // 2, n % 2, **split) for n in range(20)]))
    losing, cured = report.contended
    assert (cured.sharded.after, cured.sharded.time) == (Figures(130), START + 30)
    assert (losing.key, losing.lost_updates, losing.advice) == ("split", 10, "update")


@pytest.mark.parametrize(("seconds", "width", "columns"), [(2, 2, 1), (60, 2, 30), (400, 20, 20), (86_400, 3600, 24)])
def test_the_history_is_no_finer_than_the_buckets(report_on, seconds, width, columns):
    report = report_on([write(n * seconds / 400, 0, n % 2, waited=0.01) for n in range(400)])
    assert (report.columns.seconds, report.columns.count) == (width, columns)
    assert report.contended[0].history == pytest.approx([400 / columns] * columns, abs=1)


def test_each_line_tells_something_about_its_key(report_on):
    hot = [write(n / 10, 0, n % 4, key=key, waited=0.1) for key in ("a", "b") for n in range(80)]
    budget = [write(n / 10, 0, n % 4, key="budget", waited=0.1, usage=("tests",)) for n in range(80)]
    slight = [write(n, 0, n % 2, key="slight", waited=0.1) for n in range(3)]
    cured = [write(n / 10, 0, n % 2, key="cured", waited=0.1) for n in range(40)]
    cured += [write(5 + n / 10, 0, n % 2, key="cured", kind="counter") for n in range(20)]
    report = report_on(sorted([*hot, *budget, *slight, *cured, write(0, 1, 0, key="once")]))
    labels = {found.key: advice_label(found) for found in report.contended}
    assert (labels["budget"], labels["slight"], labels["cured"]) == ("don't shard", "fine", "sharded")
    page = render_page(report)
    assert page.count("holds it to a limit") == page.count('<td class="sharded"') == 1
    assert "4 agents added 1 to it, 80 times." in page
    assert "once" not in page


def test_the_page_sets_backticks_as_code_and_escapes_what_they_hold(report_on):
    stale = [write(n, n + 1, n % 2, key="<b>", blind=True, after_get=True, overwrote=True) for n in range(9)]
    page = render_page(report_on(stale))
    assert "<code>get</code>" in page and "`" not in page and "<b>" not in page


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
