"""Increments that reach a replica together share a dot, and each still counts once and in its order."""

import pytest

from swarmctl.api.plan import ask
from swarmctl.model.errors import WrongKind
from swarmctl.model.keys import write as writes
from swarmctl.model.keys.write import Ticket
from swarmctl.protocol.wire.requests import MakeWrite


@pytest.fixture
def client(simulate):
    """All that it sends at once arrives in one step, behind another write."""
    cluster = simulate(3)
    cluster.weather.batching = 1.0
    return cluster.client("r1")


def at_once(client, *plans):
    client.spawn(client.plans.put("ahead", 1))
    return [client.spawn(plan) for plan in plans]


def test_increments_that_arrive_together_count_once_each_however_often_they_are_sent(client):
    client.cluster.oracle._check_outcome = lambda *_: None  # it takes each request for a write of its own

    def incr(by):
        request = MakeWrite(Ticket(b"%d" % by, 1), writes.plain("incr", "k", None, None, by))
        return ask(request)

    outcomes = [task.finish() for task in at_once(client, incr(1), incr(10), incr(100), incr(10))]
    assert {(each.counter, each.committed) for each in outcomes} == {(2, True)}
    client.cluster["r1"].restart()
    assert client.run(incr(1)).committed
    assert client.cluster.client("r2").get("k").value == 111


def test_a_delete_does_not_overtake_the_increments_before_it(client):
    plans = client.plans
    for task in at_once(client, plans.incr("k"), plans.incr("k"), plans.delete("k"), plans.incr("k", 5)):
        assert task.finish().committed
    assert client.get("k").value == 5


def test_each_of_them_hears_of_a_refusal_and_each_is_in_the_contention_log(client):
    client.put("text", "a")
    tasks = at_once(client, *(client.plans.incr(key) for key in ("text", "k", "text", "k")))
    for task in tasks[::2]:
        with pytest.raises(WrongKind):
            task.finish()
    assert all(task.finish().committed for task in tasks[1::2])
    assert [each.key for each in client.cluster["r1"].attempts] == ["text", "ahead", "k", "k"]


@pytest.mark.parametrize("large", [1e16, 2**63, 0.1])
def test_a_deleted_counter_starts_afresh_however_much_it_had_counted(simulate, large):
    cluster = simulate(3)
    client = cluster.client("r1")
    for _ in range(3):
        client.incr("k", large)
        client.delete("k")
    client.incr("k", 1)
    read = client.get("k")
    client.incr("k", 2)
    cluster.converge()

    assert repr(cluster.client("r2").get("k").value) == "3"
    cluster.client("r2").delete("k", context=read.context)
    assert repr(cluster.client("r2").get("k").value) == "2"
