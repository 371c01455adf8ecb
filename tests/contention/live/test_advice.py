import random

import pytest

from swarmctl.contention.live.advice import judge
from swarmctl.contention.live.evidence import objection, untranslatable
from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.recording.contention import KeyTally
from swarmctl.model.slots.kinds import SHARDED_KINDS

NOW = 1_800_000_000
CHANCE = random.Random(1)


def tally_of(habit):
    """200 writes by 10 agents, as they are stored. `habit` describes the nth."""
    tally = KeyTally(NOW, NOW)
    for n in range(200):
        tally.count(Attempt(NOW, "k", f"agent-{n % 10}", "write", "register", **habit(n)))
    return KeyTally.from_row(tally.to_row())


def seen(shape, form, *signs, **details):
    return {"shape": shape, "usage": (form, *(signs or ["unread"])), **details}


def delta(step, form="adds", *signs):
    return seen("delta", form, *signs, delta=step)


def fields(*names, form="count"):
    return seen("fields", form, fields=names)


def over_http(shape, **details):
    return {"shape": shape, **details}


def blind(shape, **details):
    return {"shape": shape, "blind": True, **details}


CASES = {
    "increments": (lambda n: delta(1), 200, "counter"),
    "token counts": (lambda n: delta(CHANCE.randint(1, 900)), 90_000, "counter"),
    "a sum of floats": (lambda n: delta(CHANCE.random()), 1.5, "counter"),
    "workers in and out": (lambda n: delta(1 if n % 2 else -1), 3, "counter"),
    "increments, some of 0": (lambda n: delta(1) if n % 2 else seen("same", "adds"), 100, "counter"),
    "a countdown": (lambda n: delta(-5), 9000, "adjust"),
    "a budget with refunds": (lambda n: delta(-5, "bounded") if n % 2 else delta(2), 9000, "adjust"),
    "one guard among increments": (lambda n: delta(1, "adds" if n else "bounded"), 200, "adjust"),
    "one id among increments": (lambda n: delta(1, "adds", "unread" if n else "read"), 200, "adjust"),
    "agents that each add once": (lambda n: {**delta(1), "usage": ("adds",)}, 200, "adjust"),
    "unclear code": (lambda n: delta(1, "unclear"), 200, "adjust"),
    "unclear code that raised": (lambda n: delta(1, "unclear", "unread" if n else "raised"), 200, "adjust"),
    "unclear code that held back": (lambda n: delta(1, "unclear") if n else seen("same", "unclear"), 200, "adjust"),
    "increments, one over HTTP": (lambda n: delta(1) if n else over_http("delta", delta=1), 200, "adjust"),
    "increments and adjusts": (lambda n: delta(1) if n % 2 else over_http("adjust"), 200, "adjust"),
    "increments with a ttl": (lambda n: {**delta(1), "expires": True}, 200, "none"),
    "heartbeats with a ttl": (lambda n: blind("replace", expires=True), "x", "none"),
    "a rate limit": (lambda n: over_http("rate"), {}, "none"),
    "a maximum": (lambda n: delta(9, "extreme") if n % 2 else seen("same", "extreme"), 900, "skip"),
    "a maximum that always rises": (lambda n: delta(9, "extreme"), 900, "none"),
    "a maximum that is reset": (lambda n: seen("same", "extreme") if n else delta(-9, "replaces"), 0, "none"),
    "a floor that clamps": (lambda n: delta(-1, "tests"), 900, "none"),
    "an average": (lambda n: delta(CHANCE.uniform(-1, 1), "computes"), 20.5, "none"),
    "an average over HTTP": (lambda n: over_http("delta", delta=CHANCE.uniform(-1, 1)), 20.5, "none"),
    "a timestamp over HTTP": (lambda n: over_http("delta", delta=CHANCE.randint(1, 5000)), NOW * 1000, "none"),
    "a timestamp": (lambda n: delta(CHANCE.randint(1, 5000), "replaces"), NOW * 1000, "put"),
    "a growing list": (lambda n: seen("append", "adds"), [1], "log"),
    "a growing list over HTTP": (lambda n: over_http("append"), [1], "append"),
    "a list whose positions are read": (lambda n: seen("append", "adds", "read"), [1], "none"),
    "a list without repeats": (lambda n: seen("append", "unique"), [1], "set"),
    "a list that tells who was first": (lambda n: seen("append", "first"), [1], "none"),
    "a queue": (lambda n: seen("append", "adds") if n % 100 else seen("shrink", "takes"), [1], "queue"),
    "a list that shrinks over HTTP": (lambda n: over_http("append" if n % 2 else "shrink"), [1], "none"),
    "a list of who is there": (lambda n: seen("append", "adds") if n % 2 else seen("shrink", "removes"), [1], "none"),
    "holders": (lambda n: seen("append", "capped") if n % 2 else seen("shrink", "removes"), ["a"], "semaphore"),
    "a window of times": (lambda n: seen("replace", "rate"), [1.5], "rate-limit"),
    "a window of weights": (lambda n: seen("replace", "rate"), [[1.5, 300]], "none"),
    "the last few entries": (lambda n: seen("replace", "window"), [1], "append"),
    "a leaderboard that always changes": (lambda n: seen("replace", "ranks"), [1], "append"),
    "a field each": (lambda n: fields(f"f{n % 10}", form="field"), {}, "map"),
    "a field per task": (lambda n: fields(f"task-{n}", form="field"), {}, "map"),
    "a field each, while there is room": (lambda n: fields(f"f{n % 10}", form="spans"), {}, "none"),
    "a field each over HTTP": (lambda n: over_http("fields", fields=(f"f{n % 10}",)), {}, "none"),
    "a dict of counts": (lambda n: fields(CHANCE.choice("abc")), {"a": 1, "b": 1, "c": 1}, "map"),
    "a count in a dict": (lambda n: fields("count"), {"count": 1, "name": "x"}, "own-key"),
    "a count deep in a dict": (lambda n: fields("stats"), {"stats": {"done": 1}}, "own-key"),
    "a budget in a dict": (lambda n: fields("left", form="field"), {"left": 1}, "none"),
    "a shared total beside own counts": (lambda n: fields("total", f"f{n % 10}", form="counts"), {}, "own-key"),
    "a growing string": (lambda n: seen("replace", "adds"), "x", "none"),
    "blind puts of strings": (lambda n: blind("replace"), "x", "per-agent"),
    "blind puts of integers": (lambda n: blind("delta", delta=1), 5, "per-agent"),
    "blind puts, and one update": (lambda n: blind("replace") if n else {"shape": "replace"}, "x", "none"),
    "get, then put": (lambda n: blind("same" if n % 2 else "delta", after_get=True, overwrote=n % 2), 5, "update"),
    "always the same value": (lambda n: blind("same"), "ok", "none"),
    "only created": (lambda n: {"shape": "create"}, "ok", "none"),
}


