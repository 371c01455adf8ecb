"""Whoever can't prove the swarm's secret gets nothing, and costs little."""

import random
from contextlib import ExitStack
from dataclasses import replace

import pytest

from swarmctl.client.blocking import Swarm
from swarmctl.model import limits
from swarmctl.model.errors import AccessDenied
from swarmctl.model.release import FRAME_FORMAT
from swarmctl.protocol.wire.frames import frame
from swarmctl.protocol.wire.handshake import AGENT, DEPUTY, OPERATOR, PEER, Caller
from swarmctl.protocol.wire.messages import Ask
from swarmctl.protocol.wire.queries import ReadKey
from swarmctl.protocol.wire.replication import Pull
from swarmctl.protocol.wire.requests import AwaitChanges
from tests.faults.meddling import forget_peak, log_of, memory, status
from tests.faults.raw import Raw
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def endpoint(trio):
    assert trio.connect().put("private key", "private value").wait(30)
    yield trio.endpoint("agent-1")
    assert "Traceback" not in log_of(trio, "agent-1")


def assert_tells_nothing(endpoint, said):
    for private in ("private", endpoint.secret, endpoint.swarm_id, "agent-2", "welcome"):
        assert private.encode() not in said


@pytest.mark.parametrize(("role", "name"), [(PEER, "agent-3"), (AGENT, "agent-1"), (DEPUTY, "agent-1"), (OPERATOR, "")])
@pytest.mark.parametrize("wrong", ["secret", "swarm_id"])
def test_another_secret_or_another_swarm_is_refused_in_every_role(endpoint, role, name, wrong):
    known = replace(endpoint, **{wrong: "something else"})
    caller = Caller(known.swarm_id, role, name, known.replica, known.secret, bytes(16))
    with Raw(endpoint) as raw:
        proof = caller.prove(raw.ask(caller.hello))
        raw.send(frame(proof) + frame((1, ReadKey(1, "private key"))) + frame(Ask(1, Pull({}, True))))
        said = raw.last_words()
    assert b"AccessDenied" in said
    assert_tells_nothing(endpoint, said)


def test_a_client_with_another_secret_is_told_so(endpoint):
    client = Swarm("agent-1", lambda: replace(endpoint, secret="old"))
    with client, pytest.raises(AccessDenied, match="another secret or belongs to another swarm"):
        client.put("private key", "overwritten")


def test_a_recorded_handshake_does_not_work_twice(endpoint):
    caller = endpoint.caller("agent-1")
    with Raw(endpoint) as first, Raw(endpoint) as second:
        proof = caller.prove(first.ask(caller.hello))
        assert first.ask(proof)[0] == "welcome"
        second.ask(caller.hello)
        assert second.ask(proof)[1][0] == "AccessDenied"


def test_a_newer_format_is_refused_by_name(endpoint):
    with Raw(endpoint) as raw:
        kind, (name, text) = raw.ask(("swarmctl", FRAME_FORMAT + 1, {"anything": "at all"}))
        assert (kind, name) == ("refused", "NewerFormat") and f"frame format {FRAME_FORMAT + 1}" in text
        assert raw.receive() is None


GARBAGE = {
    "noise": random.Random(1).randbytes(limits.MIB),
    "a huge frame": b"\x00\xff\xff\xff" + bytes(20 * limits.MIB),
    "a request with no greeting": frame((1, ReadKey(1, "private key"))),
    "half a frame": frame(("swarmctl", FRAME_FORMAT, "x" * 3000))[:1500],
    "arrays that claim to be long": (4000).to_bytes(4, "big") + b"\xdc\x0f\x00" * 1333 + b"\x00",
    "nothing": b"",
}


@pytest.mark.parametrize("name", GARBAGE)
def test_garbage_gets_nothing_and_costs_little(trio, endpoint, name):
    before = forget_peak(trio.pid("agent-1"))
    for _ in range(5):
        with Raw(endpoint) as raw:
            raw.send(GARBAGE[name])
            assert_tells_nothing(endpoint, raw.last_words())
    assert memory(trio.pid("agent-1")) - before < 40 * limits.MIB
    assert trio.connect().get("private key").value == "private value"


def test_idlers_are_turned_out_and_keep_no_member_waiting(trio, endpoint):
    before, refused = forget_peak(trio.pid("agent-1")), status(trio, "agent-1").counters["refused_connections"]
    with ExitStack() as stack:
        idlers = [stack.enter_context(Raw(endpoint)) for _ in range(3 * limits.STRANGERS)]
        for idler in idlers:
            idler.send(GARBAGE["half a frame"])
        assert trio.connect().put("meanwhile", 1).wait(30)
        assert idlers[0].receive() is None
        turned_out = lambda: status(trio, "agent-1").counters["refused_connections"] - refused  # noqa: E731
        wait_for(lambda: turned_out() >= 2 * limits.STRANGERS, "the oldest to be turned out")
        assert memory(trio.pid("agent-1")) - before < 10 * limits.MIB


def test_a_peer_that_sends_nonsense_loses_its_link_and_harms_nothing(trio, endpoint):
    for message in [("span", 1), ("span", [("a", 0, 1)], [("k", b"", 7)], None), ("ask", 1, ("pull", 7, True)), ([],)]:
        caller = Caller(endpoint.swarm_id, PEER, "agent-3", endpoint.replica, endpoint.secret, bytes(16))
        with Raw(endpoint) as raw:
            caller.accept(raw.ask(caller.prove(raw.ask(caller.hello))))
            raw.send(frame(message) + frame(("span", None)))
            while raw.receive() is not None:
                pass
    assert "a" not in status(trio, "agent-1").progress
    assert trio.connect().put("afterwards", 1).wait(30)


@pytest.mark.parametrize("message", [(1,), (1, 2, ()), ([[]], ("listmembers",))])
def test_what_is_no_request_ends_the_connection_with_the_reason(endpoint, message):
    with Raw(endpoint).admitted("agent-1") as raw:
        assert raw.ask(message) == ("refused", ("ProtocolError", "A request is (number, request)."))
        assert raw.receive() is None


@pytest.mark.parametrize(
    "request_", [("readkey", 2, 7), ("listkeys", 2, "", None, 5), ("readentries", 2, "k", 0, 1), 7]
)
def test_a_malformed_request_is_refused_alone(endpoint, request_):
    with Raw(endpoint).admitted("agent-1") as raw:
        _, _, (_, position) = raw.ask((0, AwaitChanges("quiet/", None)))
        raw.send(frame((1, AwaitChanges("quiet/", position))))
        number, (name, _), _ = raw.ask((2, request_))
        assert (number, name) == (2, "InvalidInput")
        assert raw.ask((3, AwaitChanges("", None)))[2][1][0] == position[0]  # the same node, with the same list
