"""Each kind of key, on real replicas. Writes on the cut-off side take w=1, so as not to wait for a quorum."""

from contextlib import nullcontext

import pytest

import swarmctl
from tests.support.waiting import wait_for


def test_a_key_that_was_never_written_does_not_exist(a, key):
    read = a.get(key)
    assert (read.exists, read.kind, read.value, read.siblings) == (False, None, None, [])


def test_a_committed_write_is_on_two_servers_and_a_majority_read_finds_it(a, replicas, key):
    receipt = a.put(key, {"model": "qwen", "raw": b"\xff", "none": None})
    assert receipt.committed
    assert receipt.copies >= 2
    assert len(receipt.servers) >= 2
    assert replicas.connect("c1").get(key, r="majority").value == {"model": "qwen", "raw": b"\xff", "none": None}


def test_none_is_a_value(a, key):
    a.put(key, None)
    assert a.get(key).exists


def test_concurrent_writes_are_siblings_until_a_write_has_seen_both(a, b, apart, key):
    with apart():
        a.put(key, "left", w=1)
        b.put(key, "right")
    read = a.get(key)
    assert (read.siblings, read.value) == (["left", "right"], "right") == (b.get(key).siblings, b.get(key).value)
    assert [version.writer for version in read.versions] == ["a1", "b1"]
    b.put(key, "both", context=read.context)
    assert a.get(key, r="all").siblings == ["both"]


def test_a_context_replaces_only_what_it_saw(a, replicas, key):
    a.put(key, 1)
    context = a.get(key).context
    replicas.connect("a2").put(key, 2)
    a.put(key, 3, context=context)
    assert a.get(key).siblings == [2, 3]


def test_if_match_refuses_once_the_key_has_moved_on(a, key):
    a.put(key, 1, if_match="")
    context = a.get(key).context
    a.put(key, 2, if_match=context)
    for stale in (context, ""):
        with pytest.raises(swarmctl.Conflict):
            a.put(key, 3, if_match=stale)
    assert a.get(key).siblings == [2]


def test_update_merges_siblings_oldest_first(a, key):
    a.put(key, "x", context="")
    a.put(key, "y", context="")
    a.update(key, str.upper, merge="".join)
    assert a.get(key).siblings == ["XY"]


def test_update_of_a_field_merges_its_siblings_as_a_registers(a, b, apart, key):
    def add_one(counts):
        return counts | {"n": counts["n"] + 1}

    a.set_field(key, "other", 0)
    with apart():
        a.set_field(key, "n", 500, w=1)
        b.set_field(key, "n", 10)
    with pytest.raises(swarmctl.Conflict, match="2 siblings"):
        a.update(key, add_one)
    assert a.update(key, lambda counts: counts | {"other": 1}).value == {"n": 10, "other": 1}
    a.update(key, add_one, merge=lambda maps: max(maps, key=lambda counts: counts["n"]))
    assert a.update(key, add_one).value == {"n": 502, "other": 1}


def test_a_repeated_update_gives_what_it_stored_though_its_function_would_now_raise(a, key):
    def spend(left):
        if left < 25:
            raise LookupError("spent")
        return left - 25

    for op_id, left in (("first", 25), ("second", 0)):
        receipts = [a.update(key, spend, default=50, op_id=op_id) for _ in range(2)]
        assert [(each.value, each.repeated) for each in receipts] == [(left, False), (left, True)]
    assert a.update(key, spend, op_id="first").value is None
    with pytest.raises(LookupError):
        a.update(key, spend, op_id="third")


@pytest.mark.parametrize(("kind", "seed"), [("counter", 0), ("log", []), ("map", {"a": 1})])
@pytest.mark.parametrize("options", [{}, {"if_absent": True}], ids=["put", "if_absent"])
def test_a_sharded_key_that_was_deleted_can_be_seeded_once(a, key, kind, seed, options):
    a.put(key, seed)
    a.shard(key, kind)
    a.update(key, {"counter": lambda n: n + 1, "log": lambda items: [*items, 1], "map": lambda _: {"a": 2}}[kind])
    a.delete(key, w="all")
    a.put(key, seed, **options)
    assert (a.get(key).kind, a.get(key).value) == (kind, seed)
    with pytest.raises(swarmctl.Conflict if options else swarmctl.NotShardable):
        a.put(key, seed, **options)


