"""Work on keys that take only conditional writes, noted for `history` to judge.

Values come from a set of three. So a write often sets what a stale replica still shows, or changes nothing: with
values that never repeat, no such write is ever tried.
"""

from contextlib import suppress

from swarmctl.api.plan import Pause
from swarmctl.model.errors import Conflict, NotShardable, WrongKind

REGISTER, MAP = "exact/register", "exact/map"
_FIELDS = "ab"
_VALUES = (0, 1, 2)


def cells_of(key, value):
    return {(key, name): (value or {}).get(name) for name in _FIELDS} if key == MAP else {key: value}


class Exact:
    def __init__(self, cluster, random):
        self._cluster, self._history, self._random = cluster, cluster.oracle.history, random
        self._keys = random.choice(([REGISTER], [MAP], [MAP], [REGISTER, MAP]))
        self._shards_first = random.random() < 0.7

    def act(self, client):
        key, roll = self._random.choice(self._keys), self._random.random()
        if key == MAP and self._shards_first:
            self._shards_first = False
            return self._shard(client, is_undo=False)
        if roll < 0.2:
            return self._read(client, key)
        if roll < 0.4:
            return self._write_if_unchanged(client, key)
        if roll < 0.5 and key == MAP:
            return self._shard(client, is_undo=roll > 0.47)
        return self._relay(client, key)

    def _read(self, client, key):
        """A map's fields are each read at an instant of their own."""
        began = self._cluster.now
        read = yield from client.plans.get(key, fresh=True)
        for cell, value in cells_of(key, read.value).items():
            operation = self._history.begin(client.agent, began)
            operation.reads, operation.ended = {cell: value}, self._cluster.now

    def _relay(self, client, key):
        """Agents go on the instant that another is done, which is when their replicas are most likely behind."""
        cluster, name = self._cluster, self._random.choice(_FIELDS)
        yield from self._update(client, key, name)
        for member in self._random.choices(cluster.config.members, k=self._random.randrange(3)):
            if member.agents:
                other = cluster.client(member.name, member.agents[0])
                task = other.spawn(self._update(other, key, name))
                while not task.done:
                    yield Pause(0.002)
                if task.error:
                    raise task.error

    def _update(self, client, key, name):
        value = self._random.choice(_VALUES)
        step = self._random.choice((lambda _: value, lambda n: max(n or 0, value), lambda n: ((n or 0) + 1) % 3))
        cell = (key, name) if key == MAP else key

        def function(held):
            before = cells_of(key, held)[cell]
            operation.reads, operation.writes = {cell: before}, {cell: step(before)}
            return {**(held or {}), name: step(before)} if key == MAP else step(before)

        with self._history.noting(client) as operation:
            try:
                yield from client.plans.update(key, function, deadline=2)
            except (NotShardable, WrongKind) as error:
                assert self._cluster.oracle.consensus.is_void or key in self._cluster.oracle.damaged, error
                raise Conflict from None

    def _write_if_unchanged(self, client, key):
        random, plans = self._random, client.plans
        read = yield from plans.get(key)
        seen, value = cells_of(key, read.value), random.choice(_VALUES)
        with suppress(NotShardable), self._history.noting(client) as operation:
            operation.reads = seen
            if random.random() < 0.25:
                operation.writes = cells_of(key, None)
                yield from plans.delete(key, if_match=read.context)
            elif key == MAP:
                name = random.choice(_FIELDS)
                operation.writes = {(key, name): value}
                if seen[key, name] != value:  # the fields of a sharded map are each written by themselves
                    operation.reads = {(key, name): seen[key, name]}
                yield from plans.put(key, {**(read.value or {}), name: value}, if_match=read.context)
            else:
                ttl = random.choice((None, None, 0.1, 0.5, 2))
                operation.writes, operation.expires = {key: value}, ttl is not None
                condition = {"if_match": read.context} if read.exists or value else {"if_absent": True}
                yield from plans.put(key, value, ttl=ttl, **condition)

    def _shard(self, client, is_undo):
        yield from client.plans.unshard(MAP) if is_undo else client.plans.shard(MAP, "map")
