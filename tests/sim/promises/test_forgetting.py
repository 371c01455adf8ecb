"""Promise 19: history goes, and promise 7 holds without it."""

import shutil
import sqlite3
from dataclasses import replace
from unittest.mock import patch

import pytest

from swarmctl.api.plan import Pause
from swarmctl.api.receipts import send_batch
from swarmctl.model.encoding.packing import pack
from swarmctl.model.errors import Conflict, InvalidInput, NotShardable, Unavailable
from swarmctl.model.keys.context import seal
from swarmctl.model.keys.write import put
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import covers
from swarmctl.model.slots.rows import Bundle
from swarmctl.protocol.forgetting import collection
from swarmctl.protocol.forgetting.rounds import COLLECT_EVERY
from swarmctl.protocol.wire.queries import ListKeys, ReadKey
from swarmctl.protocol.wire.replication import Dump
from swarmctl.protocol.wire.requests import Load, Reconcile
from swarmctl.replica.storage.migration import migrate
from tests.faults.old_store import STORES
from tests.sim import knobs
from tests.sim.cluster import Cluster, kind_of, only, swarm_config, without_pulls


def collect(cluster):
    cluster.run(3 * COLLECT_EVERY + 5)


def stale_copy(cluster, of="r3", writer="r1"):
    """It has a value whose tombstone has since been collected."""
    client = cluster.client(writer)
    client.put("kept", 1, w="all")
    client.put("gone", 1, w="all")
    copy = cluster[of].copy_disk()
    client.delete("gone")
    collect(cluster)
    assert all(list(replica.contents()) == ["kept"] for replica in cluster)
    return copy


def values(replica):
    return {key: len(slots[kinds.REGISTER].live) for key, slots in replica.contents().items()}


def test_tombstones_and_released_leases_go_only_once_every_replica_has_them(simulate):
    cluster = simulate(3, write=2)
    client = cluster.client("r1")
    client.put("k", 1, w="all")
    client.add("set", 1, w="all")
    client.run((first := client.claim("task")).release())
    cluster["r3"].stop()
    client.delete("k")
    client.discard("set", 1)

    collect(cluster)
    cluster.skip(30 * 86400)
    collect(cluster)
    assert cluster["r2"].node.describe().uncollected == 3

    cluster["r3"].start()
    collect(cluster)
    assert [replica.contents() for replica in cluster] == [{}] * 3
    assert client.claim("task").token > first.token


def test_a_sweep_gives_way_to_bulk_writes_but_ends_while_they_go_on(simulate):
    def put_all(client, keys):
        return send_batch(client.plans, [put(key, 1) for key in keys])

    def writing():
        while True:
            yield from put_all(writer, "abcde")
            yield Pause(0.01)

    def left():
        return sum(key.startswith("gone") for key in cluster["r1"].contents())

    cluster = simulate(3)
    client, writer = cluster.client("r1"), cluster.client("r1")
    client.run(put_all(client, [f"gone{n}" for n in range(500)]))
    client.delete_prefix("gone")
    cluster.run(COLLECT_EVERY + 5)
    with knobs.turned("small steps"), patch.object(collection, "_BULK_WRITES", 3):  # more than a step writes
        cluster.run_until(lambda: cluster["r1"].node.describe().uncollected < 500, "a sweep", every=0.002)
        task = writer.spawn(writing())
        cluster.run(1)
        assert left()
        cluster.run_until(lambda: not left(), "the end of the sweep", timeout=2, every=0.5)
        task.cancel()


def test_a_replica_that_answers_and_lacks_writes_holds_collection_up(simulate):
    cluster = simulate(3, write=2)
    cluster.intercept = lambda a, b, message: "r3" in (a, b) and kind_of(message) in ("span", "pull")
    cluster.client("r1").delete("k")
    collect(cluster)
    assert "k" in cluster["r1"].contents()


