"""What agents and the operator do in a seed."""

from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from functools import reduce
from operator import or_

from swarmctl.api.plan import Pause
from swarmctl.api.receipts import send_batch
from swarmctl.api.updates import latest
from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import (
    Conflict,
    LeaseLost,
    LimitExceeded,
    OutcomeUnknown,
    StorageFailed,
    SwarmError,
    Unavailable,
    WrongKind,
)
from swarmctl.model.keys import write as writes
from swarmctl.model.slots import kinds
from swarmctl.protocol.wire.queues import ChangeTasks
from swarmctl.protocol.wire.requests import Revoke, RollUp
from tests.sim.exact import Exact
from tests.sim.invocations import launch
from tests.sim.pipelines import PipelineWork
from tests.sim.queues import QUEUE, use_queue
from tests.sim.replica import EPOCH
from tests.sim.schedules import drop_ticks
from tests.sim.transactions import Transactions

_PLAIN_KINDS = ("register", "counter", "set", "map", "per-agent", "log")
ACTIVITIES = (
    *_PLAIN_KINDS,
    "tasks",
    "tasks",
    "cache",
    "mixed",
    *("rolled-up", "sharded", "claim", "atomic", "queue") * 2,
    "atomic",
    *("exact", "transactions") * 3,
    "bulk",
    "pipeline",
    "pipeline",
)
BULK = 60
"""Members of a key. With small pages and small steps, that is more than a step may touch."""
ROLLED_UP = "events/a"
SHARDED = {"counter": "sharded/counter", "log": "sharded/log", "map": "sharded/map", "per-agent": "sharded/rows"}
_READ_QUORUMS = (None, 1, 2, "majority", "majority", "all")
_ORDINARY = (Conflict, LeaseLost, LimitExceeded, OutcomeUnknown, StorageFailed, Unavailable, WrongKind)


@contextmanager
def _ordinary_errors():
    try:
        with suppress(*_ORDINARY):
            yield
    except SwarmError as error:
        if "is not possible" not in str(error) and "no peer named" not in str(error):  # the swarm shrank
            raise


