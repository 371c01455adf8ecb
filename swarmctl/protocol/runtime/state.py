"""What a replica must remember across a crash, besides its slots. None of it is replicated."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from swarmctl.model.keys.write import Write
from swarmctl.model.slots.clock import Clock
from swarmctl.protocol.wire.consensus import Accepted, Ballot


class Run(NamedTuple):
    first: int
    last: int
    since: float
    """The swarm time of its first write."""


class PendingRuns(NamedTuple):
    """One actor's writes that are short of the same number of copies."""

    actor: str
    w: int
    runs: list[Run]


class TimeMark(NamedTuple):
    """Swarm time and this machine's two clocks, at one instant."""

    time: float
    monotonic: float
    wall: float
    is_sure: bool


class LongDelete(NamedTuple):
    agent: str
    sequence: int
    write: Write


_HINTS = frozenset(
    ("time_mark", "last_time", "marked", "clearing", "floors", "horizon", "pending", "accepted_at", "serials_seen")
)
"""The fields that can wait for a commit that something else asks for. Most only describe slots, and are lost or kept
along with those. Losing one of the others only makes the replica more cautious, or less well informed."""


@dataclass
class HardState:
    """Assigning to a field is a promise: nothing leaves the node until it is on the disk. `_HINTS` are the exceptions.

    Only the module named above a field assigns to it.
    """

    # replica/storage/store.py
    life: bytes = b""
    """Drawn anew each time that the store is opened."""
    lineage: bytes = b""
    """Drawn anew when the store may not be the one that last ran."""
    # swarm_time.py
    time_mark: TimeMark | None = None
    # keyspace/dots.py
    actor: str | None = None
    last_time: float = 0.0
    """Of the actor's last write."""
    # keyspace/sharded_slots.py
    marked: int = 0
    """A Bloom filter of the keys with a marker."""
    # keyspace/merge.py adds, and forgetting/clearing.py removes
    clearing: dict[str, float] = field(default_factory=dict)
    """The keys whose cleared members may lack tombstones, each with the swarm time since when."""
    # keyspace/pruning.py
    floors: dict[str, dict[str, bool]] = field(default_factory=dict)
    """By log, the actors whose floor is not applied yet."""
    horizon: Clock = field(default_factory=dict)
    """Where floors prune ahead of progress."""
    # keyspace/collected.py
    collected: Clock = field(default_factory=dict)
    """Every replica has covered this, so history under it may be gone. Progress covers it."""
    # writes/plain.py
    long_deletes: dict[bytes, LongDelete] = field(default_factory=dict)
    """Those under way, by the name of their operation."""
    # replication/quorum.py
    pending: list[PendingRuns] = field(default_factory=list)
    # replication/sync_state.py
    synced: bool = False
    """It has pulled from every peer since it last may have lost writes."""
    filled: bool = False
    """It has pulled from a majority, or from one that had, and so is no longer an empty store."""
    mending: bool = False
    """Damaged rows were removed, so progress claims more than the store holds."""
    was_lost: bool = False
    # consensus/acceptor.py
    promised: Ballot = field(default_factory=Ballot)
    accepted: Accepted | None = None
    accepted_at: float | None = None
    """On this machine's monotonic clock."""
    serial: int = 0
    """Rises with each vote."""
    serials_seen: dict[str, int] = field(default_factory=dict)
    may_have_forgotten: bool = False
    """Leases may have been granted that the register does not know of, as when a majority had lost their stores."""
    # consensus/recovery.py
    memory: Literal["lost", "rebooted", "whole"] = "whole"
    voting_epoch: int = 0
    # consensus/proposer.py
    proposed: Clock = field(default_factory=dict)
    """The last dot that it proposed."""
    proposed_time: float = 0.0

    def __post_init__(self) -> None:
        self.take_changes()
        self.take_promise()

    def __setattr__(self, name: str, value: object) -> None:
        fields = self.__dict__
        fields[name] = fields.setdefault("_changes", {})[name] = value
        if name not in _HINTS:
            fields["_has_promise"] = True

    @property
    def has_changes(self) -> bool:
        return bool(vars(self).get("_changes"))

    def take_promise(self) -> bool:
        """Whether any field but a hint was assigned since the last call."""
        return bool(vars(self).pop("_has_promise", False))

    def take_changes(self) -> dict[str, object]:
        """By name, the fields assigned since the last call."""
        changes: dict[str, object] = vars(self).pop("_changes", {})
        return changes
