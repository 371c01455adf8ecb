"""The store against a dict, through commits, indexing and crashes."""

import itertools
import resource
import sqlite3
from contextlib import closing
from random import Random
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmctl.model.encoding.packing import pack
from swarmctl.model.errors import InvalidInput
from swarmctl.model.limits import MIB
from swarmctl.model.slots import kinds
from swarmctl.model.slots.rows import Row, row_of
from swarmctl.model.slots.slot import EMPTY, Version, unpacked, written
from swarmctl.protocol.runtime.storage import DedupRecord
from swarmctl.replica.storage import checksums, presence, schema, slot_queries
from swarmctl.replica.storage.recovery import StoreFile
from swarmctl.replica.storage.store import Store
from swarmctl.replica.storage.witness import WitnessFile
from tests.support.strategies import seeded

KEYS = ("a", "a\0", "ab", "é", "\U0001f600")
SLOT_IDS = (kinds.REGISTER, b"mx", b"my", b"sz")


class MemoryWitness:
    mark = None

    def last(self):
        return self.mark

    def record(self, mark):
        self.mark = mark


def new_database():
    db = sqlite3.connect(":memory:", isolation_level=None)
    schema.prepare(db, "swarm")
    return db


def opened(db, witness):
    return Store(db, witness, "swarm", Random())


def commit(store):
    store.commit(is_required=True)


def assert_holds(store, slots):
    assert list(store.keys("")) == sorted({key for key, _ in slots})
    for key in KEYS:
        expected = sorted((slot_id, slot) for (each, slot_id), slot in slots.items() if each == key)
        assert list(store.scan(key, b"", kinds.END)) == expected
        assert store.tags(key) == {slot_id[:1] for slot_id, _ in expected}
        assert [store.get(key, slot_id) for slot_id in SLOT_IDS] == [slots.get((key, i), EMPTY) for i in SLOT_IDS]
    for key, body in store.small_lone_registers(KEYS).items():
        assert list(store.scan(key, b"", kinds.END)) == [(kinds.REGISTER, unpacked(body))]
    for actor in "xy":
        dots = sorted((slot.clock[actor], row_of(*place, slot)) for place, slot in slots.items() if actor in slot.clock)
        assert list(store.since(actor, 0)) == dots
        assert not dots or list(store.since(actor, dots[0][0])) == dots[1:]


puts = st.tuples(st.sampled_from(KEYS), st.sampled_from(SLOT_IDS), st.sampled_from("xy"), st.booleans())


@seeded
@given(st.lists(puts | puts | st.sampled_from(["commit", "index", "crash", "look", "drop", "tick"]), max_size=30))
def test_it_reads_as_a_dict_would_and_a_crash_loses_only_what_was_not_committed(steps):
    db, witness = new_database(), MemoryWitness()
    store, slots, durable = opened(db, witness), {}, {}
    for number, step in enumerate(steps, 1):
        if step == "commit":
            commit(store)
            durable = dict(slots)
        elif step == "index":
            store.roots()
        elif step == "crash":
            store, slots = opened(db, witness), dict(durable)
        elif step == "tick":
            store._queries.presence.tick()
        elif step == "look":
            assert_holds(store, slots)
        elif step == "drop":
            doomed = [place for place in slots if place[0] == "a" and place[1][:1] == b"m"]
            assert store.drop("a", b"m", b"n", 10) == len(doomed)
            slots = {place: slot for place, slot in slots.items() if place not in doomed}
        else:
            key, slot_id, actor, is_packed = step
            version = Version(actor, 200 * number, 0.0, actor, 1, b"\x01")
            before = slots.get((key, slot_id), EMPTY)
            slot = slots[key, slot_id] = written(before, version)
            if is_packed:
                ((kept, replaced),), left = store.put_newer([row := row_of(key, slot_id, slot), Row(*row)])
                assert (kept, replaced.clock, left) == (row, before.clock, [row])
            else:
                store.put(key, slot_id, slot)
    assert_holds(store, slots)

    direct = opened(new_database(), MemoryWitness())
    for place, slot in slots.items():
        direct.put(*place, slot)
    assert store.roots() == direct.roots(), "digests depend on the content alone, not on how it got there"
    commit(store)
    assert checksums.mend(db) == 0


def test_rows_that_come_packed_are_journalled_replayed_and_indexed_without_being_unpacked():
    db, witness = new_database(), MemoryWitness()
    slots = [written(EMPTY, Version("x", n, 0.0, "x", 1, b"\1" if n % 2 else None)) for n in range(1, 300)]
    rows = [row_of(f"k{n}", kinds.REGISTER, slot) for n, slot in enumerate(slots)]
    with patch.object(Row, "slot", None), patch.object(slot_queries, "_decoded", None):
        store = opened(db, witness)
        assert store.put_newer(rows) == ([(row, EMPTY) for row in rows], [])
        commit(store)
        store = opened(db, witness)
        assert [row for _, row in store.since("x", 0)] == rows
        store.close()
    assert [store.get(row.key, row.slot_id) for row in rows] == slots
    assert checksums.mend(db) == 0


