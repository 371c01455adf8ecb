"""What a replica asks of the proposer, for queues. Taking, renewing and ending a task are in `lease_commands.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from swarmctl.model.frozen import frozen
from swarmctl.model.tasks import Counts, UnfinishedState
from swarmctl.protocol.wire.messages import Command
from swarmctl.protocol.wire.queues import Mended, Rank, RankedPage


@frozen
class CallWhenReady(Command[None]):
    queue: str
    wait: float


@frozen
class TallyQueues(Command[list[Counts]]):
    queue: str | None


@frozen
class RankTasks(Command[RankedPage]):
    queue: str
    state: UnfinishedState
    after: Rank | None
    limit: int


@frozen
class MendTasks(Command[Mended]):
    queue: str
    action: Literal["retry", "drop"]
    ids: Sequence[str]
