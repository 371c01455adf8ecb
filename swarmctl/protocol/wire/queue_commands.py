"""What a replica asks of the proposer, for queues."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from swarmctl.model.frozen import frozen
from swarmctl.model.slot import Record
from swarmctl.model.tasks import Counts
from swarmctl.protocol.wire.messages import Command
from swarmctl.protocol.wire.queues import Assigned, Ending, Mended


@frozen
class AssignTask(Command[Assigned | None]):
    agent: str
    queue: str
    claim: bytes
    ttl: float


@frozen
class CallWhenReady(Command[None]):
    queue: str
    wait: float


@frozen
class ExtendTask(Command[None]):
    agent: str
    queue: str
    id: str
    claim: bytes


@frozen
class EndTask(Command[Record | None]):
    agent: str
    queue: str
    id: str | None
    claim: bytes
    ending: Ending


@frozen
class TallyQueues(Command[list[Counts]]):
    queue: str | None


@frozen
class MendTasks(Command[Mended]):
    queue: str
    action: Literal["retry", "drop"]
    ids: Sequence[str]