def test_a_lease_is_kept_until_every_replica_has_what_its_holder_wrote(simulate):
    cluster = simulate(4, write=2)
    holder = cluster.client("r4")
    lease = holder.claim("task")
    cluster.intercept = lambda a, b, m: (a, kind_of(m)) == ("r4", "span") or (b, kind_of(m)) == ("r4", "pull")
    holder.put("result", 1, w=1)
    holder.run(lease.release())
    collect(cluster)
    assert kinds.LEASE in cluster["r1"].slots("task")


@pytest.mark.parametrize("turned", [(), ("small pages", "small steps")], ids=["at once", "in pages"])
def test_a_store_from_before_the_collection_brings_nothing_back_and_keeps_its_own(simulate, turned):
    with knobs.turned(*turned):
        cluster = simulate(3)
        copy = stale_copy(cluster)
        cluster.partition("r3")
        cluster["r3"].put_back(copy)
        cluster["r3"].start()
        cluster.client("r3").put("own", 1, w=1)
        cluster.client("r3").put("gone", 2, context="", w=1)  # it travels with its deleted sibling
        cluster.heal()
        cluster.converge()
        assert [values(replica) for replica in cluster] == [{"kept": 1, "own": 1, "gone": 1}] * 3


@pytest.mark.parametrize("way", ["span", "pull", "anti-entropy", "salvage"])
def test_a_collected_value_does_not_come_back_from_a_store_that_is_behind(simulate, way):
    cluster = simulate(3)
    copy = stale_copy(cluster)
    passing = {"span": ("r3", "span"), "pull": ("r1", "pull"), "anti-entropy": ("r1", "pull")}.get(way)
    cluster.intercept = lambda a, b, m: "r3" in (a, b) and kind_of(m) in ("span", "pull") and (a, kind_of(m)) != passing
    cluster["r3"].put_back(copy)
    cluster["r3"].start()
    if way == "anti-entropy":
        cluster.run(1)
        cluster.operator().ask("r1", Reconcile("r3", False))
    else:
        cluster.client("r3").put("gone", 2, context="", w=2)
    if way == "salvage":
        cluster.operator().ask("r1", Load(cluster.operator().ask("r3", Dump({}, True)).bundle, {}))
    cluster.run(5)
    assert values(cluster["r3"])["gone"] == (1 if way == "anti-entropy" else 2), "it is still behind"
    assert values(cluster["r1"]).get("gone", 0) == (way in ("pull", "salvage"))


def test_a_span_takes_no_store_past_a_tombstone_that_it_can_no_longer_bring(simulate):
    cluster = simulate(4)
    copy = stale_copy(cluster, of="r4", writer="r2")  # r4 had the delete from its hub
    without_pulls(cluster)
    cluster["r4"].put_back(copy)
    cluster["r4"].start()
    cluster.run(3)
    assert not cluster.client("r2").put("later", 1, w="all").committed


def test_a_write_after_the_collection_does_not_shield_a_deleted_value(simulate):
    cluster = simulate(3)
    cluster.client("r3").put("k", "old", w="all")
    copy = cluster["r3"].copy_disk()
    cluster.client("r1").delete("k")
    cluster.run(1)
    cluster.operator().ask("r2", Dump({}, False))  # as a backup does, it holds r2's point still
    cluster.run_until(lambda: not cluster["r1"].slots("k"), "r1 to collect")
    cluster.intercept = lambda a, b, message: kind_of(message) in ("pull", "collect")
    cluster["r3"].put_back(copy)
    cluster["r3"].start()
    cluster.client("r1").put("k", "new", w="all")
    cluster.client("r3").put("k", "sibling", context="", w="all")
    assert cluster.client("r2").get("k").siblings == ["new", "sibling"]


