"""Writes that reach a replica in one step, batch or import share their bookkeeping, and each keeps its promises."""

from contextlib import closing
from itertools import count
from unittest.mock import patch

import pytest

from swarmctl.api import deletion
from swarmctl.api.deletion import Deleted
from swarmctl.api.plan import ask
from swarmctl.api.receipts import send_batch
from swarmctl.model.errors import Unavailable
from swarmctl.model.keys.write import Ticket, delete, plain, put
from swarmctl.model.slots import kinds
from swarmctl.model.slots.rows import Bundle, row_of
from swarmctl.model.slots.slot import EMPTY, Version, written
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.reads import answers
from swarmctl.protocol.replication import push
from swarmctl.protocol.wire.queries import ListKeys
from swarmctl.protocol.wire.replication import Dump
from swarmctl.protocol.wire.requests import ListPending, Load, MakeBatch
from swarmctl.replica.storage.store import INDEX_AFTER_SECONDS
from tests.sim import knobs
from tests.sim.cluster import Cluster, swarm_config, without_pulls


@pytest.fixture
def cluster(simulate):
    return simulate(3)


def test_a_batch_that_arrives_twice_is_made_once(cluster):
    cluster.oracle._check_outcome = lambda *_: None  # it takes each request for a write of its own
    client = cluster.client("r1")
    batch = MakeBatch(Ticket(b"lane", 1), [plain("incr", "k", None, None, 10**n) for n in range(4)])

    assert [size for size, _ in client.run(ask(batch)).runs] == [4]
    assert all(each.committed for each in client.run(ask(batch)).outcomes)
    assert client.get("k").value == 1111


def test_a_run_of_writes_ends_at_one_that_is_refused_or_wants_other_copies(cluster):
    writes = [put("a", 1), put("b", 1), put("c", 1, w=1), put("d", 1), plain("incr", "a", None, None, 1), put("e", 1)]
    client = cluster.client("r1")

    answer = client.run(ask(MakeBatch(Ticket(b"lane", 1), writes)))

    assert [(size, outcome.copies) for size, outcome in answer.runs] == [(2, 3), (1, 1), (1, 3)]
    assert answer.refusal.name == "WrongKind"
    assert [*cluster["r1"].contents()] == [*"abcd"]


def test_writes_that_share_a_step_wait_for_the_last_of_them(cluster):
    cluster.weather.batching = 1.0
    client = cluster.client("r1")

    receipts = [task.finish() for task in [client.spawn(client.plans.put(key, 1)) for key in "abc"]]

    assert {(each._outcome.counter, each.committed) for each in receipts} == {(3, True)}
    assert cluster["r1"].node._replication.quorum.waiting == 0


def loaded(cluster, number, life=None):
    version = Version("import#1", number, cluster["r1"].wall, "import", 1, b"\1")
    bundle = Bundle.of([row_of(f"k{number}", kinds.REGISTER, written(EMPTY, version))])
    return cluster.operator().ask("r1", Load(bundle, {"import#1": number}, life))


def test_an_import_is_pushed_to_the_deciders_and_stays_one_load_ahead_of_them():
    with closing(Cluster(swarm_config(3, write=2)).start()) as cluster:
        without_pulls(cluster)
        cluster["r3"].lateness = 0.1
        for number in (1, 2, 3):
            assert loaded(cluster, number) == 1
            assert all(replica.store.progress.get("import#1", 0) >= number - 1 for replica in cluster)


def test_a_replica_that_restarted_takes_no_more_of_an_import():
    with closing(Cluster(swarm_config(3)).start()) as cluster:
        life = cluster.operator().ask("r1", Dump({}, False)).life
        assert loaded(cluster, 1, life) == 1
        cluster["r1"].restart()
        with pytest.raises(Unavailable, match="restarted"):
            loaded(cluster, 2, life)
        assert cluster["r1"].store.progress["import#1"] == 1


@pytest.mark.parametrize("where", ["cached", "unindexed", "indexed"])
def test_a_run_of_blind_writes_does_what_each_would_by_itself(cluster, where):
    client, reader, other = cluster.client("r1"), cluster.client("r1"), cluster.client("r2")
    made = [put("a", 0), put("b", 0), plain("add", "set", None, None, b"\1"), put("gone", 0), delete("gone")]
    other.run(send_batch(other.plans, made))
    if where == "indexed":
        cluster["r1"].stop()
        cluster["r1"].start()
    cluster.run(1)
    if where == "cached":
        reader.get_many(["a", "b", "set", "gone"])
    watch = reader.spawn(reader.plans.watch())
    cluster.run_until(lambda: watch.emitted, "the scan")
    cluster["r1"].store._cache = cluster["r1"].store._cache if where == "cached" else {}
    before = cluster.oracle.checks["blind"]

    run = [put("new", 1), put("a", 1), delete("b"), put("new", 2), put("gone", 3), delete("set"), put("set", 4)]
    assert client.run(send_batch(client.plans, run))[1] is None

    assert cluster.oracle.checks["blind"] - before == 5
    cluster.converge()
    wanted = {"a": [1], "gone": [3], "new": [2], "set": [4]}
    assert {read.key: read.siblings for read in other.get_many([*wanted, "b"]) if read.exists} == wanted
    assert {read.key: read.siblings for read in watch.emitted} == wanted | {"b": []}