ODD_ONES = {
    "none": [],
    "a key between": [("k20+", kinds.REGISTER, b"\1", None)],
    "a set in its place": [("k20", kinds.REGISTER, None, None), ("k20", b"sz", b"\1", None)],
    "a second kind": [("k20", b"sz", b"\1", None)],
    "a second kind of the last": [("k49", b"sz", b"\1", None)],
    "a deleted field": [("k20", b"mx", None, None)],
    "a tombstone": [("k20", kinds.REGISTER, None, None)],
    "a ttl": [("k20", kinds.REGISTER, b"\1", 5.0)],
    "a large value": [("k20", kinds.REGISTER, bytes(5000), None)],
}


@pytest.mark.parametrize("odd", ODD_ONES)
def test_keys_that_follow_each_other_are_found_in_one_pass_as_they_are_one_by_one(odd):
    db, witness, keys = new_database(), MemoryWitness(), [f"k{n}" for n in range(10, 50)]
    store = opened(db, witness)
    plain = [(key, kinds.REGISTER, key.encode(), None) for key in keys]
    for counter, (key, slot_id, value, expires) in enumerate(plain + ODD_ONES[odd], 1):
        store.put(key, slot_id, written(store.get(key, slot_id), Version("x", counter, 0.0, "x", 1, value, expires)))
    store.close()
    queries = opened(db, witness)._queries

    def found(keys):
        places = [(key, kinds.REGISTER) for key in keys]
        return [*queries.held_with_registers(keys), *queries.small_lone_bodies(keys), *queries.find(places)]

    assert bool(queries._neighbours(keys)) == (odd == "none")
    assert sorted(found(keys), key=repr) == sorted([each for key in keys for each in found([key])], key=repr)


