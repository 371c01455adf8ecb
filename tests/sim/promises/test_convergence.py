"""Promises 3 and 10: replicas converge, and inspecting changes nothing."""

from swarmctl.protocol.wire.queries import AS_IT_IS, ReadSlots
from swarmctl.protocol.wire.requests import DigestKey, ListPending, Reconcile
from tests.sim import knobs
from tests.sim.cluster import kind_of, only


def test_replicas_converge_under_a_floor_that_names_lost_entries(simulate):
    cluster = simulate(3, write=1)
    first, second = cluster.client("r1"), cluster.client("r2")
    first.append("log", 1, w="all")
    only(cluster)
    second.delete("log")
    cluster.run(0.2)
    first.append("log", 2)
    context = first.get("log").context
    cluster["r1"].wipe()
    second.delete("log", context=context)
    cluster["r1"].start()
    cluster.heal()

    cluster.converge(timeout=20)


def test_a_transfer_is_given_up_when_its_sender_comes_back_with_an_old_store(simulate):
    with knobs.turned("small pages"):
        cluster = simulate(2, write=1)
        cluster.partition("r2")
        for number in range(20):
            cluster.client("r1").put(f"k{number}", number)
            if number == 10:
                copy = cluster["r1"].copy_disk()
        cluster.heal()
        cluster.run_until(lambda: cluster["r2"].slots("k0"), "the first page", every=0.0005)
        cluster["r1"].power_off()
        cluster["r1"].put_back(copy)
        cluster["r1"].start()
        cluster.converge()
        assert list(cluster["r2"].store.progress.values()) == [11]


def test_inspecting_changes_nothing(simulate):
    cluster = simulate(2, write=1)
    cluster.intercept = lambda sender, receiver, message: message.tag in ("span", "progress")
    cluster.client("r1").put("k", 1)
    cluster.client("r2").put("k", 2)
    before = [(replica.contents(), dict(replica.store.progress)) for replica in cluster]
    operator = cluster.operator()
    for name, peer in (("r1", "r2"), ("r2", "r1")):
        assert operator.ask(name, Reconcile(peer, True)) == 1
        assert operator.ask(name, ReadSlots(AS_IT_IS, "k")).slots
        assert operator.ask(name, DigestKey("k")) != operator.ask(peer, DigestKey("k"))
        assert not operator.ask(name, ListPending())
    assert [(replica.contents(), replica.store.progress) for replica in cluster] == before


def test_a_replica_that_can_not_finish_a_pull_lags_however_many_new_writes_reach_it(simulate):
    cluster = simulate(3, write=2)
    cluster.partition("r3")
    for number in range(12):
        cluster.client("r1").put(f"large/{number}", bytes(2**20))
    cluster.intercept = lambda sender, _, message: (
        sender == "r3" and kind_of(message) == "pull" and not message.question.is_first
    )
    cluster.heal()
    writer = cluster.client("r2")
    for _ in range(100):
        writer.incr("n")
        cluster.run(0.1)
    assert cluster.client("r3").get("n", r=1).value > 50 and not cluster["r3"].slots("large/11")
    assert cluster["r3"].node.describe().lag_seconds > 5
    cluster.intercept = None
    cluster.converge()
    assert cluster["r3"].node.describe().lag_seconds == 0