def test_the_contention_log_is_told_each_key_of_a_run_with_its_change_and_depth(cluster):
    client = cluster.client("r1")
    client.run(send_batch(client.plans, [put("a", 1), put("b", 1), put("c", 1)]))
    client.run(send_batch(client.plans, [put("a", 3), delete("b"), delete("c"), delete("new"), put("other", 1)]))
    told = [(each.shape, each.delta, {each.key: each.depth, **each.alike}) for each in cluster["r1"].attempts]
    assert told == [
        ("create", 0, {"a": 1, "b": 1, "c": 1}),
        ("delta", 2, {"a": 2}),
        ("delete", 0, {"b": 2, "c": 2, "new": 1}),
        ("create", 0, {"other": 1}),
    ]


def test_a_long_pull_leaves_to_spans_what_they_bring_and_no_more(cluster):
    client, behind = cluster.client("r1"), cluster["r3"]
    client.put("first", 0)
    cluster.partition("r3")
    client.run(send_batch(client.plans, [put(f"k{number}", number, w=2) for number in range(20)]))
    cluster.heal()
    with knobs.turned("small pages"), patch.object(push, "PAGES_IN_A_SPAN", 1000):
        cluster.run_until(cluster.is_converged, "the pull")
        assert len(behind.contents()) == 21

        behind.lateness, writer = 0.05, client.spawn(putting_for_ever(client))
        cluster.run(1)
        pull = []
        behind._step(lambda node: pull.append(node._replication.pulls.pull("r1")))
        cluster.run_until(lambda: pull[0].done, "the pull, while the writes go on", timeout=5)
        writer.cancel()


def putting_for_ever(client):
    for number in count():
        yield from client.plans.put(f"k{number}", number, w=2)


def test_a_decider_with_a_full_disk_does_not_hold_a_batch_of_deletes_past_its_timeout(cluster):
    client = cluster.client("r1")
    client.run(send_batch(client.plans, [put(f"k{number}", number) for number in range(40)]))
    cluster["r3"].stop()
    cluster["r3"].start(disk_is_full=True)
    cluster.run(1)

    with knobs.turned("small steps"):  # with which these stand for the 10,000 of a full batch
        assert client.delete_prefix("k", w=2) == Deleted(40, committed=True)


@pytest.mark.parametrize("keys", [300, 350])  # with the first, the last page of the listing is empty
@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_delete_in_several_batches_is_pending_until_all_of_them_have_their_copies(cluster, keys, is_cut_off):
    client = cluster.client("r1")
    client.run(send_batch(client.plans, [put(f"k{number}", number) for number in range(keys)]))
    batches = count()

    def cut_off_after_the_first(*arguments):
        if next(batches) and is_cut_off:
            cluster.partition("r1")
        return send_batch(*arguments)

    with patch.multiple(deletion, BATCH_WRITES=100, send_batch=cut_off_after_the_first):
        assert client.delete_prefix("k") == Deleted(keys, committed=not is_cut_off)

    live = sum(bool(slots[kinds.REGISTER].live) for slots in cluster["r3"].contents().values())
    pending = sum(run.last - run.first + 1 for run in cluster.operator().ask("r1", ListPending()))
    assert live == pending == (keys - 100 if is_cut_off else 0)


@pytest.mark.parametrize(
    ("padding", "counter_at", "sizes"),
    [(0, None, [30, 20]), (0, 3, [30, 20]), (0, 14, [15, 30, 5]), (48, None, [20, 20, 10])],
    ids=["registers", "an early counter", "a late counter", "long names"],
)
def test_a_page_of_names_is_long_only_with_registers_and_within_its_bytes(cluster, padding, counter_at, sizes):
    client, names = cluster.client("r1"), [f"k{n:03}" + "é" * padding for n in range(50)]
    writes = [plain("incr", key, None, None, 1) if n == counter_at else put(key, 1) for n, key in enumerate(names)]
    client.run(send_batch(client.plans, writes))
    cluster.run(2 * INDEX_AFTER_SECONDS)

    pages, after = [], ""
    with patch.multiple(answers, NAMES_PER_PAGE=30, KEYS_PER_PAGE=10), patch.object(key_view, "PAGE_BYTES", 2000):
        while after is not None:
            page, after = client.run(ask(ListKeys(None, "k", after, 1000, False)))
            pages.append(list(page))

    assert [len(page) for page in pages] == sizes
    assert [key for page in pages for key in page] == names
