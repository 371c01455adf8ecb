"""Who may pass whom in line, and for whom a turn is kept."""

import pytest

from swarmctl.api.transactions import commit
from swarmctl.model.keys.transaction import KeyCheck, TransactionSpec
from swarmctl.model.keys.write import put
from swarmctl.protocol.decided.transactions.turns import Turns
from swarmctl.protocol.runtime.scheduler import Scheduler


@pytest.mark.parametrize("patience", [0.0, 10.0])
def test_one_that_waits_for_nobody_holds_up_nobody(simulate, patience):
    cluster = simulate(3)
    stale, writer = cluster.client("r1"), cluster.client("r2")
    check = KeyCheck("k", stale.get("k").seen_in_short())
    writer.adjust("k", 1)
    for _ in range(2):
        cluster.run(0.5)
        assert stale.run(commit(stale.plans, TransactionSpec([check], [put("k", 0)]), None, patience)).outcome is None
    task = writer.spawn(writer.plans.adjust("k", 1))
    cluster.run(0.4)
    assert task.done == (not patience)


def test_one_that_waits_for_two_keys_lets_so_many_pass_and_no_more():
    scheduler, holders, wide = Scheduler(0.0), [], []
    turns = Turns(scheduler, scheduler.promise())
    for key in "ab":
        turns.wait(key, [key], 60, holders.append)
    turns.wait("wide", ["a", "b"], 60, wide.append)
    passed = -2
    while holders and passed < 100:  # the two keys are never free at once, unless they are kept so
        holder, passed = holders.pop(0), passed + 1
        turns.wait(passed, holder.lines, 60, holders.append)
        turns.leave(holder)
    assert wide and 0 < passed <= 18
