"""Ways that other systems have failed in public, each with the result that is right."""

import pytest

from swarmctl.model.swarm.config import RollupRule
from swarmctl.protocol.wire.requests import RollUp
from tests.sim import knobs

DAY = 86400


def test_two_clients_taking_turns_make_two_siblings_and_not_a_hundred(simulate):
    cluster = simulate(3)
    clients, contexts = [cluster.client("r1"), cluster.client("r2")], ["", ""]
    for turn in range(101):
        clients[turn % 2].put("k", turn, context=contexts[turn % 2])
        contexts[turn % 2] = clients[turn % 2].get("k").context
    cluster.converge()
    assert cluster.client("r3").get("k").siblings == [99, 100]


@pytest.mark.parametrize("reboot", [False, True], ids=["same boot", "after a reboot"])
@pytest.mark.parametrize("loss", ["old copy", "wipe"])
def test_a_store_that_forgot_its_counter_overwrites_nothing(simulate, loss, reboot):
    cluster = simulate(3)
    client = cluster.client("r1")
    for number in range(1, 11):
        client.put(f"k{number}", number)
        client.put("shared", number)
        if number == 5:
            copy = cluster["r1"].copy_disk()
    cluster.partition("r1")
    if reboot:
        cluster["r1"].power_off()
    cluster["r1"].put_back(copy) if loss == "old copy" else cluster["r1"].wipe()
    cluster["r1"].start()

    assert not client.put("shared", "X").committed
    cluster.heal()
    cluster.converge()

    for name in ("r1", "r2", "r3"):
        assert cluster.client(name).get("shared").siblings == [10, "X"]
        assert [cluster.client(name).get(f"k{number}").value for number in range(1, 11)] == list(range(1, 11))


@pytest.mark.parametrize("op_id", [None, "task-41"], ids=["resent by the client", "repeated with its op_id"])
def test_an_increment_whose_reply_was_lost_counts_once(simulate, op_id):
    cluster = simulate(3)
    client = cluster.client("r1")
    task = client.spawn(client.plans.incr("total", op_id=op_id))
    cluster.run_until(lambda: cluster["r2"].slots("total") and cluster["r3"].slots("total"), "copies", every=0.0002)
    assert not task.done
    cluster["r1"].restart()

    if op_id:
        task.cancel()
        cluster.skip(DAY - 60)
        assert cluster.client("r1").incr("total", op_id=op_id).committed
    else:
        task.finish()

    assert cluster["r1"].node.describe().counters["repeats"] == 1
    assert client.get("total", r="all").value == 1


def test_a_deleted_key_stays_deleted_when_a_replica_returns_after_a_month(simulate):
    cluster = simulate(4)
    client = cluster.client("r1")
    client.put("k", "old", w="all")
    cluster["r4"].stop()
    assert client.delete("k").committed
    for _ in range(30):
        cluster.skip(DAY)
        cluster.run(0.5)

    cluster["r4"].start()
    cluster.converge()
    cluster.operator().sync()

    assert not any(cluster.client(replica.name).get("k").exists for replica in cluster)


def test_a_log_pruned_in_the_middle_of_a_transfer_arrives_as_its_summary(simulate):
    with knobs.turned("small pages"):
        cluster = simulate(3, write=1, rollups=[RollupRule("log", every=DAY, measure=("n",), keep=1.0)])
        cluster.partition("r2")
        for number in range(20):
            cluster.client("r3").append("log", {"n": number})
        cluster.run(2)
        cluster["r3"].stop()
        cluster.intercept = lambda sender, receiver, message: message.tag == "span"
        cluster.heal()
        cluster.run_until(lambda: cluster["r2"].slots("log"), "the first page", every=0.0005)

        cluster["r2"].freeze()
        cluster.operator().ask("r1", RollUp("log"))
        assert cluster.client("r1").get("log").value is None
        assert cluster["r2"].node._replication.pulls.is_busy
        cluster["r2"].thaw()
        cluster.run_until(lambda: cluster["r2"].store.progress, "the transfer to end", every=0.0005)

        (row,) = cluster.client("r2").summary("log")
        assert (row.count, row.measures["n"].sum) == (20, sum(range(20)))


def test_slow_replicas_get_no_healthy_one_declared_dead(simulate):
    cluster = simulate(50)
    slow = {"r1", "r2", "r13", "r30"}
    for name in slow:
        cluster[name].lateness = 5.0
    cluster.run(5)
    cluster["r7"].power_off()
    observers = [replica for replica in cluster if replica.node]

    for _ in range(70):
        cluster.run(0.5)
        dead = {each.name for replica in observers for each in replica.node.describe().members if each.state == "dead"}
        assert dead - slow <= {"r7"}

    assert {replica.node._membership.state("r7") for replica in observers} == {"dead"}
