"""How a backup reads a replica's store as it was at one instant. The replica's process answers, not its node."""

from __future__ import annotations

from typing import NamedTuple

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.slots.clock import CheckedClock
from swarmctl.model.slots.slot import PackedRecord
from swarmctl.protocol.wire.requests import OperatorRequest


class Instant(NamedTuple):
    snapshot: int
    progress: CheckedClock


@frozen
class TakeSnapshot(OperatorRequest[Instant]):
    pass


@frozen
class ReadSnapshot(OperatorRequest[list[PackedRecord]]):
    """The next page. An empty one is the last, and ends the snapshot."""

    weight = 4.0
    snapshot: int
