"""Three simulated replicas with a key of every kind, to be sent anything that a client could send.

They have no process around them, so a fault that would restart a replica is raised to the test.
"""

import asyncio
import itertools
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import SwarmError
from swarmctl.model.keys.context import NOTHING
from swarmctl.model.keys.tasks import NewTask
from swarmctl.model.keys.transaction import KeyCheck, TransactionSpec
from swarmctl.model.keys.write import Bounds, Rate, Ticket, Write, delete, put
from swarmctl.model.recording.contention import RankingQuestion
from swarmctl.model.slots.leases import Ending, Resource
from swarmctl.model.swarm.config import RollupRule
from swarmctl.protocol.wire import queries, queues, requests
from swarmctl.protocol.wire.queries import FRESH
from swarmctl.protocol.wire.replication import Dump
from swarmctl.protocol.wire.requests import decode_request
from swarmctl.replica.contention.log import ContentionLog
from swarmctl.replica.storage import checksums
from tests.sim.cluster import Cluster, swarm_config

AGENT = "agent-2"
TICKET = Ticket(b"lane", 1)
SHARDED = {"map": ({"a": 1}, {"a": 2}), "counter": (1, 2), "log": ([1], [1, 2])}
PLAIN = [
    put("register", {"a": 1}),
    put("rows", 1, own=True),
    Write("incr", "counter", value=1, op_id="op"),
    Write("append", "log", value=encode({"a": 1, "b": 2})),
    Write("add", "set", value=encode(1)),
    Write("set_field", "map", value=encode(1), field="f"),
]


class _Asker:
    def __init__(self, request):
        self.request, self.is_answered = request, False

    def answer(self, error, result):
        if error is None:
            self.request.answer_decoder()(unpack(pack(result)))
        self.is_answered = True