def test_a_row_lost_to_damage_is_refilled_and_not_taken_for_a_collected_one(simulate):
    cluster = simulate(3)
    copy = stale_copy(cluster)
    cluster["r1"].damage("kept")
    cluster["r3"].put_back(copy)
    only(cluster, "r1>r3", "r3>r1")
    cluster.intercept = lambda a, b, message: a == "r1" and kind_of(message) == "pull"
    for name in ("r1", "r3"):
        cluster[name].start()
    cluster.run(5)
    assert values(cluster["r3"])["kept"] == 1 and cluster["r3"].node.describe().counters["pulls"]
    cluster.heal()
    cluster.intercept = None
    cluster.converge()
    assert values(cluster["r1"]) == {"kept": 1}


def test_a_value_that_arrives_from_another_old_store_during_a_purge_is_dropped_too(simulate):
    with knobs.turned("small steps"):
        cluster = simulate(3)
        client = cluster.client("r1")
        for key in "abcdef":
            client.put(key, 1, w="all")
        copy = cluster["r3"].copy_disk()
        old = cluster.operator().ask("r3", Dump({}, True)).bundle.rows()
        client.delete("a")
        collect(cluster)
        collect(cluster)

        def send_it_again(a, b, message):
            if kind_of(message) == "showslots" and not cluster["r3"].slots("a"):
                cluster["r3"].node._keyspace.merger.mend(old, {})

        cluster.intercept = send_it_again
        cluster["r3"].put_back(copy)
        cluster["r3"].start()
        cluster.converge()
        assert list(values(cluster["r3"])) == list("bcdef")


def test_a_pull_during_a_purge_takes_on_no_progress_over_what_it_left_out(simulate):
    cluster = simulate(3)
    client = cluster.client("r1")
    client.put("a", 1, w="all")
    oldest = cluster["r3"].copy_disk()
    client.put("b", 1, w="all")
    older, with_b = cluster["r2"].copy_disk(), dict(cluster["r2"].store.progress)
    client.delete("a")
    client.delete("b")
    collect(cluster)

    cluster.intercept = lambda a, b, message: kind_of(message) in ("showslots", "span") or {a, b} == {"r1", "r2"}
    cluster["r2"].put_back(older)
    cluster["r3"].put_back(oldest)
    cluster["r3"].start()
    cluster.run_until(lambda: cluster["r3"].node._keyspace.merger.is_fenced, "the purge")
    cluster["r2"].start()
    cluster["r3"].node._replication.pulls.pull("r2")
    cluster.run(3)
    assert not cluster["r3"].slots("b") and not covers(cluster["r3"].store.progress, with_b)

    cluster.intercept = None
    cluster.converge()
    assert [values(replica) for replica in cluster] == [{}] * 3


def test_a_transfer_goes_on_if_the_point_passes_it_meanwhile(simulate):
    with knobs.turned("small pages", "eager collection"):
        cluster = simulate(3, write=2)
        client, held = cluster.client("r1"), []
        for key in "abcdefgh":
            client.put(key, 1, w="all")
        cluster.run(3)
        cluster["r3"].wipe()

        def hold_later_pages(a, b, message):
            if a == "r3" and kind_of(message) == "pull" and not message.question.is_first:
                held.append((a, b, pack(message)))
                return True
            return b == "r3" and kind_of(message) == "span"

        cluster.intercept = hold_later_pages
        cluster["r3"].start()
        cluster.run_until(lambda: held, "a second page")
        client.delete("a", w=2)
        for name in ("r1", "r2"):  # as if r3 had vouched for it just before the wipe
            cluster[name].node._keyspace.collected.offer(cluster["r1"].store.progress)
        cluster.oracle.ever_durable["r3", "s3"].update(cluster["r1"].store.progress)
        cluster.run_until(lambda: not cluster[held[0][1]].slots("a"), "the collection")
        cluster.intercept = None
        cluster.deliver(*held[0])
        cluster.run_until(lambda: cluster["r3"].store.progress, "the transfer to end", every=0.001)
        assert list(values(cluster["r3"])) == list("bcdefgh")
        assert covers(cluster["r3"].store.progress, cluster["r3"].store.state.collected)


