import pytest

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.errors import AccessDenied
from swarmctl.model.swarm.config import Member, Quorum, SwarmConfig
from swarmctl.protocol.wire.handshake import AGENT, DEPUTY, OPERATOR, PEER, Caller, Gatekeeper, http_token

CONFIG = SwarmConfig("id", "n", 1, tuple(Member(n, n, "127.0.0.1", 1, (f"{n}1",)) for n in "ab"), Quorum(2))


def shake(role=PEER, name="b", secret="the-new", swarm="id", target="a"):
    caller = Caller(swarm, role, name, target, secret, b"caller")
    gate = Gatekeeper(tuple(caller.hello), b"replica")
    proof = unpack(pack(caller.prove(unpack(pack(gate.challenge)))))
    welcome = ("welcome", gate.admit(proof, ["the-new", "the-old"], CONFIG, "a"), b"lineage")
    assert secret.encode() not in pack((caller.hello, proof, welcome))
    return caller, proof, welcome


@pytest.mark.parametrize("secret", ["the-new", "the-old"])
def test_any_current_secret_gets_in(secret):
    caller, _, welcome = shake(secret=secret)
    assert caller.accept(welcome) == b"lineage"


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"secret": "guess"}, "another secret"),
        ({"swarm": "other"}, "another swarm"),
        ({"name": "removed"}, "not a member"),
        ({"role": AGENT, "name": "b1", "secret": http_token("the-new", "b1")}, "does not serve"),
        ({"target": "b"}, "a answers at b's address"),
    ],
)
def test_others_are_refused_with_the_reason(difference, named):
    with pytest.raises(AccessDenied, match=named):
        shake(**difference)


def test_a_token_admits_its_own_agent_and_nobody_else():
    token = http_token("the-old", "a1")
    caller, _, welcome = shake(AGENT, "a1", token, swarm="", target="")
    assert caller.accept(welcome) == b"lineage"
    for role, name in ((AGENT, "b1"), (DEPUTY, "a1"), (OPERATOR, ""), (OPERATOR, "a1"), (PEER, "b"), (PEER, "a1")):
        with pytest.raises(AccessDenied, match="another secret"):
            shake(role, name, token)


def test_a_proof_is_good_for_one_challenge_only():
    caller, proof, _ = shake()
    with pytest.raises(AccessDenied):
        Gatekeeper(tuple(caller.hello), b"another challenge").admit(proof, ["the-new"], CONFIG, "a")


def test_a_listener_without_the_secret_cannot_pass_for_the_replica():
    caller, proof, _ = shake()
    with pytest.raises(AccessDenied, match="does not hold"):
        caller.accept(("welcome", proof[1], b"lineage"))
