import random

import pytest

from swarmctl.contention.live.advice import judge, objection, untranslatable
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


def delta(step):
    return {"shape": "delta", "delta": step}


def fields(*names):
    return {"shape": "fields", "fields": names}


def blind(shape, **details):
    return {"shape": shape, "blind": True, **details}


CASES = {
    "increments": (lambda n: delta(1), 200, "counter"),
    "token counts": (lambda n: delta(CHANCE.randint(1, 900)), 90_000, "counter"),
    "a sum of floats": (lambda n: delta(CHANCE.random()), 1.5, "counter"),
    "workers in and out": (lambda n: delta(1 if n % 2 else -1), 3, "counter"),
    "a budget": (lambda n: delta(-5), 9000, "none"),
    "a maximum": (lambda n: delta(CHANCE.randint(1, 900)) if n % 2 else {"shape": "same"}, 9000, "none"),
    "an average": (lambda n: delta(CHANCE.uniform(-1, 1)), 20.5, "none"),
    "a timestamp": (lambda n: delta(CHANCE.randint(1, 5000)), NOW * 1000, "none"),
    "a growing list": (lambda n: {"shape": "append"}, [1], "log"),
    "a queue": (lambda n: {"shape": "append" if n % 2 else "shrink"}, [1], "queue"),
    "a queue that is drained in batches": (lambda n: {"shape": "append" if n % 100 else "shrink"}, [1], "queue"),
    "the last few entries": (lambda n: {"shape": "replace"}, [1], "none"),
    "a field each": (lambda n: fields(f"f{n % 10}"), {}, "map"),
    "a field per task": (lambda n: fields(f"task-{n}"), {}, "map"),
    "a dict of counts": (lambda n: fields(CHANCE.choice("abc")), {"a": 1, "b": 1, "c": 1}, "map"),
    "a count in a dict": (lambda n: fields("count"), {"count": 1, "name": "x"}, "own-key"),
    "a count deep in a dict": (lambda n: fields("stats"), {"stats": {"done": 1}}, "own-key"),
    "a status in a dict": (lambda n: fields("state"), {"state": "x"}, "none"),
    "a shared total beside own fields": (lambda n: fields("total", f"f{n % 10}"), {"total": 1}, "none"),
    "a growing string": (lambda n: {"shape": "replace"}, "x", "none"),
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


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("a growing string", "per-agent"),
        ("get, then put", "per-agent"),
        ("get, then put", "counter"),
        ("blind puts of integers", "counter"),
        ("a queue that is drained in batches", "log"),
        ("a shared total beside own fields", "map"),
    ],
)
def test_writes_that_would_be_lost_or_refused_are_an_objection(case, kind):
    assert objection(tally_of(CASES[case][0]), kind)


def test_a_few_plain_puts_are_taken_for_seeding_and_pointed_out():
    tally = tally_of(lambda n: delta(1) if n % 50 else blind("delta", delta=-49))
    assert untranslatable(tally, "counter") == {"put a value without a context": 4}
    assert "4 seen" in judge("k", tally, 10).assumes[-1]
