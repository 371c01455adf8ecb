"""A batch of deletes that travels as its keys alone comes to what its writes would."""

import pytest

from swarmctl.model.encoding.values import encode
from swarmctl.model.keys.write import Write, delete, put
from swarmctl.protocol import routing
from swarmctl.protocol.wire.queries import ListKeys
from swarmctl.protocol.wire.requests import DeletesOf, MakeBatch
from swarmctl.protocol.writes import blind
from tests.faults.lone import AGENT, TICKET, Lone

KEYS = [f"k{number:02}" for number in range(40)]


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    monkeypatch.setattr(routing, "_DELETES_AT_ONCE", 7)
    monkeypatch.setattr(blind, "_FEWEST_IN_BLOCK", 3)


def filled():
    lone = Lone()
    others = {
        "k09": Write("incr", "k09", value=1),
        "k20": Write("add", "k20", value=encode("member")),
        "k21": put("k21", "x" * 5000),
        "k33": put("k33", 1)._replace(ttl=600.0),
    }
    lone.ask(AGENT, MakeBatch(TICKET, [others.get(key) or put(key, 1) for key in [*KEYS, "other"]]))
    lone.attempts.clear()
    return lone


def left(lone):
    return list(lone.ask(AGENT, ListKeys(1, "", "", 100))[1].keys)


def test_it_leaves_the_same_dots_and_tells_the_contention_log_the_same():
    results = []
    for writes in (DeletesOf([*KEYS, "never"], None), [delete(key) for key in [*KEYS, "never"]]):
        lone = filled()
        assert len(lone.ask(AGENT, MakeBatch(TICKET, writes))[1].outcomes) == len(writes)
        assert left(lone) == ["other"]
        dots = [
            (counter, row.key, row.slot_id, row.depth) for counter, row in lone.store.since(*lone.store.progress, 0)
        ]
        told = {
            key: (it.kind, it.shape, n) for it in lone.attempts for key, n in {it.key: it.depth, **it.alike}.items()
        }
        results.append((dots, told))
    assert results[0] == results[1]


@pytest.mark.parametrize("made_before", [5, 7, 21, 40])
def test_a_resend_deletes_the_rest_and_none_twice(made_before):
    lone = filled()
    lone.ask(AGENT, MakeBatch((b"resent", 1), DeletesOf(KEYS[:made_before], None)))
    lone.ask(AGENT, MakeBatch(TICKET, [put(KEYS[made_before - 1], "since")]))

    assert len(lone.ask(AGENT, MakeBatch((b"resent", 1), DeletesOf(KEYS, None)))[1].outcomes) == len(KEYS)

    assert left(lone) == [KEYS[made_before - 1], "other"]
