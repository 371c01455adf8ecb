"""What a replica keeps so that a resend takes effect once is small, and enough."""

import signal
import sqlite3
from contextlib import closing

import pytest

from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import Conflict
from swarmctl.model.keys.write import Write
from swarmctl.protocol.wire.queries import ReadEntries
from swarmctl.protocol.wire.requests import MakeBatch
from tests.faults.lone import AGENT, Lone


def test_a_client_that_has_gone_leaves_a_row_or_two(make_swarm):
    swarm = make_swarm(1, servers=1)
    for number in range(10):
        with swarm.connect() as client:
            with client.batch() as batch:
                for each in range(250):
                    batch.put(f"{number}/{each}", 1)
                    batch.delete(f"{number}/{each}")
            for each in range(5):
                client.put(f"{number}/{each}", 1)
                with pytest.raises(Conflict):
                    client.put(f"{number}/{each}", 2, if_absent=True)
    swarm.kill("agent-1", signal=signal.SIGTERM)
    with closing(sqlite3.connect(swarm.store("agent-1"))) as db:
        assert db.execute("SELECT count(*) FROM operations").fetchone()[0] <= 20


@pytest.mark.parametrize("made_before", range(1, 5))
def test_a_resent_batch_goes_on_where_it_was_cut_short_and_names_each_writes_own_actor(made_before):
    lone, writes = Lone(), [Write("append", "log", value=encode(number)) for number in range(4)]
    first = lone.ask(AGENT, MakeBatch((b"resent", 1), writes[:made_before]))[1].outcomes
    lone.store.state.actor = None  # as after a step of the clock
    again, third = (lone.ask(AGENT, MakeBatch((b"resent", 1), writes))[1].outcomes for _ in range(2))
    assert [each.actor == first[0].actor for each in third] == [number < made_before for number in range(4)]
    assert [each.actor for each in again] == [each.actor for each in third]
    lone.ask(AGENT, MakeBatch((b"resent", 2), writes))
    assert sorted(entry.value for entry in lone.ask(AGENT, ReadEntries(1, "log", {}, 99, None))[1].entries) == sorted(
        2 * [write.value for write in writes]
    )