class Trio:
    def __init__(self):
        rules = [RollupRule("log", by=("a",), measure=("b",))]
        self._cluster = Cluster(swarm_config(3, write=2, rollups=rules)).start()
        self._replica, self._lanes = self._cluster["r2"], itertools.count()
        self._cluster.client("r1").put("elected", 1, if_absent=True)  # so that the proposer is another replica
        self.client = client = self._cluster.client("r2")
        self.ask(AGENT, unpack(pack(requests.MakeBatch(TICKET, PLAIN))))
        for kind, (value, _) in SHARDED.items():
            client.put(f"as {kind}", value)
            client.shard(f"as {kind}", kind)
        assert client.get("map").value == {"f": 1}

    def requests(self):
        """One well-formed request of each sort: who asks, and the request as it travels."""
        actor, lineage = self._replica.store.state.actor, self._replica.store.state.lineage

        def context(key):
            return self.client.get(key).context

        writes = [
            put("register", {"a": 2}, context=context("register"), op_id="op", w=1, ttl=5),
            put("register", {"a": 2})._replace(after_get={actor: 1}),
            Write("incr", "cost", value=0.25),
            put("register", {"a": 3}, if_match=context("register")),
            put("absent", 1, if_absent=True, op_id="op"),
            *(put(f"as {kind}", new, context=context(f"as {kind}")) for kind, (_, new) in SHARDED.items()),
            *(delete(key, context=context(key)) for key in ("counter", "log")),
            delete("set", if_match=context("set")),
            delete("rows"),
            *PLAIN[1:],
            Write("shard", "as map", value="map"),
            Write("unshard", "as log"),
        ]
        asked = [
            *(requests.MakeWrite(TICKET, write) for write in writes),
            requests.TryTransaction(
                TICKET, TransactionSpec.of(put("as map", {"a": 3}, if_match=context("as map"))), b"turn", 0.01
            ),
            requests.TryTransaction(
                TICKET,
                TransactionSpec(
                    [KeyCheck("absent", NOTHING)], [Write("adjust", "n", value=1, bounds=Bounds(0))], op_id="op"
                ),
                None,
                0.0,
            ),
            requests.MakeWrite(TICKET, Write("rate", "rate", value=1, rate=Rate(5, 1))),
            requests.MakeBatch(TICKET, PLAIN[2:3]),
            requests.MakeBatch(TICKET, requests.DeletesOf(["absent"], 2)),
            requests.Claim("lease", b"claim", 0.01, 0.0),
            queues.PutTasks("queue", [NewTask("task", b"\1", backoff=0.0)], 1),
            queues.TakeTask("queue", b"take", 0.01),
            queues.AwaitTask("queue", 0.01),
            requests.Renew(Resource("task", "queue", "task"), b"take", 0.01),
            queues.FinishTask("queue", "task", b"take", Ending("failed", "why", 0.0)),
            queues.PutTasks("queue", [NewTask("join", b"\1", after=("task", ("other", "task")), timeout=1.0)], 1),
            queues.GetTask("queue", "join", True),
            queues.AwaitEnd("queue", "join", 0.01),
            queues.AwaitRevocation("queue", "task", b"take", 0.01),
            queues.PauseQueue("paused", True),
            queues.CountTasks("queue"),
            queues.ListTasks("queue", "a"),
            requests.Renew(Resource("claim", "lease", ""), b"claim", 0.01),
            requests.Release(Resource("claim", "lease", ""), b"claim"),
            requests.Confirm(actor, 1, 2),
            *(queries.ReadKey(r, "register") for r in (1, 2, FRESH)),
            queries.ReadKey(0, "set", lineage),
            queries.ReadKeys("all", ["set"]),
            queries.ListKeys(FRESH, "", "a", 10),
            queries.ListKeys(1, "r", "s", 10, True),
            queries.ScanKeys(1, "r", "s", True),
            queries.AwaitQuorum(2),
            queries.ReadEntries(2, "log", {actor: 0}, 10, 1.5),
            queries.ReadLastEntries(1, "log", {actor: 0}, 10, 1.5, {actor: 99}),
            queries.ReadLogTail(1, "log", {actor: 0}),
            queries.ReadSummaries("majority", "log"),
            queries.ReadSlots(0, "set", lineage),
            requests.AwaitChanges("", (1, 1)),
        ]
        operated = [requests.DigestKey("set"), requests.Reconcile("r1", False), requests.RollUp("log")]
        operated += [requests.ListClaims(""), requests.Revoke("lease"), queues.ChangeTasks("queue", "drop", ["task"])]
        operated += [queues.ListTasksInOrder("queue", "ready", (0.0, 0.0, 0.0, 0, "a"), 10, True)]
        operated += [Dump({actor: 0}, is_first) for is_first in (True, False)]
        return [(who, unpack(pack(each))) for who, some in [(AGENT, asked), (None, operated)] for each in some]

    def ask(self, who, *raws):
        for raw in raws:
            with suppress(LookupError, TypeError):
                if raw[1][0] == TICKET.lane:  # or it would pass for a resend
                    raw = (raw[0], (b"%d" % next(self._lanes), *raw[1][1:]), *raw[2:])
            try:
                asker = _Asker(decode_request(raw))
            except SwarmError:
                continue
            self._replica.request(asker, who, pack(raw))
            self._cluster.run_until(lambda: asker.is_answered, f"an answer to {raw}", every=0.01)  # noqa: B023

    def assert_unharmed(self):
        cluster = self._cluster
        assert all(
            read.context is not None for read in map(self.client.get, [each.key for each in self.client.keys("")])
        )
        assert self.client.update("afterwards", lambda n: n + 1, default=0).committed
        cluster.operator().ask("r2", requests.RollUp(None))
        cluster.converge()
        with tempfile.TemporaryDirectory() as folder, closing(ContentionLog(Path(folder, "log.sqlite3"))) as log:
            for replica in cluster:
                replica.stop()
                assert checksums.mend(replica.disk) == 0
                replica.start()
                for attempt in replica.attempts:
                    log.record(attempt)
            assert not asyncio.run(log.ranking(RankingQuestion(0, 2**40, 9))).problem

    def close(self):
        self._cluster.close()