def test_update_gives_up_at_its_deadline(a, replicas, key):
    rival = replicas.connect("a2")
    with pytest.raises(swarmctl.Conflict, match="contention-report"):
        a.update(key, lambda _: rival.put(key, "theirs").key, merge=swarmctl.latest, deadline=0.05)
    assert a.get(key).siblings == ["theirs"]


def test_a_counter_keeps_every_increment_and_a_delete_takes_only_those_it_saw(a, b, apart, key):
    a.incr(key, 5)
    b.incr(key, -2)
    with apart():
        assert a.get(key).value == 3
        a.delete(key, w=1)
        assert not a.get(key).exists
        b.incr(key, 10)
    assert a.get(key).value == b.get(key).value == 10


def test_an_add_beats_a_concurrent_discard(a, b, apart, key):
    for element in ("x", 10, 9, {"a": 1}):
        a.add(key, element)
    with apart():
        a.add(key, "x", w=1)
        b.discard(key, "x")
        b.discard(key, {"a": 1})
    assert a.get(key).value == b.get(key).value == [9, 10, "x"]


def test_writers_of_different_fields_do_not_conflict(a, b, apart, key):
    a.set_field(key, "gone", 0)
    with apart():
        a.set_field(key, "left", 1, w=1)
        b.set_field(key, "", 2)
        b.delete_field(key, "gone")
    assert a.get(key).value == {"left": 1, "": 2}


def test_agents_that_share_a_replica_have_a_row_each(a, replicas, key):
    a.put(key, "old", own=True)
    a.put(key, "first", own=True)
    replicas.connect("a2").put(key, "second", own=True)
    read = a.get(key)
    assert (read.kind, read.value, read.rows) == ("per-agent", "second", {"a1": "first", "a2": "second"})


def test_a_log_has_one_order_and_its_cursor_misses_no_late_entry(a, b, apart, key):
    with apart():
        a.append(key, "early", w=1)
        b.append(key, "later")
        page = b.entries(key)
    assert a.get(key).value == b.get(key).value == ["early", "later"]
    assert [(entry.value, entry.writer) for entry in page] == [("later", "b1")]
    rest = a.entries(key, cursor=page.cursor)
    assert [entry.value for entry in rest] == ["early"]
    assert not a.entries(key, cursor=rest.cursor).entries


def test_entries_come_in_pages(a, key):
    for number in range(5):
        a.append(key, number)
    first = a.entries(key, limit=3)
    rest = a.entries(key, cursor=first.cursor, limit=2)
    assert ([each.value for each in [*first, *rest]], first.more, rest.more) == ([0, 1, 2, 3, 4], True, False)


def test_a_rollup_on_both_sides_of_a_partition_counts_each_entry_once(a, b, replicas, apart):
    a.append("kept/both", {"model": "q", "tokens": 1})
    with apart():
        a.append("kept/both", {"model": "q", "tokens": 2}, w=1)
        b.append("kept/both", {"model": "q", "tokens": 4})
        for name in "abab":
            replicas.admin(name, "rollup", "kept/both")
    rows = a.summary("kept/both")
    assert rows == b.summary("kept/both")
    assert (sum(row.count for row in rows), sum(row.measures["tokens"].sum for row in rows)) == (3, 7)


def test_a_schedule_rolls_up_and_prunes_by_itself(a, b):
    for tokens in range(10):
        a.append("pruned/log", {"tokens": tokens})
    wait_for(lambda: not b.get("pruned/log", r="all").exists, "the entries to be pruned")
    assert sum(row.measures["tokens"].sum for row in b.summary("pruned/log")) == 45


def test_deleted_entries_are_still_counted(a, replicas):
    a.append("kept/deleted", {"tokens": 1})
    a.delete("kept/deleted")
    a.append("kept/deleted", {"tokens": 2})
    replicas.admin("a", "rollup", "kept/deleted")
    assert a.get("kept/deleted").value == [{"tokens": 2}]
    assert sum(row.count for row in a.summary("kept/deleted")) == 2


