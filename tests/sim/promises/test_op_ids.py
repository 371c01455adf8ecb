"""Promise 5, where the agent's replica is no longer the one that made the write."""

import pytest

from swarmctl.model import limits
from swarmctl.model.errors import OutcomeUnknown

WRITES = {
    "incr": lambda client: client.incr("k", op_id="task-41"),
    "update": lambda client: client.update("k", lambda n: n + 1, default=0, op_id="task-41"),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("fate", ["moved", "wiped"])
def test_an_op_id_goes_where_its_write_goes(simulate, write, fate):
    cluster = simulate(3)
    assert WRITES[write](cluster.client("r1")).committed
    cluster["r1"].wipe()
    if fate == "wiped":
        cluster.partition("r1")
        cluster["r1"].start()
        cluster.later(4, cluster.heal)
    client = cluster.client("r1" if fate == "wiped" else "r2", "agent-1")

    assert WRITES[write](client).repeated
    assert client.get("k").value == 1


def test_an_op_id_is_no_key_and_is_forgotten_after_a_day(simulate):
    cluster = simulate(3)
    other = cluster.client("r2", "agent-1")
    watching = other.spawn(other.plans.watch())
    cluster.run(0.1)
    cluster.client("r1").incr("k", op_id="task-41")
    cluster.run(0.1)
    assert [read.key for read in watching.emitted] == [info.key for info in other.keys("")] == ["k"]
    assert not watching.done

    cluster.skip(limits.OP_ID_SECONDS)
    cluster.run(1)
    cluster.oracle._by_op_id.clear()
    assert not other.incr("k", op_id="task-41").repeated


@pytest.mark.parametrize("op_id", [None, "task-41"])
def test_a_power_cut_before_the_fsync_leaves_a_plain_write_with_the_peers_and_one_with_an_op_id_nowhere(
    simulate, op_id
):
    cluster = simulate(3)
    client = cluster.client("r1")
    client.incr("k")
    cluster["r1"].crash_point = "before the fsync"
    task = client.spawn(client.plans.incr("k", op_id=op_id))
    cluster.run(0.1)
    assert cluster.client("r2").get("k").value == (1 if op_id else 2)
    cluster["r1"].start()
    with pytest.raises(OutcomeUnknown):
        task.finish()
    if op_id:
        assert not client.incr("k", op_id=op_id).repeated
    assert client.get("k", r="all").value == 2
