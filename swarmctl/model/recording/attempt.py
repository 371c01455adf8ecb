"""What a replica tells its contention log about each write that it coordinates.

Every write has a depth, one more than the deepest version that it replaced. Writes that take turns gain one depth each,
so over the swarm, the concurrent writes are the writes less the depth gained. A client also sends, with a `put`, what
its last read of the key showed. Where writes are both concurrent and stale, the two counts' overlap is an estimate.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from swarmctl.model.recording.usage import Usage

Outcome = Literal["write", "retry", "claim", "refused-claim"]
Shape = Literal["", "create", "same", "delta", "append", "shrink", "fields", "replace", "delete", "adjust", "rate"]


class Attempt(NamedTuple):
    time: float
    """Seconds since the epoch."""
    key: str
    writer: str
    outcome: Outcome
    kind: str
    """The kind of key that was written: "counter" for an `update` of a register sharded as one."""
    slot: str = ""
    """Which slot `depth` belongs to: a register's only one, or a map's field."""
    depth: int = 0
    """0 where writes can't conflict: counters, logs, sets and per-agent rows."""
    seconds: float = 0.0
    """How long the client spent on this attempt, its read and backoff included; 0 if it did not say."""
    shape: Shape = ""
    """How a register's new value differs from the one it replaces."""
    blind: bool = False
    """A `put` with no context, which sharding can translate only into a per-agent row."""
    fields: tuple[str, ...] = ()
    """The fields that changed, for the shape "fields"."""
    delta: int | float = 0
    """The step, for the shape "delta"."""
    disturbed: bool = False
    """The replica saw a whole server as suspect or dead."""
    waited: float = 0.0
    """Seconds that it stood in line for its turn, or for a lease."""
    after_get: bool = False
    """A blind `put` whose client had just read the key."""
    overwrote: bool = False
    """Such a `put` replaced a version that the read did not show."""
    in_transaction: bool = False
    """It is one part of a transaction. A retry is then counted under the key whose check failed."""
    usage: tuple[Usage, ...] = ()
    """What the client of an `update` told of it."""
    expires: bool = False
    """It gave the value a `ttl`."""
    alike: Mapping[str, int] = {}
    """Other keys that were written with it and in the same way, each with its depth."""
