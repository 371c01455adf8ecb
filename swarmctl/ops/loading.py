"""Putting slots from outside the swarm into one replica. The others get them from it."""

from collections.abc import Sequence

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.rows import NO_ROWS, Bundle, row_of
from swarmctl.model.slots.slot import Record
from swarmctl.protocol.wire.replication import Dump
from swarmctl.protocol.wire.requests import Load


class Loader:
    def __init__(self, admin: ReplicaAdmin) -> None:
        self._admin = admin
        self._life: int | None = None

    async def add(self, records: Sequence[Record]) -> None:
        await self.complete({}, [Bundle.of([row_of(*record) for record in records])])

    async def complete(self, progress: Clock, bundles: Sequence[Bundle] = (), blocks: Sequence[Bundle] = ()) -> None:
        """Say that, with these, every slot under `progress` is in. A store that was replaced meanwhile refuses that."""
        if self._life is None:
            self._life = (await self._admin.call_patiently(Dump({}, False))).life
        *others, last = bundles or [NO_ROWS]
        for bundle in others:
            await self._admin.call_patiently(Load(bundle, {}, self._life))
        await self._admin.call_patiently(Load(last, progress, self._life, blocks))
