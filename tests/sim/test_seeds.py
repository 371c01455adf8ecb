import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import accumulate

import pytest

from tests.sim import seeds
from tests.sim.__main__ import soak
from tests.sim.mutations import MUTATIONS
from tests.sim.mutator import mutated
from tests.sim.nemesis import FAULTS
from tests.sim.seeds import draw, run_seed


def test_the_promises_hold_for_three_hundred_seeds():
    """And for as many more as it takes to reach each fault and each check twenty times."""
    judged = ("committed", "pending", "survived", "quorum read", "delete", "sync", "pruned", "counted", "lease")
    judged += ("decided", "fresh read", "seen by a condition", "consensus held", "task", "task ended")
    judged += ("shard", "unshard", "collected", "retired", "expired", "wrong clock", "power cut", "added up")
    judged += ("block kept", "block merged")
    checks = Counter()
    for seed in range(600):
        try:
            checks += run_seed(seed).oracle.checks
        except Exception as failure:
            raise AssertionError(f"Seed {seed} fails. Replay it: make soak ARGS='--seed {seed}'") from failure
        if not (rare := [name for name in (*FAULTS, *judged) if checks[name] < 20]) and seed >= 299:
            break
    assert rare == []


@pytest.mark.parametrize(
    ("check", "activity", "faults"),
    [
        ("purged", "tasks", ["fall_behind"]),
        ("provisional", "rolled-up", ["jump_clock", "partition", "wipe_server", *["reboot_server"] * 2]),
    ],
)
def test_the_promises_hold_in_states_that_few_seeds_reach(monkeypatch, check, activity, faults):
    def directed(seed):
        drawn = draw(seed)
        knobs = [*drawn.knobs, "eager collection"]
        return replace(drawn, activities=[activity], faults=faults, knobs=knobs, seconds=4)

    monkeypatch.setattr(seeds, "draw", directed)
    totals = accumulate(run_seed(seed).oracle.checks[check] for seed in range(1, 600))
    assert any(total >= 20 for total in totals)


@pytest.mark.parametrize(
    ("activity", "checks"),
    [("counter", ["summed", "spelt out"]), ("log", ["abridged", "spelt out"]), ("map", ["shed"])],
)
def test_the_promises_hold_once_actors_are_retired(activity, checks):
    drawn = (seed for seed in range(1, 20_000) if (it := draw(seed)).has_past and it.activities == [activity])
    totals = accumulate(run_seed(seed).oracle.checks for seed in drawn)
    assert any(all(total[check] >= 20 for check in checks) for total in totals)


def test_a_seed_replays_step_for_step_whatever_the_hash_seed():
    script = (
        "import zlib; from tests.sim.seeds import run_seed\n"
        "for seed in range(1, 13):\n"
        "    lines = []; run_seed(seed, lines.append); print(len(lines), zlib.crc32(repr(lines).encode()))"
    )
    root = __file__.removesuffix("tests/sim/test_seeds.py")
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], cwd=root, env={**os.environ, "PYTHONHASHSEED": each})
        for each in ("1", "2")
    )
    assert len(first.splitlines()) == 12
    assert first == second


def test_a_soak_stops_at_a_failing_seed_and_says_how_to_replay_it(capsys):
    with mutated(MUTATIONS[0]):
        assert soak(range(1, 200)) == 1
        seed = int(capsys.readouterr().out.split("--seed ")[1].split("'")[0])
        with pytest.raises(AssertionError, match="promise"):
            run_seed(seed)
    run_seed(seed)


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.rule)
def test_each_mutation_still_fits_the_code(mutation):
    original = mutation.function.__code__
    with mutated(mutation):
        assert mutation.function.__code__ != original
    assert mutation.function.__code__ is original
