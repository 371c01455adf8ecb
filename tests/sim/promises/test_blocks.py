"""A long run of puts and deletes is made, sent and stored as a block, and comes to what its writes would one by one."""

from unittest.mock import patch

import pytest

from swarmctl.api.receipts import send_batch
from swarmctl.model.keys.write import delete, plain, put
from swarmctl.protocol import routing
from swarmctl.protocol.replication import push
from swarmctl.protocol.wire.replication import Span
from swarmctl.protocol.writes import blind
from swarmctl.replica.storage.store import INDEX_AFTER_SECONDS
from tests.sim import knobs
from tests.sim.cluster import without_pulls


@pytest.fixture(autouse=True)
def short_blocks():
    with patch.object(blind, "_FEWEST_IN_BLOCK", 3):
        yield


def send(client, writes):
    outcomes, refusal = client.run(send_batch(client.plans, writes))
    assert refusal is None
    return outcomes


def values(client, keys):
    return {read.key: sorted(read.siblings) for read in map(client.get, keys) if read.exists}


@pytest.mark.parametrize("is_indexed", [False, True])
@pytest.mark.parametrize(
    ("last", "wanted"),
    [(put("e", 5), {"e": [5]}), (put("a", 5), {"a": [5]}), (delete("set"), {}), (put("gone", 5), {"gone": [5]})],
    ids=["a new key", "a key again", "another kind", "a tombstone"],
)
def test_a_batch_in_blocks_does_what_each_write_would_by_itself(simulate, is_indexed, last, wanted):
    cluster, keys = simulate(3), ["a", "b", "c", "d", "e", "gone"]
    writer, readers = cluster.client("r1"), [cluster.client("r1"), cluster.client("r2")]
    for write in (put("a", 0), put("b", 0), plain("add", "set", None, None, b"\1"), put("gone", 0), delete("gone")):
        send(readers[1], [write])
    cluster.run(2 * INDEX_AFTER_SECONDS * is_indexed)
    watches = [reader.spawn(reader.plans.watch()) for reader in readers]
    cluster.run_until(lambda: all(watch.emitted for watch in watches), "the scans")
    assert [values(reader, keys) for reader in readers] == [{"a": [0], "b": [0]}] * 2

    send(writer, [put("a", 1), delete("b"), put("c", 3), put("d", 4), last])
    cluster.converge()

    wanted = {"a": [1], "c": [3], "d": [4]} | wanted
    assert cluster.oracle.checks["block kept"] == (0 if last.key == "a" else 2)
    for reader, watch in zip(readers, watches, strict=True):
        assert values(reader, keys) == wanted
        assert reader.get("set").exists == (last.key != "set")
        last_seen = {read.key: read.siblings for read in watch.emitted if read.key != "set"}
        assert last_seen == wanted | {"b": []}


@pytest.mark.parametrize("key", ["b", "new"])
def test_a_write_that_a_block_did_not_see_survives_it(simulate, key):
    cluster = simulate(3)
    writer, other = cluster.client("r1"), cluster.client("r3")
    send(writer, [put(name, 0) for name in "abc"])
    without_pulls(cluster)
    is_pull = cluster.intercept
    cluster.intercept = lambda sender, peer, sent: is_pull(sender, peer, sent) or (sender, type(sent)) == ("r3", Span)
    other.put(key, 7, w=1)

    assert all(each.committed for each in send(writer, [delete("a"), delete("b"), delete("c"), put("new", 1)]))

    assert cluster.oracle.checks["block merged"] == 1
    assert values(other, ["a", "b", "c", "new"]) == ({"b": [7], "new": [1]} if key == "b" else {"new": [1, 7]})


def test_a_block_that_comes_again_after_its_keys_were_collected_brings_none_back(simulate):
    with knobs.turned("eager collection"):
        cluster, spans = simulate(3), []
        client = cluster.client("r1")
        cluster.intercept = lambda sender, _, message: type(message) is Span and spans.append((sender, message))
        send(client, [put(name, 0) for name in "abc"])
        sender, span = spans[0]
        assert span.blocks
        send(client, [delete(name) for name in "abc"])
        cluster.run_until(lambda: not any(replica.contents() for replica in cluster), "the collection")

        cluster.send(sender, ["r2", "r3"], span)
        cluster.run(0.05)

        assert not any(replica.contents() for replica in cluster)


def test_a_span_has_the_writes_around_its_blocks_and_a_hub_passes_both_on(simulate):
    cluster = simulate(6)
    client = cluster.client("r1")
    without_pulls(cluster)
    counted = [plain("incr", name, None, None, 1) for name in "xyz"]

    send(client, [counted[0], *(put(name, 1) for name in "abc"), counted[1], *map(delete, "def"), counted[2]])
    cluster.run_until(cluster.is_converged, "the relays")

    assert cluster.oracle.checks["block kept"] == 2 * 5
    assert values(cluster.client("r6"), list("abcdefxyz")) == {name: [1] for name in "abcxyz"}


def test_a_bulk_write_is_fed_to_every_hub_and_relayed_before_it_outgrows_a_span(simulate):
    with patch.multiple(push, FEED_EVERY=60, RELAY_EVERY_PER_FOLLOWER=60, RELAY_AT_LEAST_EVERY=60, _SENT_AT_ONCE=3):
        cluster = simulate(6, write=2)
        client = cluster.client("r1")
        without_pulls(cluster)
        for names in ("abc", "def"):
            send(client, [put(name, 1) for name in names])
        cluster.run_until(cluster.is_converged, "the relays", timeout=1)

    assert len(cluster["r6"].contents()) == 6


def test_each_step_of_a_batch_is_sent_before_the_next_is_made(simulate):
    cluster, spans = simulate(3), []
    client = cluster.client("r1")
    cluster.weather.batching = 1.0  # so that time moves between a request and its flush
    cluster.intercept = lambda _, peer, message: type(message) is Span and peer == "r2" and spans.append(message)

    with patch.object(routing, "_WRITES_AT_ONCE", 3):
        send(client, [put(name, 1) for name in "abcdefghi"])

    assert [len(span.blocks) for span in spans if span.blocks] == [1, 1, 1]


def test_the_contention_log_and_the_metrics_count_a_block_as_its_writes(simulate):
    cluster = simulate(3)
    client = cluster.client("r1")
    send(client, [put("a", 1), put("b", 1), put("c", 1)])
    send(client, [put("a", 3), delete("b"), delete("c"), put("other", 1)])

    told = [(each.shape, each.delta, {each.key: each.depth, **each.alike}) for each in cluster["r1"].attempts]
    assert told == [
        ("create", 0, {"a": 1, "b": 1, "c": 1}),
        ("delta", 2, {"a": 2}),
        ("delete", 0, {"b": 2, "c": 2}),
        ("create", 0, {"other": 1}),
    ]
    assert cluster.oracle.checks["block kept"] == 4
    assert [replica.node.describe().counters["depth_gained"] for replica in cluster] == [7, 7, 7]