def test_a_span_does_not_turn_a_lost_row_into_a_delete(simulate):
    cluster = simulate(3, write=2)
    cluster.client("r1").put("k", 1, w="all")
    collect(cluster)
    cluster["r3"].damage("k")
    without_pulls(cluster)
    cluster["r3"].start()
    cluster.run(1)
    cluster.client("r1").put("k", 2, context="", w="all")
    cluster.intercept = None
    cluster.converge()
    assert cluster.client("r1").get("k").siblings == [1, 2]


def test_the_point_stands_still_while_a_backup_is_taken(simulate):
    cluster = simulate(3)
    cluster.client("r1").put("k", 1)
    copied = cluster.operator().ask("r1", Dump({}, True))
    cluster.client("r1").delete("k")
    cluster.run(2.5 * COLLECT_EVERY)
    assert not cluster["r2"].slots("k")
    assert [record.key for record in cluster.operator().ask("r1", Dump(copied.vector, True)).bundle.rows()] == ["k"]


def test_a_condition_holds_across_a_collection(simulate):
    cluster = simulate(3)
    client = cluster.client("r1")
    client.put("k", 1)
    present = client.get("k").context
    client.delete("k")
    absent = client.get("k").context
    collect(cluster)
    with pytest.raises(Conflict):
        client.put("k", 2, if_match=present)
    client.put("k", 3, if_match=absent)


def test_finished_actors_leave_clocks_and_contexts(simulate):
    cluster = simulate(3)
    client = cluster.client("r1")
    client.put("k", 0)
    first = client.get("k").context
    for number in range(5):
        cluster["r1"].power_off()
        cluster["r1"].start()
        client.put("k", number)
    old = client.get("k").context
    collect(cluster)
    assert len(client.get("k").context) == len(first) < len(old)
    client.put("k", "next", if_match=old)
    assert client.get("k").siblings == ["next"]


def test_a_key_made_again_after_its_collection_goes_on_past_its_old_depth(simulate):
    cluster = simulate(3)
    client = cluster.client("r1")
    client.put("k", 1)
    client.delete("k")
    depth = cluster["r1"].slots("k")[kinds.REGISTER].depth
    collect(cluster)
    client.put("k", 2)
    counters = cluster["r1"].node.describe().counters
    assert cluster["r1"].slots("k")[kinds.REGISTER].depth > depth
    assert counters["chained_writes"] == counters["depth_gained"] == 3


def test_reads_and_listings_pass_over_nothing_that_is_deleted_even_before_it_is_collected(simulate):
    cluster = simulate(3, write=2)
    cluster["r3"].stop()
    client = cluster.client("r1")
    for number in range(20):
        for op in ("put", "incr", "append"):
            getattr(client, op)(key := f"{op} {number}", 1)
            client.delete(key)
        client.add("set", number)
        client.discard("set", number)
    client.add("set", "left")
    client.run(client.claim("claimed").release())
    cluster.run(10)
    assert list(cluster["r1"].store.live_keys("")) == ["set"] and not list(cluster["r1"].store.leased_keys(""))
    assert client.ask("r1", ListKeys(1, "", "", 2)).rest is None
    assert len(client.ask("r1", ReadKey(1, "set")).slots) == 1


def test_a_store_of_format_1_sheds_its_tombstones(tmp_path):
    old = sqlite3.connect(shutil.copy(STORES / "format-1.sqlite3", tmp_path), isolation_level=None)
    migrate(old, "old-store")
    cluster = Cluster(replace(swarm_config(2), swarm_id="old-store"))
    cluster["r1"].put_back(old)
    old.close()
    cluster.start()
    before = list(cluster["r1"].store.live_keys(""))
    assert {"deleted", "lease"} <= cluster["r1"].contents().keys()
    collect(cluster)
    for replica in cluster:
        assert not replica.node.describe().uncollected and not {"deleted", "lease"} & replica.contents().keys()
        assert list(replica.store.live_keys("")) == before
    cluster.close()