@pytest.mark.parametrize("value", [b"\1", None], ids=["a value", "a tombstone"])
def test_keys_that_lie_far_apart_are_found_without_a_scan_of_those_between(value):
    def instructions(count):
        db, witness, steps = new_database(), MemoryWitness(), []
        store, keys = opened(db, witness), [f"k{n:05}" for n in range(count)]
        for n, key in enumerate(keys, 1):
            store.put(key, kinds.REGISTER, written(EMPTY, Version("x", n, 0.0, "x", 1, value if n == 2 else b"\1")))
        store.close()
        queries = opened(db, witness)._queries
        db.set_progress_handler(lambda: steps.append(1), 10)
        assert len(list(queries.held_with_registers(keys[:: count // 40]))) == 40
        return len(steps)

    assert instructions(4000) < 1.2 * instructions(400)


def test_a_load_that_nobody_waits_for_is_indexed_and_committed_later_and_no_read_shows_it_before():
    db, witness = new_database(), MemoryWitness()
    commit(store := opened(db, witness))
    store.note_sync()
    store.put_newer([row_of("k", kinds.REGISTER, written(EMPTY, Version("x", 1, 0.0, "x", 1, bytes(3 * MIB))))])
    store.commit()
    store.note_sync()
    assert not store.unindexed_keys() and not store.needs_sync and not store.can_read_at_once("k")
    for now in (0.0, 10.0):
        store.maintain(now)
        store.commit()
    store.note_sync()
    assert store.can_read_at_once("k") and opened(db, witness).get("k", kinds.REGISTER).live


def test_a_new_key_or_slot_takes_no_statement_and_none_that_is_held_is_taken_for_new(monkeypatch):
    monkeypatch.setattr(presence, "ROWS_PER_TICK", 3)
    db, witness, slots, counters = new_database(), MemoryWitness(), {}, itertools.count(1)

    def write(key, slot_id, value):
        slots[key, slot_id] = written(
            slots.get((key, slot_id), EMPTY), Version("x", next(counters), 0.0, "x", 1, value)
        )
        store.put(key, slot_id, slots[key, slot_id])
        store.close()

    store = opened(db, witness)
    for place in itertools.product("abcd", (kinds.REGISTER, b"mx", b"cx")):
        write(*place, b"\1")
    store = opened(db, witness)
    store.maintain(0.0)
    write("d", b"mx", None)  # these two move rows to a shelf that the filling has passed
    write("d", b"zx", pack((99, 1)))
    write("0", b"my", b"\1")
    for _ in range(5):
        store.maintain(0.0)
    store._cache.clear()
    assert {place: store.get(*place) for place in slots} == slots

    db.set_trace_callback((statements := []).append)
    for number in range(100):
        assert not store.tags(f"new/{number}") and store.get("a", b"m%d" % number) is EMPTY
    assert len(statements) < 10


def test_the_witness_tells_the_latest_store_from_an_old_copy_and_a_new_one(tmp_path):
    db, witness = new_database(), WitnessFile(tmp_path / "witness")
    store = opened(db, witness)
    assert store.provenance == "replaced"
    commit(store)
    db.backup(old_copy := sqlite3.connect(":memory:", isolation_level=None))
    store.advance("x", 1)
    commit(store)

    assert opened(db, witness).provenance == "unbroken"
    assert opened(old_copy, witness).provenance == "replaced"
    assert opened(new_database(), witness).provenance == "replaced"
    assert opened(db, MemoryWitness()).provenance == "rebooted"


def test_an_operation_is_remembered_for_a_day_of_running_time():
    store = opened(new_database(), MemoryWitness())
    store.remember(b"early", DedupRecord(0, "x", 1))

    def run_until(now):
        store.maintain(now)
        store.remember(b"later", DedupRecord(0, "x", 2))
        store.close()

    run_until(0.0)
    run_until(24 * 3600 - 1.0)
    assert store._tables.operation(b"early") == DedupRecord(0, "x", 1)
    run_until(24 * 3600 + 1.0)
    assert store._tables.operation(b"early") is None


def test_another_swarms_store_is_refused():
    with pytest.raises(InvalidInput, match="another swarm"):
        Store(new_database(), MemoryWitness(), "other", Random())


@pytest.mark.parametrize("edit", ["DELETE FROM slots", "UPDATE slots SET key = 'other'"])
def test_a_row_removed_by_hand_is_known_before_the_store_serves_and_our_own_removals_are_not_blamed(tmp_path, edit):
    def reopened(file):
        file.close()
        return file.open()

    with closing(StoreFile(tmp_path / "store.sqlite3", MemoryWitness(), "swarm", Random())) as file:
        store = file.open()
        for counter, slot_id in enumerate([b"ca#1", b"mx"], 1):
            store.issue("k", slot_id, written(EMPTY, Version("a#1", counter, 0.0, "a", 0, b"\1")), "a#1", counter)
        store.drop("k", b"m", b"n", 1)
        store.close()
        assert reopened(file).provenance == "unbroken"

        file.close()
        with closing(sqlite3.connect(file.path, isolation_level=None)) as db:
            db.execute(edit)
        store = file.open()
        assert store.provenance == "damaged"
        store.close()
        assert reopened(file).provenance == "unbroken"


def test_checking_a_sound_store_needs_no_room(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store", isolation_level=None)) as db:
        schema.prepare(db, "swarm")
        opened(db, MemoryWitness()).close()
        if db.in_transaction:
            db.execute("COMMIT")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        assert checksums.mend(db) == 0
        assert (tmp_path / "store-wal").stat().st_size == 0


def test_a_large_write_that_the_disk_refuses_is_not_blamed_on_another_program(tmp_path, caplog):
    with closing(StoreFile(tmp_path / "store.sqlite3", MemoryWitness(), "swarm", Random())) as file:
        store = file.open()
        large = Version("a#1", 1, 0.0, "a", 0, bytes(4 * MIB))  # more than SQLite's cache holds
        store.issue("k", kinds.REGISTER, written(EMPTY, large), "a#1", 1)
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, before[1]))
        try:
            with pytest.raises(sqlite3.OperationalError) as refused:
                store.commit()
            store = file.open(refused.value)
            with pytest.raises(OSError):
                file.check_room(2 * MIB)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert "Free some space" in store.error and "checking every row" not in caplog.text
        store.end_snapshot()
        file.check_untouched()


@pytest.mark.parametrize("fewest_neighbours", [1, 2], ids=["in one pass", "sought"])
@pytest.mark.parametrize("wrong_id", [b"\3", b"\x42"], ids=["another row", "no row"])
def test_no_look_up_or_listing_trusts_an_index_that_leads_astray(tmp_path, monkeypatch, wrong_id, fewest_neighbours):
    monkeypatch.setattr(slot_queries, "_FEWEST_NEIGHBOURS", fewest_neighbours)

    def row(key, counter):
        return row_of(key, kinds.REGISTER, written(EMPTY, Version("x", counter, 0.0, "x", 1, b"\1")))

    path, witness = tmp_path / "store", MemoryWitness()
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        schema.prepare(db, "swarm")
        store = opened(db, witness)
        store.put_newer([row(f"key-{number}", number) for number in (1, 2, 3)])
        store.close()
    whole, entry = path.read_bytes(), b"key-2" + kinds.REGISTER
    assert whole.count(entry + b"\2") == 1
    path.write_bytes(whole.replace(entry + b"\2", entry + wrong_id))

    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        with pytest.raises(schema.RowsDamaged):
            opened(db, witness).put_newer([row("key-2", 4)])
        with pytest.raises(schema.RowsDamaged):
            list(opened(db, witness)._queries.listing("k", "l", reverse=False, with_values=False))