WRITES = {
    "register": lambda swarm, key, **options: swarm.put(key, 1, **options),
    "counter": lambda swarm, key, **options: swarm.incr(key, **options),
    "set": lambda swarm, key, **options: swarm.add(key, 1, **options),
    "map": lambda swarm, key, **options: swarm.set_field(key, "f", 1, **options),
    "per-agent": lambda swarm, key, **options: swarm.put(key, 1, own=True, **options),
    "log": lambda swarm, key, **options: swarm.append(key, 1, **options),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_key_takes_another_kind_only_after_a_delete(a, key, kind):
    for other in WRITES.keys() - {kind}:
        WRITES[kind](a, key)
        with pytest.raises(swarmctl.WrongKind, match=f"is a {kind}"):
            WRITES[other](a, key)
        a.delete(key)
        assert a.keys(key) == []
        WRITES[other](a, key)
        assert (a.get(key).kind, a.keys(key)) == (other, [swarmctl.KeyInfo(key, other)])
        a.delete(key)


def test_a_key_made_as_two_kinds_keeps_both(a, b, apart, key):
    with apart():
        a.incr(key, 7, w=1)
        b.put(key, "text")
    read = a.get(key)
    assert (read.kind, read.value, read.other_kinds) == ("register", "text", {"counter": 7})


@pytest.mark.parametrize(
    ("kind", "start", "step", "end"),
    [
        ("counter", 10, lambda value, agent: value + 1, 13),
        ("log", ["old"], lambda value, agent: [*value, agent], ["old", "a1", "b1", "a1"]),
        ("map", {"old": 0, "b1": 0}, lambda value, agent: {**value, agent: 1}, {"old": 0, "a1": 1, "b1": 1}),
    ],
)
def test_once_sharded_concurrent_updates_all_count_and_an_undo_keeps_them(a, b, apart, key, kind, start, step, end):
    a.put(key, start)
    a.shard(key, kind)
    with apart() if kind != "map" else nullcontext():  # a map's fields are updated atomically, by the deciders
        for swarm in (a, b):
            swarm.update(key, lambda value, agent=swarm.agent: step(value, agent), w=1)
    read = a.get(key, fresh=True)
    a.put(key, step(read.value, "a1"), context=read.context)
    assert (a.get(key).kind, a.get(key).siblings) == (kind, [end])
    with pytest.raises(swarmctl.NotShardable):
        a.put(key, start)
    a.unshard(key)
    assert (b.get(key, r="all").kind, b.get(key).siblings) == ("register", [end])


def test_an_undo_keeps_the_increments_that_it_did_not_see(a, b, apart, key):
    a.put(key, 10)
    a.shard(key, "counter")
    with apart():
        b.unshard(key)
        a.update(key, lambda n: n + 5, w=1)
    assert a.get(key).value == 15
    a.update(key, lambda n: n * 2, merge=max)
    assert b.get(key, r="all").siblings == [30]


def test_an_undo_of_per_agent_rows_keeps_each_as_a_sibling(a, b, key):
    a.shard(key, "per-agent")
    a.put(key, "from a")
    b.put(key, "from b")
    with pytest.raises(swarmctl.NotShardable, match="plain `put`"):
        a.update(key, str.upper)
    a.unshard(key)
    assert a.get(key).siblings == ["from a", "from b"]


def test_a_field_of_the_base_can_be_removed_from_a_sharded_map(a, key):
    a.put(key, {"x": 1, "y": 2, "z": 3})
    a.shard(key, "map")
    a.delete_field(key, "x")
    a.update(key, lambda value: {"z": value["z"]}, merge=swarmctl.latest)
    assert a.get(key).value == {"z": 3}


def test_a_counter_adds_floats_and_stays_an_integer_until_it_meets_one(a, b, key):
    a.incr(key, 2**60 + 1)
    assert a.get(key).value == 2**60 + 1
    a.incr(key, -(2**60))
    b.incr(key, 0.25)
    assert a.get(key, r="all").value == 1.25
    for step in (float("nan"), float("inf"), 1e300, True, "1"):
        with pytest.raises(swarmctl.InvalidInput):
            a.incr(key, step)
