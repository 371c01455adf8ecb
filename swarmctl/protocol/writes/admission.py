"""Whether a replica takes new writes."""

from __future__ import annotations

from swarmctl.model import limits
from swarmctl.model.errors import NotTakingWrites, Overloaded
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.runtime.environment import Environment


class WriteAdmission:
    def __init__(self, env: Environment, quorum: WriteQuorum) -> None:
        self._env = env
        self._quorum = quorum
        self.is_draining = False

    def check_open(self) -> None:
        name = self._env.name
        self._env.check_storage()
        if self._env.is_held:
            raise NotTakingWrites(f"{name} takes no writes until its upgrade is over. `swarmctl up` finishes that.")
        if self.is_draining:
            raise NotTakingWrites(f"{name} is being drained for removal, and takes no more writes.")
        if self._quorum.waiting >= limits.QUEUED_WRITES:
            raise Overloaded(f"{name} has {limits.QUEUED_WRITES:,} writes waiting for their quorum. Slow down.")
