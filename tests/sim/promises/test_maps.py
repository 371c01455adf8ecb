"""Promise 14 on maps and sharded keys, whose `update`s write only what they change."""

import pytest

from swarmctl.model.errors import Conflict, LimitExceeded
from tests.sim.cluster import kind_of


def lagging(cluster, name):
    """That replica hears of no write unless it asks."""
    cluster.intercept = lambda _, receiver, message: receiver == name and kind_of(message) in ("span", "progress")


@pytest.fixture(params=["sharded", "made of fields"])
def cluster(simulate, request):
    """It holds the map `k`. r4 is no decider, and lags."""
    cluster = simulate(4)
    first = cluster.client("r1")
    if request.param == "sharded":
        first.put("k", {"a": "idle", "n": 5})
        first.shard("k", "map")
    else:
        first.set_field("k", "a", "idle")
        first.set_field("k", "n", 5)
    cluster.converge()
    lagging(cluster, "r4")
    return cluster


def test_an_update_that_sets_a_field_back_to_what_its_replica_still_shows_is_made(cluster):
    first, late = cluster.client("r1"), cluster.client("r4")
    first.update("k", lambda held: {**held, "a": "busy"})
    assert late.get("k").value["a"] == "idle"

    assert late.update("k", lambda held: {**held, "a": "idle"}).committed
    assert first.get("k", fresh=True).value == {"a": "idle", "n": 5}


def test_an_update_goes_on_from_the_latest_of_the_fields_that_it_only_reads(cluster):
    cluster.client("r1").update("k", lambda held: {**held, "a": "busy"})

    assert cluster.client("r4").update("k", lambda held: {**held, "n": held["a"]}).value == {"a": "busy", "n": "busy"}


def test_an_update_that_changes_nothing_succeeds(cluster):
    receipt = cluster.client("r4").update("k", lambda held: {**held, "n": max(held["n"], 3)})

    assert (receipt.committed, receipt.value) == (True, {"a": "idle", "n": 5})


def test_a_condition_that_changes_nothing_is_checked_against_every_field(cluster):
    late = cluster.client("r4")
    read = late.get("k")
    assert late.put("k", read.value, if_match=read.context).committed
    cluster.client("r1").update("k", lambda held: {**held, "a": "busy"})

    with pytest.raises(Conflict):
        late.put("k", read.value, if_match=read.context)


@pytest.mark.parametrize("kind", ["log", "map"])
def test_an_update_of_a_sharded_key_sends_only_its_change(simulate, monkeypatch, kind):
    cluster = simulate(3)
    client = cluster.client("r2")
    client.shard("k", kind)
    for n in range(40):
        client.append("k", "x" * 200) if kind == "log" else client.set_field("k", f"f{n}", "x" * 200)
    monkeypatch.setattr("swarmctl.model.limits.VALUE_BYTES", 4000)

    client.update("k", lambda held: [*held, "new"] if kind == "log" else {**held, "f3": "new"})

    value = client.get("k").value
    assert (len(value), value[40 if kind == "log" else "f3"]) == (41 if kind == "log" else 40, "new")
    assert len(client.last_intent.write.value) < 20
    assert len(client.last_intent.write.context.slots) <= 2


def test_one_write_that_would_add_more_entries_than_a_step_may_is_refused(simulate):
    client = simulate(3).client("r1")
    client.shard("k", "log")

    with pytest.raises(LimitExceeded, match="10,000"):
        client.update("k", lambda items: items + [0] * 10_001, default=[])
    assert not client.get("k").exists


@pytest.mark.parametrize(("kind", "value"), [("log", [1]), ("map", {"a": 1})])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_patch_is_refused_once_the_key_is_a_register_again(simulate, kind, value, is_deleted):
    cluster = simulate(3)
    client, other = cluster.client("r1"), cluster.client("r2")
    client.shard("k", kind)
    client.append("k", 1) if kind == "log" else client.set_field("k", "a", 1)
    cluster.converge()

    def add_one(held):
        if client.get("k").sharded:
            if is_deleted:  # then the register is as absent as it was
                other.delete("k")
            other.unshard("k")
            cluster.converge()
        return [*held, 2] if kind == "log" else {**held, "b": 2}

    client.update("k", add_one, default=type(value)([0] if kind == "log" else {"z": 0}))
    assert client.get("k").siblings == [add_one(([0] if kind == "log" else {"z": 0}) if is_deleted else value)]


def test_a_patch_is_refused_if_the_base_under_its_field_has_changed(simulate):
    cluster = simulate(3)
    client, other = cluster.client("r1"), cluster.client("r2")
    client.put("k", {"n": 1})
    client.shard("k", "map")

    def step(held):
        if held["n"] == 1:
            other.unshard("k")
            other.update("k", lambda _: {"n": 10})
            other.shard("k", "map")
        return {"n": held["n"] + 1}

    assert client.update("k", step).value == {"n": 11}