def test_tokens_go_on_from_the_time_after_a_store_of_format_1(tmp_path):
    old = sqlite3.connect(shutil.copy(STORES / "format-1.sqlite3", tmp_path), isolation_level=None)
    migrate(old, "old-store")
    cluster = Cluster(replace(swarm_config(1, servers=1), swarm_id="old-store"))
    cluster["r1"].put_back(old)
    old.close()
    assert cluster.start().client("r1").claim("new").token > 10**15
    cluster.close()


def test_the_file_gives_its_space_back(simulate):
    cluster = simulate(1, servers=1)
    client = cluster.client("r1")

    def pages():
        return cluster["r1"].disk.execute("PRAGMA page_count").fetchone()[0]

    for number in range(40):
        client.put(str(number), bytes(200_000))
    assert pages() > 1500
    for number in range(40):
        client.delete(str(number))
    collect(cluster)
    assert pages() < 300


# Contexts


def large_set(cluster, size):
    for number in range(size):
        cluster.client("r1").add("set", number, w=2)
    return cluster.client("r1").get("set").context


def test_a_large_sets_context_is_small_and_deletes_only_what_it_saw(simulate):
    cluster = simulate(3)
    context, client = large_set(cluster, 40), cluster.client("r2")
    assert len(context) < 120
    client.add("set", 100)
    client.add("set", 0)
    with pytest.raises(Conflict):
        client.delete("set", if_match=context)
    client.delete("set", context=context)
    assert client.get("set").value == [0, 100]


def test_a_large_sets_condition_notices_an_element_that_left_no_trace(simulate):
    cluster = simulate(3)
    context, client = large_set(cluster, 20), cluster.client("r1")
    client.discard("set", 3)
    collect(cluster)
    with pytest.raises(Conflict):
        client.delete("set", if_match=context)
    client.delete("set", if_match=client.get("set").context)
    assert not client.get("set")


def test_a_context_that_sums_up_waits_for_a_replica_that_lacks_what_it_saw(simulate):
    cluster = simulate(3)
    cluster.partition("r3")
    context = large_set(cluster, 20)
    with pytest.raises(Unavailable, match="does not yet have all that the context saw"):
        cluster.client("r3").delete("set", context=context)
    cluster.heal()
    cluster.client("r3").delete("set", context=context, w="all")
    assert not cluster.client("r1").get("set")


def test_a_context_lists_what_its_replica_held_beyond_a_gap(simulate):
    cluster = simulate(3, write=2)
    large_set(cluster, 20)
    cluster.converge()
    cluster.partition("r3")
    for element in (100, 101):
        cluster.client("r1").add("set", element)
    *_, last = cluster.operator().ask("r1", Dump({}, True)).bundle.rows()
    cluster.operator().ask("r3", Load(Bundle.of([last]), {}))
    read = cluster.client("r3").get("set")
    cluster.client("r1").delete("set", context=read.context)
    assert read.value[-2:] == [19, 101] and cluster.client("r1").get("set").value == [100]


def test_a_large_dicts_context_is_small_and_still_writes_only_its_change_once_sharded(simulate):
    client, wide = simulate(3).client("r1"), {f"field-{number}": number for number in range(500)}
    client.put("k", wide)
    context = client.get("k").context
    client.shard("k", "map")
    client.set_field("k", "field-1", "theirs")
    client.put("k", wide | {"field-2": "ours"}, context=context)
    assert len(context) < 120
    assert client.get("k").value == wide | {"field-1": "theirs", "field-2": "ours"}


