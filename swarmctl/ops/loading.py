"""Putting slots from outside the swarm into one replica. The others then pull them from it."""

from collections.abc import Sequence

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.model.encoding.packing import pack
from swarmctl.model.errors import Unavailable
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Record, as_stored
from swarmctl.protocol.wire.replication import Dump
from swarmctl.protocol.wire.requests import Load


class Loader:
    def __init__(self, admin: ReplicaAdmin) -> None:
        self._admin = admin
        self._life: int | None = None

    async def add(self, records: Sequence[Record]) -> None:
        if self._life is None:
            await self._check_life()
        await self._admin.call_patiently(Load(records, {}))

    async def add_new(self, records: Sequence[Record]) -> None:
        """Quicker, where the replica has few of their keys yet."""
        if self._life is None:
            await self._check_life()
        packed = [(key, slot_id, pack(as_stored(slot))) for key, slot_id, slot in records]
        await self._admin.call_patiently(Load((), {}, packed))

    async def complete(self, progress: Clock) -> None:
        """Say that every slot under `progress` is in, which a store that was replaced meanwhile must not believe."""
        await self._check_life()
        await self._admin.call_patiently(Load((), progress))

    async def _check_life(self) -> None:
        life = (await self._admin.call_patiently(Dump({}, False))).life
        if self._life not in (None, life):
            raise Unavailable(f"{self._admin.name} restarted in the middle of it.")
        self._life = life