class Workload:
    def __init__(self, cluster, random, activities, pause):
        self._cluster, self._oracle, self._random = cluster, cluster.oracle, random
        self._activities, self._pause = activities, pause
        self._sharded_kinds = random.sample(list(SHARDED), random.choice((1, 1, 2)))
        self._exact = Exact(cluster, random)
        self.transactions = Transactions(cluster, random)
        self._pipeline = PipelineWork(random) if "pipeline" in activities else None
        self._repeats_values = random.random() < 0.5
        self._made = Counter()
        self._contexts = defaultdict(list)
        self._cursors = defaultdict(list)
        self._tasks = []
        self.updates = defaultdict(dict)
        """By sharded key, each item that an update tried to add, and its intent if it was answered."""

    def add_agent(self, replica, agent):
        client = self._cluster.client(replica, agent)
        client.rate = self._cluster[replica].rate
        self._tasks.append(client.spawn(self._living(client, self._act)))

    def add_operator(self):
        client = self._cluster.operator()
        self._tasks.append(client.spawn(self._living(client, self._operate)))

    def add_to_keys(self, client):
        """One write for each activity, and no delete."""
        for activity in self._activities:
            with _ordinary_errors():
                if activity == "sharded":
                    client.run(self._sharded(client, self._sharded_kinds[0]))
                elif activity == "atomic":
                    client.run(self._update(client, activity, None))
                elif activity not in ("pipeline", "exact", "transactions", "bulk"):
                    client.run(self._write(client, self._new_write(ROLLED_UP if activity == "rolled-up" else activity)))

    def stop(self):
        for task in self._tasks:
            if task.done:
                task.finish()  # raises the error that no client should get
            task.cancel()

    def _living(self, client, act):
        while True:
            yield Pause(self._random.expovariate(1 / self._pause))
            with _ordinary_errors():
                yield from act(client)

    def _next(self, series):
        self._made[series] += 1
        return self._made[series]

    def _value(self):
        return self._random.randrange(3) if self._repeats_values else self._next("value")

    def _quorum(self):
        return self._random.choice((None, None, None, None, 1, 2, "majority", "all"))

    def _act(self, client):
        random, activity = self._random, self._random.choice(self._activities)
        if activity in ("claim", "queue") and random.random() < 0.1:
            return (yield from launch(client, random))
        if activity == "claim":
            return (yield from self._claim(client))
        if activity in ("tasks", "cache"):
            return (yield from self._come_and_go(client, activity))
        if activity == "pipeline":
            return (yield from self._pipeline.act(client))
        if activity == "queue":
            return (yield from use_queue(client, random, self._next))
        if activity == "atomic":
            return (yield from self._atomic(client))
        if activity == "exact":
            return (yield from self._exact.act(client))
        if activity == "transactions":
            return (yield from self.transactions.act(client))
        if activity == "bulk":
            return (yield from self._bulk(client))
        if activity == "sharded":
            return (yield from self._sharded(client, random.choice(self._sharded_kinds)))
        key, roll = ROLLED_UP if activity == "rolled-up" else activity, random.random()
        if roll < 0.05:
            yield from client.plans.scan(random.choice((key, "")), r=random.choice(_READ_QUORUMS))
        elif roll < 0.3:
            read = yield from client.plans.get(key, r=random.choice(_READ_QUORUMS))
            self._contexts[key].append(read.context)
        elif roll < 0.4:
            yield from self._write(client, writes.delete(key, w=self._quorum(), **self._condition(key)))
        elif roll < 0.47:
            yield from send_batch(client.plans, [self._new_write(key) for _ in range(random.randint(2, 6))])
        elif roll < 0.62 and activity in ("log", "rolled-up"):
            yield from self._follow(client, key)
        elif roll < 0.55 and activity in ("counter", "mixed"):
            yield from self._burst(client, key)
        elif roll < 0.6 and activity == "register":
            yield from client.plans.update(key, lambda _: self._value(), merge=latest, deadline=1, w=self._quorum())
        else:
            yield from self._write(client, self._new_write(key))

    def _burst(self, client, key):
        """Increments at once, which a replica may add up."""

        def incr(by):
            with _ordinary_errors():
                yield from client.plans.incr(key, by, w=w)

        w = self._quorum()
        burst = [client.spawn(incr(self._next("value") ** 3)) for _ in range(8)]
        self._tasks += burst
        while not all(task.done for task in burst):
            yield Pause(0.02)

    def _follow(self, client, key):
        """Go on from any agent's recent cursor. The oracle judges each page as the replica makes it."""
        random, cursors = self._random, self._cursors[key]
        how = {random.choice(("limit", "limit", "last")): random.choice((1, 3, 100))}
        if random.random() < 0.2:
            how["since"] = EPOCH + self._cluster.now * random.random()
        page = yield from client.plans.entries(key, cursor=random.choice([None, *cursors[-3:]]), **how)
        cursors.append(page.cursor)

    def _context(self, key):
        """None, or that of any agent's recent read."""
        return self._random.choice([None, None, *self._contexts[key][-4:]])

    def _condition(self, key):
        return {self._random.choice(("context", "context", "if_match")): self._context(key)}

    def _new_write(self, key):
        random, value, w = self._random, self._value(), self._quorum()
        kind = random.choice(_PLAIN_KINDS) if key == "mixed" else key
        if kind in ("register", "per-agent"):
            ttl = random.choice((None, None, None, None, 0.1, 1))
            return writes.put(key, value, own=kind == "per-agent", ttl=ttl, w=w, **self._condition(key))
        if kind == "counter":
            return writes.plain("incr", key, w, None, random.choice((-1, 1, 1, 0.25)) * value**3)
        if kind == "set":
            return writes.plain(random.choice(("add", "add", "discard")), key, w, None, encode(random.randrange(4)))
        if kind == "map":
            op = random.choice(("set_field", "set_field", "delete_field"))
            return writes.plain(op, key, w, None, encode(value), random.choice("abcd"))
        if kind == "log" or (number := self._next(key)) > 62:
            return writes.plain("append", "log" if key == ROLLED_UP else key, w, None, encode(value))
        return writes.plain("append", key, w, None, encode({"bit": 1 << number, "group": random.choice("xy")}))

    def _write(self, client, write):
        roll, replica = self._random.random(), self._cluster.replicas.get(client.home)
        if roll > 0.25 or not (replica and replica.store):
            receipt = yield from client.plans._write(write)
            if not receipt.committed and roll > 0.7:
                yield from receipt.wait(0.2)
            return
        # An op_id lives in the replica's store, so the repeat is meant for that store and no other.
        client.lineage, write = replica.store.state.lineage, write._replace(op_id=f"op-{self._next('op')}")
        try:
            for _ in range(2):
                with suppress(*_ORDINARY):
                    yield from client.plans._write(write)
                yield Pause(self._random.expovariate(1 / self._pause))
        finally:
            client.lineage = None

    def _come_and_go(self, client, prefix):
        """Keys that are soon deleted, or expire, and then left alone: an old store still has them."""
        random, w = self._random, self._quorum()
        key, roll = f"{prefix}/{max(0, self._next(prefix) // 5 - random.randrange(3))}", random.random()
        how = self._condition(key)
        if roll < 0.07:
            near = [f"{prefix}/{max(0, self._made[prefix] // 5 - random.randrange(4))}" for _ in range(4)]
            run = [random.choice((writes.put(it, self._value(), w=w), writes.delete(it, w=w))) for it in near]
            yield from send_batch(client.plans, run)
        elif roll < 0.45:
            ttl = random.choice((None, 0.1, 0.5, 2, 60)) if prefix == "cache" else None
            yield from self._write(client, writes.put(key, self._value(), ttl=ttl, w=w, **how))
        elif roll < 0.75 and prefix == "tasks":
            yield from self._write(client, writes.delete(key, w=w))
        else:
            key = f"{prefix}/{random.randint(0, self._made[prefix] // 5)}" if roll > 0.9 else key
            self._contexts[key].append((yield from client.plans.get(key, r=random.choice(_READ_QUORUMS))).context)

    def _atomic(self, client):
        """Conditional writes to one key, among fresh reads and a few plain writes."""
        random, plans, key, roll, w = self._random, client.plans, "atomic", self._random.random(), self._quorum()
        if roll < 0.25:
            self._contexts[key].append((yield from plans.get(key, fresh=True)).context)
        elif roll < 0.35:
            yield from self._write(client, writes.put(key, self._value(), w=w))
        elif roll < 0.45:
            yield from self._write(client, writes.put(key, self._value(), if_absent=True, w=w))
        elif roll < 0.65:
            context = (yield from plans.get(key)).context
            put, delete = writes.put(key, self._value(), if_match=context), writes.delete(key, if_match=context)
            yield from self._write(client, random.choice((put, delete))._replace(w=w))
        else:  # sometimes from enough threads to make a line, which shares batches
            for _ in range(5 if roll > 0.93 else 0):
                thread = self._cluster.client(client.home, client.agent)  # with a `last_intent` of its own
                thread.rate = client.rate
                self._tasks.append(thread.spawn(self._update(thread, key, w)))
            yield from self._update(client, key, w)

    def _update(self, client, key, w):
        with _ordinary_errors():
            yield from client.plans.update(key, lambda _: self._value(), merge=latest, deadline=3, w=w)

    def _sharded(self, client, kind):
        """Updates that commute, on a key that is sharded and unsharded under them."""
        key, roll, w = SHARDED[kind], self._random.random(), self._quorum()
        if roll < 0.3:
            op = "shard" if roll < 0.17 else "unshard"
            yield from client.plans._write(writes.plain(op, key, w, None, kind))
        elif kind == "per-agent":
            read = yield from client.plans.get(key)
            yield from client.plans._write(writes.put(key, self._value(), context=read.context, w=w))
        elif (number := self._next(key)) < 30:
            item, change, merge, default = _COMMUTING[kind](number)
            self.updates[key][item] = None
            yield from client.plans.update(key, change, merge=merge, default=default, deadline=1, w=w)
            self.updates[key][item] = client.last_intent

    def _bulk(self, client):
        """Requests that touch all of a key with more members than one step may. The map is a sharded register."""
        random, plans, roll = self._random, client.plans, self._random.random()
        key = random.choice(("bulk/set", "bulk/map"))
        read = yield from plans.get(key, r=random.choice((1, "majority")))
        if len(read.value or ()) < BULK or roll < 0.2:
            if key == "bulk/map" and not read.sharded:
                yield from plans.shard(key, "map")
            op, names = "add" if key == "bulk/set" else "set_field", [f"m{self._next(key)}" for _ in range(BULK // 4)]
            yield from send_batch(plans, [writes.plain(op, key, None, None, encode(name), name) for name in names])
        elif roll < 0.6:
            yield from plans.delete(key, **{random.choice(("if_match", "if_match", "context")): read.context})
        elif key == "bulk/map" and roll < 0.8:
            yield from plans.unshard(key)
        elif key == "bulk/map":
            yield from plans.update(key, lambda held: {**held, "m0": self._value()}, merge=latest, default={})

    def _claim(self, client):
        random = self._random
        ttl, wait = random.choice((0.3, 1, 3, 20)), random.choice((0, 0, 1))
        if random.random() < 0.4:
            lease = yield from client.plans.semaphore("pool", random.choice((1, 2, 2, 3))).acquire(ttl, wait=wait)
        else:
            lease = yield from client.plans.claim(random.choice(("task/1", "task/1", "task/2")), ttl, wait=wait)
        while lease and (roll := random.random()) > 0.15:
            yield Pause(min(lease.ttl, 1) * random.random())
            if roll < 0.55:
                return (yield from lease.release())
            yield from lease.renew()

    def _operate(self, client):
        oracle, names = self._oracle, [member.name for member in self._cluster.config.members]
        yield Pause(self._random.uniform(0, 1))
        if "rolled-up" in self._activities and self._random.random() < 0.6:
            return (yield from client.asking(self._random.choice(names), RollUp(ROLLED_UP)))
        if "claim" in self._activities and self._random.random() < 0.3:
            revoke = self._random.choice((Revoke("task/1"), Revoke("pool", 1)))
            return (yield from client.asking(self._random.choice(names), revoke))
        if self._cluster.config.schedules and self._random.random() < 0.5:
            return (yield from drop_ticks(client, self._random.choice(list(self._cluster.replicas))))
        if "queue" in self._activities and self._random.random() < 0.3:
            ids = [f"t{number}" for number in range(1, 30)]
            return (yield from client.asking(self._random.choice(names), ChangeTasks(QUEUE, "retry", ids)))
        self._random.shuffle(names)
        before = (len(oracle.losses), len(oracle.configs))
        if not all(name in self._cluster.replicas and self._cluster[name].store for name in names):
            return
        accepted = [
            written
            for written in oracle.ledger.by_dot.values()
            if written.intent and (not written.batch or written.is_decided)
            if (author := self._cluster.replicas.get(written.dot[0].partition("#")[0]))
            if author.name in names and written not in oracle.ledger.uncommitted.get(author, ())
            if author.store.progress.get(written.dot[0], 0) >= written.dot[1] and written.slot_id[:1] != kinds.LEASE
        ]
        yield from client.syncing(names)
        if before == (len(oracle.losses), len(oracle.configs)):
            oracle.checks["sync"] += 1
            for replica in [self._cluster[name] for name in names if self._cluster[name].store]:
                for written in accepted:
                    oracle.require(replica, written, 3, "has synced")


def _union(lists):
    return list({item["id"]: item for each in lists for item in each}.values())


_COMMUTING = {
    "counter": lambda n: (4**n, lambda total: total + 4**n, lambda totals: reduce(or_, totals), 0),
    "log": lambda n: (n, lambda items: [*items, {"id": n}], _union, []),
    "map": lambda n: (f"f{n}", lambda fields: {**fields, f"f{n}": n}, lambda dicts: reduce(or_, dicts), {}),
}
