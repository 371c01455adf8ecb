"""Each stated limit: what is at it works, and what is past it is refused and changes nothing."""

import re
import resource
from contextlib import ExitStack
from functools import reduce
from pathlib import Path

import pytest

from swarmctl.model import limits
from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import InvalidInput, LimitExceeded, Overloaded, SwarmError
from swarmctl.model.keys.write import Ticket, Write
from swarmctl.protocol.wire.requests import MakeWrite
from swarmctl.replica.askers import WRITES_PER_AGENT
from tests.faults.raw import Raw
from tests.support.waiting import wait_for

LARGEST = bytes(limits.VALUE_BYTES - 5)  # its encoding has a header


def nested(depth):
    return reduce(lambda value, _: [value], range(depth), 0)


@pytest.fixture(scope="module")
def client(trio):
    return trio.connect()


@pytest.mark.parametrize(
    "write",
    [
        lambda client, text: client.put(text, 1),
        lambda client, text: client.set_field("fields", text, 1),
        lambda client, text: client.incr("steps", op_id=text),
    ],
    ids=["key", "field", "op_id"],
)
def test_the_length_of_a_name_is_counted_in_bytes(client, write):
    longest = "é" * (limits.KEY_BYTES // 2)
    assert write(client, longest).wait(30)
    with pytest.raises(LimitExceeded, match="1,025 bytes, and the limit is 1,024"):
        write(client, longest + "x")


@pytest.mark.parametrize(
    ("at", "past"),
    [(LARGEST, LARGEST + b"x"), (nested(limits.NESTING), nested(limits.NESTING + 1))],
    ids=["size", "depth"],
)
def test_a_value_at_the_limit_replicates_and_one_past_it_is_refused(trio, client, at, past):
    assert client.put("value", at).wait(30)
    with pytest.raises(LimitExceeded):
        client.put("value", past)
    assert trio.connect("agent-3").get("value", r=2).value == at


@pytest.mark.parametrize(
    "write",
    [
        Write("put", "k" * (limits.KEY_BYTES + 1), value=encode(1)),
        Write("put", "unchecked", value=encode(LARGEST) + b"x"),
        Write("put", "unchecked", op_id="o" * (limits.KEY_BYTES + 1), value=encode(1)),
        Write("set_field", "unchecked", value=encode(1), field="f" * (limits.KEY_BYTES + 1)),
    ],
    ids=["key", "value", "op_id", "field"],
)
def test_the_replica_does_not_rely_on_the_client_to_check(trio, client, write):
    with Raw(trio.endpoint("agent-1")).admitted("agent-1") as raw:
        _, (name, _), _ = raw.ask((1, MakeWrite(Ticket(b"unchecked", 1), write)))
    assert name == "LimitExceeded"
    assert not client.get("unchecked").exists


def test_siblings_are_capped_for_a_write_and_never_for_a_merge(trio, client):
    far = trio.connect("agent-3")
    trio.cut("s3")
    try:
        for writer in (client, far):
            with writer.batch() as batch:
                for number in range(limits.SIBLINGS):
                    batch.put("siblings", [writer.agent, number], context="", w=1)
            with pytest.raises(LimitExceeded, match=r"100 siblings.*swarmctl resolve"):
                writer.put("siblings", "one more", context="")
    finally:
        trio.heal()
    wait_for(lambda: len(client.get("siblings").siblings) == 2 * limits.SIBLINGS, "both sides' siblings")
    assert client.put("siblings", "resolved", context=client.get("siblings").context).wait(30)
    assert far.get("siblings", r=2).siblings == ["resolved"]


def test_siblings_are_capped_in_bytes_too(trio, client):
    for _ in range(limits.SIBLING_BYTES // limits.VALUE_BYTES):
        receipt = client.put("heavy", LARGEST, context="")
    with pytest.raises(LimitExceeded, match="16,777,216 bytes"):
        client.put("heavy", LARGEST, context="")
    assert receipt.wait(60)
    assert trio.connect("agent-2").get("heavy", r=2).siblings == [LARGEST] * 4


def test_a_batch_is_limited_in_writes_and_in_bytes(client):
    def send(count, write):
        batch = client.batch()
        for _ in range(count):
            write(batch)
        return batch.send()

    with pytest.raises(LimitExceeded, match="at most 10,000 writes"):
        send(limits.BATCH_WRITES + 1, lambda batch: batch.incr("batched"))
    with pytest.raises(LimitExceeded, match=r"limit is 16,777,216\. Send smaller batches"):
        send(5, lambda batch: batch.put("batched", LARGEST))
    assert len(send(limits.BATCH_WRITES, lambda batch: batch.incr("batched"))) == limits.BATCH_WRITES
    assert client.get("batched").value == limits.BATCH_WRITES


def test_a_request_over_the_limit_is_refused_at_its_first_four_bytes(trio):
    with Raw(trio.endpoint("agent-1")).admitted("agent-1") as raw:
        raw.send((limits.REQUEST_BYTES + 1).to_bytes(4, "big"))
        assert "over the limit of 16,777,216" in raw.receive()[1][1]
        assert raw.receive() is None


def test_a_lease_is_limited_in_length(client):
    with pytest.raises(InvalidInput, match="at most 3600 seconds"):
        client.claim("lease", ttl=limits.LEASE_SECONDS + 1)
    wait_for(lambda: client.claim("lease", ttl=limits.LEASE_SECONDS), "the lease").release()


def test_groups_past_the_limit_are_counted_together(make_swarm):
    rule = {"log": "events", "every": "1h", "window": "365d", "by": ["user"]}
    swarm = make_swarm(1, servers=1, rollups=[rule])
    client, entries = swarm.connect(), limits.ROLLUP_GROUPS + 50
    for users in (range(5000), range(5000, entries)):
        with client.batch() as batch:
            for user in users:
                batch.append("events", {"user": user})
    swarm.admin("agent-1", "rollup")
    assert sorted(row.count for row in client.summary("events")) == [1] * limits.ROLLUP_GROUPS + [50]


def test_past_the_most_connections_agents_are_refused_and_the_operator_is_not(trio):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2 * limits.CONNECTIONS:
        pytest.skip("this user may not open so many files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * limits.CONNECTIONS), hard))
    endpoint = trio.endpoint("agent-2")
    with ExitStack() as held:
        admitted = 0
        with pytest.raises(Overloaded, match="2,000 clients connected"):
            for _ in range(limits.CONNECTIONS + 1):
                held.enter_context(Raw(endpoint).admitted("agent-2"))
                admitted += 1
        assert admitted > limits.CONNECTIONS - 10  # other tests' clients hold a few
        with pytest.raises(SwarmError, match="Share one, or close some"):
            trio.connect("agent-2", timeout=1).get("key")
        assert trio.admin("agent-2", "status").synced
        assert trio.connect("agent-1").put("peers still get in", 1).wait(30)
    assert trio.connect("agent-2").get("peers still get in", r=2).value == 1


def test_the_manual_gives_each_limit_as_it_is():
    manual = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    units = {"": 1, " KiB": limits.KIB, " MiB": limits.MIB, " GiB": 1024 * limits.MIB, " h": 3600}
    rows = re.findall(r"\| ([\d,]+)((?: \w+)?) \|.*<!-- (\w+) -->", manual)
    stated = {name: int(number.replace(",", "")) * units[unit] for number, unit, name in rows}
    actual = {name: value for name, value in vars(limits).items() if name.isupper() and name not in ("KIB", "MIB")}
    assert stated == {**actual, "WRITES_PER_AGENT": WRITES_PER_AGENT}