@pytest.mark.parametrize("case", CASES)
def test_advice_follows_how_the_key_is_written_and_is_never_a_kind_that_shard_refuses(case):
    habit, value, advice = CASES[case]
    tally = tally_of(habit)
    verdict = judge("k", tally, value)
    assert verdict.advice == advice
    if advice in SHARDED_KINDS:
        assert verdict.assumes and objection(tally, advice) is None
    for code in verdict.code.values():
        compile(code, case, "exec")


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("a growing string", "per-agent"),
        ("get, then put", "per-agent"),
        ("get, then put", "counter"),
        ("blind puts of integers", "counter"),
        ("a queue", "log"),
        ("heartbeats with a ttl", "per-agent"),
        ("a list without repeats", "log"),
        ("one guard among increments", "counter"),
        ("one id among increments", "counter"),
        ("unclear code that raised", "counter"),
        ("unclear code that held back", "counter"),
        ("increments and adjusts", "counter"),
        ("a field each, while there is room", "map"),
        ("a shared total beside own counts", "map"),
    ],
)
def test_writes_that_would_be_lost_or_refused_are_an_objection(case, kind):
    assert objection(tally_of(CASES[case][0]), kind)


@pytest.mark.parametrize("case", ["unclear code", "increments, one over HTTP", "agents that each add once"])
def test_doubt_is_no_objection_and_is_stated(case):
    tally = tally_of(CASES[case][0])
    assert objection(tally, "counter") is None
    assert ("over HTTP" in judge("k", tally, 1).reason) == ("HTTP" in case)


def test_a_key_without_a_cure_is_not_called_fine_and_one_without_evidence_is_not_called_incurable():
    verdicts = [judge("k", tally_of(CASES[case][0]), 1) for case in ("an average", "an average over HTTP")]
    assert [each.status for each in verdicts] == ["unshardable", "unknown"]
    assert "No cure" in verdicts[0].reason


def test_a_cure_that_moves_the_data_points_out_what_resets_the_old_key():
    tally = tally_of(lambda n: seen("append", "unique") if n else over_http("delete"))
    assert "deletes (1 seen)" in judge("k", tally, []).assumes[-1]


def test_a_few_plain_puts_are_taken_for_seeding_and_pointed_out():
    tally = tally_of(lambda n: delta(1) if n % 50 else blind("delta", delta=-49))
    assert untranslatable(tally, "counter") == {"put a value without a context": 4}
    assert "4 seen" in judge("k", tally, 10).assumes[-1]
