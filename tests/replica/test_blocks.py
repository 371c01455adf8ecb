"""A store that takes blocks whole, against one that takes the same writes as rows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmctl.model.slots import kinds
from swarmctl.model.slots.blocks import Block, block_of
from swarmctl.model.slots.rows import Bundle
from swarmctl.model.slots.slot import EMPTY, Version, written
from swarmctl.replica.storage import checksums, schema, slot_queries
from swarmctl.replica.storage.store import INDEX_AFTER_SECONDS
from swarmctl.replica.storage.touched import TouchedKeys
from tests.replica.test_store import KEYS, MemoryWitness, commit, new_database, opened
from tests.support.strategies import seeded

ACTORS = ("r1#1", "r1#2", "r2#1")


def issued(store, actor, writes):
    """The block of as many of the first as the store finds fit; None for none."""
    if not (before := store.registers_for_block(list(writes), 1)):
        return None
    count = len(before.ids)
    first = Version(actor, store.progress.get(actor, 0) + 1, 1.0, "agent", 1, None)
    block, _ = block_of(first, list(writes)[:count], list(writes.values())[:count], before)
    store.issue_block(block, before.ids)
    return Block.out_of(Bundle.of(block))


def contents(store):
    by_dot = [list(store.since(actor, 0)) for actor in ACTORS]
    return [store.roots(), by_dot, store.tops(), list(store.listing("", "\U0010ffff")), store.count_history()]


runs = st.dictionaries(st.sampled_from(KEYS), st.sampled_from([b"\1", b"\2", None]), min_size=1)


@seeded
@given(st.lists(st.tuples(st.sampled_from(ACTORS), runs, st.booleans()), max_size=8), st.sampled_from([1, 99]))
def test_a_block_leaves_the_tables_as_its_rows_would_and_outlasts_a_crash(steps, fewest_neighbours):
    files = [(new_database(), MemoryWitness()) for _ in range(3)]
    writer, peer, by_rows = stores = [opened(*each) for each in files]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slot_queries, "_FEWEST_NEIGHBOURS", fewest_neighbours)
        for actor, writes, is_in_order in steps:
            for store in stores:
                store._queries.presence.tick()
            if block := issued(writer, actor, dict(sorted(writes.items())) if is_in_order else writes):
                assert peer.put_block(block)
                assert not peer.put_block(block), "the rows that it replaces are gone"
                for counter, key in enumerate(block.keys, block.first):
                    before = by_rows.get(key, kinds.REGISTER)
                    version = Version(actor, counter, 1.0, "agent", before.depth + 1, writes[key])
                    by_rows.put(key, kinds.REGISTER, slot := written(before, version))
                    assert writer.get(key, kinds.REGISTER) == peer.get(key, kinds.REGISTER) == slot
    progress = dict(writer.progress)
    for store in stores:
        commit(store)

    writer, peer, by_rows = [opened(*each) for each in files]
    assert contents(writer) == contents(peer) == contents(by_rows)
    assert writer.progress == progress
    assert [checksums.mend(db) for db, _ in files[:2]] == [0, 0]


def test_a_crash_before_the_commit_takes_back_a_block_and_its_dots():
    db, witness = new_database(), MemoryWitness()
    issued(store := opened(db, witness), ACTORS[0], {"a": b"\1"})
    commit(store)
    before = contents(store)
    issued(store, ACTORS[0], {"a": None, "b": b"\2"})

    store = opened(db, witness)

    assert (contents(store), store.progress) == (before, {ACTORS[0]: 1})


def test_a_block_is_not_made_over_a_damaged_row():
    db, witness = new_database(), MemoryWitness()
    issued(store := opened(db, witness), ACTORS[0], {"a": b"\1", "b": b"\1"})
    db.execute("UPDATE slots SET body = (SELECT body FROM slots WHERE key = 'a') WHERE key = 'b'")

    with pytest.raises(schema.RowsDamaged):
        store.registers_for_block(["a", "b"], 1)


def test_those_who_follow_a_store_are_told_of_a_block_and_it_is_kept_only_for_a_while():
    store, actor = opened(new_database(), MemoryWitness()), ACTORS[0]
    store.followers.append(follower := TouchedKeys())
    issued(store, actor, {"a": b"\1", "b": None})
    assert follower.keys == {"a", "b"}
    assert not store.can_read_at_once("a")

    store.maintain(0.0)
    assert [len(store.blocks_since(actor, after)) for after in (0, 1)] == [1, 0]
    store.maintain(2.0)
    assert not store.blocks_since(actor, 0)


def test_a_store_that_only_listens_commits_its_blocks_together_a_few_seconds_later():
    writer, file = opened(new_database(), MemoryWitness()), (new_database(), MemoryWitness())
    commit(listener := opened(*file))
    commits = file[1].mark.commits
    for now, key in enumerate("ab"):
        block = issued(writer, ACTORS[0], {key: b"\1"})
        assert listener.put_block(block)
        listener.advance(block.actor, block.last)
        listener.maintain(now)
        listener.commit()
    assert (file[1].mark.commits, listener.can_read_at_once("a")) == (commits, False)

    listener.maintain(2 * INDEX_AFTER_SECONDS)
    listener.commit()

    assert file[1].mark.commits == commits + 1
    listener = opened(*file)
    assert (contents(listener), listener.progress) == (contents(writer), writer.progress)


def test_keys_that_make_no_block_leave_the_journal_as_it_is():
    store = opened(new_database(), MemoryWitness())
    issued(store, ACTORS[0], {"large": bytes(5000)})
    store.put("small", kinds.REGISTER, written(EMPTY, Version("x", 1, 1.0, "agent", 1, b"\1")))

    assert store.registers_for_block(["small", "large"], 2) is None
    assert store.unindexed_keys() == ["small"]
