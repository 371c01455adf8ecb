"""The statement behind `keys` and `scan`, which must tell the keys that are only a register from all others."""

import sqlite3
from contextlib import closing
from random import Random

import pytest

from swarmctl.model.slots import kinds
from swarmctl.model.slots.slot import Slot, Version
from swarmctl.replica.storage import schema
from swarmctl.replica.storage.schema import RowsDamaged
from tests.replica.test_store import MemoryWitness, new_database, opened


def slot(counter, value=b"\1", expires=None):
    return Slot({"a": counter}, (Version("a", counter, 0.0, "a", 1, value, expires),))


@pytest.mark.parametrize("seed", range(10))
def test_a_listing_agrees_with_looking_each_key_up(seed):
    draw, store, counters = Random(seed), opened(new_database(), MemoryWitness()), iter(range(1, 1000))
    odd = draw.choice((0.03, 0.3))
    with_data = set()
    for key in [f"k{number:02}" for number in range(40)]:
        for slot_id in (b"mx", b"my", kinds.REGISTER, b"sz"):
            if (draw.random() < odd) != (slot_id == kinds.REGISTER):
                value = None if draw.random() < odd else b"\1"
                store.put(key, slot_id, slot(next(counters), value, 9.0 if value and draw.random() < odd else None))
                with_data |= {key} if value else set()
    store.close()
    wanted = [(key, store.lone_register(key)) for key in sorted(with_data) if "k05" <= key < "k35"]
    assert any(body for _, body in wanted)
    for reverse in (False, True):
        in_order = wanted[:: -1 if reverse else 1]
        assert list(store.listing("k05", "k35", reverse)) == in_order
        names = store.listing("k05", "k35", reverse, with_values=False)
        assert [(key, bool(found)) for key, found in names] == [(key, bool(body)) for key, body in in_order]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("is_indexed", [False, True])
@pytest.mark.parametrize(
    ("slot_id", "odd"),
    [(b"mx", slot(99)), (b"sz", slot(99)), (kinds.REGISTER, slot(99, expires=9.0))],
    ids=["a slot before its register", "a slot after it", "a lifetime"],
)
def test_plain_names_end_before_a_key_that_is_more_than_a_register(slot_id, odd, is_indexed, reverse):
    store = opened(new_database(), MemoryWitness())
    for counter, key in enumerate("abcdefghi", 1):
        store.put(key, kinds.REGISTER, slot(counter))
    store.close()
    store.put("e", slot_id, odd)
    if is_indexed:
        store.close()

    assert "".join(store.plain_names("a", "z", reverse)) in (("ihg", "ihgf") if reverse else ("abc", "abcd"))


@pytest.mark.parametrize("copy", [bytes.index, bytes.rindex], ids=["in the table", "in the index"])
def test_a_listing_of_names_notices_one_that_is_damaged(tmp_path, copy):
    path, witness = tmp_path / "store", MemoryWitness()
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        schema.prepare(db, "swarm")
        (store := opened(db, witness)).put("the name", kinds.REGISTER, slot(1))
        store.put("x", kinds.REGISTER, slot(2))
        store.close()
    at = copy(content := path.read_bytes(), b"the name")
    path.write_bytes(content[:at] + b"T" + content[at + 1 :])
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        store = opened(db, witness)
        assert not list(store.plain_names("", "z", reverse=False))
        with pytest.raises(RowsDamaged):
            list(store.listing("", "z", with_values=False))
