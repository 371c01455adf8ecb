"""One node on a real store in memory, for tests that make thousands of requests."""

import itertools
import sqlite3
import time
from contextlib import suppress
from random import Random
from types import SimpleNamespace

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.errors import SwarmError
from swarmctl.model.keys.read import fold
from swarmctl.model.keys.write import Ticket
from swarmctl.model.swarm.config import Member, Quorum, RollupRule, SwarmConfig
from swarmctl.protocol.node import Node
from swarmctl.protocol.wire.queries import ReadKey
from swarmctl.protocol.wire.requests import decode_request
from swarmctl.replica.storage import schema
from swarmctl.replica.storage.store import Store

AGENT = "agent-17"
TICKET = Ticket(b"lane", 1)


class Lone:
    """It has no process around it, so a fault that would restart a replica is raised to the test."""

    def __init__(self):
        member, rule = Member(AGENT, "s", "127.0.0.1", 1, (AGENT,)), RollupRule("log", by=("a",), measure=("b",))
        config = SwarmConfig("id", "name", 1, (member,), Quorum(1), (rule,))
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        schema.prepare(self.db, "id")
        self.store = Store(self.db, SimpleNamespace(last=lambda: None, record=lambda mark: None), "id", Random(1))
        self.attempts, self._now, self._lanes = [], 0.0, itertools.count()
        self._node = Node(AGENT, config, self.store, Random(1), 0.0, time.time(), self.attempts.append)

    def ask(self, who, request):
        """The request may be anything that a client could send."""
        raw = unpack(pack(request))
        with suppress(LookupError, TypeError):
            if raw[1][0] == TICKET.lane:  # or it would pass for a resend
                raw = (raw[0], (b"%d" % next(self._lanes), *raw[1][1:]), *raw[2:])
        try:
            request = decode_request(raw)
        except SwarmError as error:
            return error, None
        self._node.request(None, who, request)
        for _ in range(100):
            if replies := self._node.flush().replies:
                ((_, error, result),) = replies
                self.store.roots()  # indexes it
                return error, None if error else request.answer_decoder()(unpack(pack(result)))
            self._now += 0.5
            self._node.set_time(self._now, time.time())
        raise AssertionError("There was no reply.")

    def read(self, key):
        error, (slots, _) = self.ask(AGENT, ReadKey(1, key))
        assert error is None
        return fold(key, dict(slots))