def test_a_context_of_the_last_release_still_works():
    cluster = Cluster(swarm_config(1, 1)).start()
    client = cluster.client("r1")
    client.put("k", 1)
    old = seal("k", (({kinds.REGISTER: (cluster["r1"].slots("k")[kinds.REGISTER].clock, 1)}, {}, {}, None), ("int", 1)))
    client.put("k", 2, if_match=old)
    client.delete("k")
    collect(cluster)
    with pytest.raises(Conflict):
        client.put("k", 3, if_match=old)
    cluster.close()


# Expiry


def test_a_value_expires_everywhere_and_a_watcher_sees_it_go(simulate):
    cluster = simulate(3)
    client, other = cluster.client("r1"), cluster.client("r3")
    client.put("cache", 1, ttl=5)
    client.put("renewed", 1, ttl=5)
    client.put("renewed", 2)
    read = other.get("cache")
    watching = other.spawn(other.plans.watch("cache"))
    assert read.expires == pytest.approx(cluster["r1"].wall + 5, abs=0.1) and other.get("renewed").expires is None
    cluster.partition("r3")
    cluster.run(4.5)
    assert other.get("cache")
    cluster.run(1.5)
    assert [each.key for each in other.keys("")] == ["renewed"] and not other.get("cache")
    assert [each.exists for each in watching.emitted] == [True, False]
    cluster.heal()
    collect(cluster)
    assert [list(replica.contents()) for replica in cluster] == [["renewed"]] * 3


def test_an_expired_value_fails_a_condition_and_spares_its_sibling(simulate):
    cluster = simulate(3)
    client = cluster.client("r1")
    cluster.client("r2").put("both", "stays")
    client.put("both", "goes", context="", ttl=1)
    client.put("k", 1, ttl=0.05)
    context = client.get("k").context
    cluster.run(0.05)
    with pytest.raises(Conflict):
        client.put("k", 2, if_match=context)
    client.put("k", 3, if_absent=True)
    collect(cluster)
    assert client.get("both").siblings == ["stays"]


def test_nothing_is_deleted_by_time_while_the_clocks_disagree(simulate):
    cluster = simulate(2, servers=2)
    cluster.client("r1").put("k", 1, ttl=10)
    cluster["r2"].skew += 3600
    cluster.run(60)
    assert all(replica.slots("k")[kinds.REGISTER].live for replica in cluster)


@pytest.mark.parametrize("ttl", [0, -1, True, "1h", float("nan"), float("inf")])
def test_a_ttl_that_is_no_lifetime_is_refused(simulate, ttl):
    with pytest.raises(InvalidInput, match="number of seconds"):
        simulate(1, servers=1).client("r1").put("k", 1, ttl=ttl)


def test_a_key_is_either_sharded_or_expires(simulate):
    client = simulate(1, servers=1).client("r1")
    client.put("k", 1, ttl=60)
    with pytest.raises(NotShardable, match="expires"):
        client.shard("k", "counter")
    client.put("k", 1)
    client.shard("k", "counter")
    with pytest.raises(NotShardable, match="ttl"):
        client.put("k", 2, context=client.get("k").context, ttl=60)


# Following a log


def test_a_watcher_of_a_log_is_sent_only_new_entries_and_stays_right(simulate):
    cluster = simulate(3)
    client, late = cluster.client("r1"), cluster.client("r3")
    watching = client.spawn(client.plans.watch("log"))

    def catch_up():
        cluster.converge()
        cluster.run(0.1)
        seen, whole = watching.emitted[-1], client.get("log")
        assert (seen.value, seen.context) == (whole.value, whole.context)

    for number in range(40):
        client.append("log", number)
    cluster.partition("r3")
    late.append("log", "late", w=1)
    reads, context = cluster["r1"].node.describe().counters["reads"], watching.emitted[9].context
    client.append("log", "last", w=2)
    cluster.heal()
    catch_up()
    assert watching.emitted[-1].value[-2:] == ["late", "last"]
    assert cluster["r1"].node.describe().counters["reads"] <= reads + 1

    client.delete("log", context=context)
    catch_up()
    assert len(watching.emitted[-1].value) == 32
