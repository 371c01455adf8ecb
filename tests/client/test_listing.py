import asyncio
import threading
import time

import pytest

from swarmctl.model.errors import InvalidInput


def values(entries):
    return [entry.value for entry in entries]


@pytest.mark.parametrize("padding", [0, 200_000], ids=["in one page", "in several"])
def test_the_last_entries_and_those_since_a_time_are_the_end_of_the_log(replicas, a, b, key, padding):
    a.append(key, "deleted")
    a.delete(key, w="all")
    for number in range(12):
        (a if number % 3 else b).append(key, [number, "x" * padding], w="all")
        if number == 5:
            replicas.sync()  # which moves these into the tables, while the rest are only in the journal
    whole = a.entries(key).entries

    for last in (1, 7, 12, 50):
        assert a.entries(key, last=last).entries == whole[-last:]
    for start in (0, 1, 5, 11):
        assert a.entries(key, since=whole[start].time).entries == whole[start:]
    assert a.entries(key, since=whole[5].time, limit=2).entries == whole[5:7]
    assert a.entries(key, since=whole[9].time, last=5).entries == whole[9:]
    assert a.entries(key, cursor=a.entries(key, limit=10).cursor, last=5).entries == whole[10:]

    tail, nothing = a.entries(key, last=1), a.entries(key, since=time.time() + 60)
    b.append(key, "later", w="all")
    assert not tail.more and not nothing.entries
    assert [values(a.entries(key, cursor=page.cursor)) for page in (tail, nothing)] == [["later"]] * 2


@pytest.mark.parametrize("later", [[], [3, 4]])
def test_a_list_that_was_sharded_as_a_log_gives_its_earlier_items_first(a, key, later):
    a.put(key, [0, 1, 2])
    a.shard(key, "log")
    for item in later:
        a.append(key, item)
    whole = a.get(key).value
    assert whole == [0, 1, 2, *later] == values(a.entries(key))

    pages = [a.entries(key, limit=2)]
    while pages[-1].more:
        pages.append(a.entries(key, limit=2, cursor=pages[-1].cursor))
    assert [values(page) for page in pages] == [whole[at : at + 2] for at in range(0, len(whole), 2)]
    for last in (1, 3, 9):
        assert values(a.entries(key, last=last)) == whole[-last:]

    ends = [pages[-1], a.entries(key, last=1), a.entries(key, since=time.time() + 60)]
    a.append(key, "next")
    assert [values(a.entries(key, cursor=page.cursor)) for page in ends] == [["next"]] * 3


def test_a_log_that_is_not_there_has_no_last_entries(a, key):
    assert a.entries(key, last=3).entries == a.entries(key, since=0).entries == []


def test_keys_are_listed_in_reverse_and_deleted_by_prefix(replicas, a, key):
    names = [f"{key}/{name}" for name in (*(f"{number:04}" for number in range(1100)), "é", "\U0010ffff" * 2)]
    with a.batch() as batch:
        for name in (*names[::2], f"{key}.", f"{key}0"):
            batch.put(name, 1)
    replicas.sync()
    with a.batch() as batch:
        for name in names[1::2]:
            batch.incr(name, op_id="once")
    a.delete(names.pop(500))

    assert [info.key for info in a.keys(f"{key}/", reverse=True)] == names[::-1]
    assert [read.key for read in a.scan(f"{key}/", reverse=True)] == names[::-1]
    assert [info.key for info in a.keys(f"{key}/", after=names[9], limit=2, reverse=True)] == [names[8], names[7]]
    assert a.keys(reverse=True) == a.keys()[::-1]

    assert a.delete_prefix(f"{key}/").deleted == len(names)  # on a busy machine, so many may be pending
    assert [info.key for info in a.keys(key)] == [f"{key}.", f"{key}0"]
    replicas.sync()
    done = a.delete_prefix(key)
    assert (done.deleted, done.committed) == (2, True)


def test_bulk_reads_agree_with_get_on_keys_that_are_more_than_a_register(replicas, a, key):
    names = [f"{key}/{name}" for name in ("brief", "claimed", "gone", "large", "log", "plain", "set", "sharded", "ttl")]
    brief, claimed, gone, large, log, plain, members, sharded, ttl = names
    for name in (claimed, gone, plain, sharded):
        a.put(name, 1)
    a.put(brief, 1, ttl=0.001)
    a.put(ttl, 1, ttl=600)
    a.put(large, "x" * 600_000)
    a.shard(sharded, "counter")
    a.delete(gone)
    for number in range(3):
        a.append(log, "x" * 300_000)
        a.add(members, number)
    with a.claim(claimed, ttl=600):
        for number in range(2):
            replicas.sync()  # which moves them into the tables
            if number:
                a.put(plain, 2)
                a.put(gone, 2)
            reads = [a.get(name) for name in names]
            live = [read for read in reads if read]
            assert len(live) == 7 + number
            # A key that is gone is compared by name, since its tombstone may come or go between two reads.
            assert [it or it.key for it in a.get_many([*names, plain])] == [
                it or it.key for it in (*reads, a.get(plain))
            ]
            assert list(a.scan(f"{key}/")) == live == list(a.scan(f"{key}/", reverse=True))[::-1]
            assert [(info.key, info.kind) for info in a.keys(f"{key}/")] == [(read.key, read.kind) for read in live]
    assert a.get_many([]) == []
    assert [read.key for read in a.get_many(map(str, range(2500)))] == list(map(str, range(2500)))


def test_a_watch_ends_at_its_timeout(replicas, a, b, key):
    async def at_once():
        async with replicas.connect_async("a2") as client:
            return [read.value async for read in client.watch(key, timeout=0)]

    a.put(key, 1)
    assert asyncio.run(at_once()) == [1]
    began = time.monotonic()
    assert [read.value for read in a.watch(key, timeout=0.3)] == [1]
    assert time.monotonic() - began >= 0.3

    changes = a.watch(key, timeout=60)
    assert next(changes).value == 1
    (writer := threading.Thread(target=a.put, args=[key, 2])).start()
    assert next(changes).value == 2
    writer.join()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda a: a.entries("k", last=0), "`last` is a whole number"),
        (lambda a: a.entries("k", since="1h"), "seconds since the epoch"),
        (lambda a: a.entries("k", since=time.time() * 1000), "seconds since the epoch"),
        (lambda a: next(a.watch(timeout=-1)), "`timeout` is a number"),
        (lambda a: a.get_many("ab"), "a list of keys"),
        (lambda a: a.delete_prefix(""), "prefix is empty"),
    ],
)
def test_a_bad_argument_is_named(a, call, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        call(a)
