"""Reads that take several requests, with something happening between two of them."""

from contextlib import suppress
from types import SimpleNamespace

import pytest

from swarmctl.api.plan import Call, Emit
from swarmctl.model.errors import Unavailable
from swarmctl.model.slots import kinds
from swarmctl.model.swarm.config import RollupRule
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.wire.queries import ReadKey, ReadKeys
from swarmctl.protocol.wire.requests import RollUp


@pytest.fixture(autouse=True)
def one_slot_to_a_page(monkeypatch):
    monkeypatch.setattr(key_view, "PAGE_BYTES", 1)


def interrupted(plan, before):
    """The plan, with the plan `before(number, call)` run ahead of each of its calls, which count from 1."""
    answer, number = None, 0
    while True:
        try:
            call = plan.send(answer)
        except StopIteration as finished:
            return finished.value
        if type(call) is Call:
            yield from before(number := number + 1, call) or ()
        answer = yield call


def restart_r1(cluster, *, is_wiped, is_cut_off=True, before_call=2):
    def restart(number, call):
        if number == before_call:
            if is_cut_off:
                cluster.partition("r1")
            cluster["r1"].kill()
            if is_wiped:
                cluster["r1"].wipe()
            cluster["r1"].start()

    return restart


def scanning(plans, r=None):
    scan, found, answer = plans.scan(r=r), {}, None
    with suppress(StopIteration):
        while True:
            step = scan.send(answer)
            found |= {read.key: read.value for read in step.items} if type(step) is Emit else {}
            answer = yield step
    return found


@pytest.fixture
def cluster(simulate):
    """It holds a log, with an entry and a summary for each of three writers."""
    cluster = simulate(3, write=3, rollups=[RollupRule("log", every=3600)])
    for number in (1, 2, 3):
        assert cluster.client(f"r{number}").append("log", number).committed
    cluster.converge()
    cluster.operator().ask("r1", RollUp("log"))
    cluster.converge()
    return cluster


READS = {
    "get": lambda plans: plans.get("log"),
    "scan": scanning,
    "summary": lambda plans: plans.summary("log"),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_paged_read_outlasts_a_restart(cluster, read):
    client = cluster.client("r1")
    whole = client.run(read(client.plans))
    assert client.run(interrupted(read(cluster.client("r1").plans), restart_r1(cluster, is_wiped=False))) == whole
    assert cluster.blocked


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_paged_read_raises_rather_than_go_on_in_an_empty_store(cluster, read):
    with pytest.raises(Unavailable):
        cluster.client("r1").run(interrupted(read(cluster.client("r1").plans), restart_r1(cluster, is_wiped=True)))


def test_a_scan_goes_on_in_a_store_that_is_refilled(cluster):
    assert cluster.client("r1").put("first page", 0).committed
    wipe = restart_r1(cluster, is_wiped=True, is_cut_off=False)
    assert cluster.client("r1").run(interrupted(scanning(cluster.client("r1").plans, "majority"), wipe)) == {
        "first page": 0,
        "log": [1, 2, 3],
    }


def test_a_watcher_does_not_take_a_lost_store_for_a_delete(cluster):
    client = cluster.client("r1")

    def wipe(number, call):
        if watch.emitted and type(call.request) is ReadKeys and not cluster.oracle.losses:  # it has heard of the change
            restart_r1(cluster, is_wiped=True, is_cut_off=False, before_call=number)(number, call)

    watch = SimpleNamespace(emitted=[])
    watch = client.spawn(interrupted(client.plans.watch(), wipe))
    cluster.run_until(lambda: watch.emitted, "the scan")
    cluster.run(0.1)
    assert cluster.client("r2").append("log", 4)
    cluster.run_until(lambda: len(watch.emitted) > 1, "the change")
    assert cluster.oracle.losses
    assert [read.value for read in watch.emitted] == [[1, 2, 3], [1, 2, 3, 4]]


def test_a_read_in_pages_does_not_see_half_of_an_undo(simulate):
    client = simulate(1, servers=1).client("r1")
    client.shard("k", "log")
    client.append("k", 1)
    client.unshard("k")
    client.shard("k", "log")
    client.append("k", 2)

    def undo(number, call):
        if type(call.request) is ReadKey and (call.request.bookmark or b"").startswith(kinds.ENTRY):
            yield from client.plans.unshard("k")

    read = client.run(interrupted(client.plans.get("k"), undo))
    assert (read.value, client.get("k").sharded) == ([1, 2], None)
