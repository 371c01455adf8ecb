"""The messages that carry slots from store to store: pushes, gossip, pulls and anti-entropy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.slots.clock import CheckedClock, CheckedCounter
from swarmctl.model.slots.rows import Bundle
from swarmctl.protocol.wire.consensus import Voter
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.messages import Message, Question
from swarmctl.protocol.wire.requests import OperatorRequest

# Pushing


class Range(NamedTuple):
    actor: str
    after: CheckedCounter
    last: CheckedCounter


@frozen
class Span(Message):
    """Every slot that some actors wrote within these ranges of their counters."""

    waits_for = Durability.PROMISES
    ranges: Sequence[Range]
    bundle: Bundle
    stamp: float | None
    """A sender that wants an acknowledgement gives its own time, and gets it back in `Held`."""
    blocks: Sequence[Bundle] = ()
    """Those of the slots that were written as blocks, each a packed `Block`."""


@frozen
class Held(Message):
    """The sender has on disk every write of `actor` up to `counter`."""

    actor: str
    counter: CheckedCounter
    stamp: float


# Gossip and pulling


@frozen
class Progress(Message):
    """How far the sender has got. A receiver that finds a difference pulls."""

    waits_for = Durability.OWN_WRITES
    total: int
    digest: bytes
    root: int | None
    """A digest of its content, if that is at rest."""
    view_digest: int
    collected: int
    """The sum of its collected point."""


@frozen
class Behind(Message):
    """A quorum read found that the receiver lacks writes."""

    waits_for = Durability.OWN_WRITES


class SyncState(NamedTuple):
    """What a store can vouch for."""

    counts_for: int
    """The largest R toward which it counts."""
    is_synced: bool
    is_filled: bool
    is_mending: bool
    total: int
    """The sum of its progress."""
    was_lost: bool = False
    """It is known to have lost writes, and has yet to pull from every peer. A reboot alone does not make it so."""
    voter: Voter | None = None


class Page(NamedTuple):
    bundle: Bundle
    rest: CheckedClock | None
    """Where the next page starts, if there is one."""
    vector: CheckedClock
    """In a first page, the sender's progress where it exceeds the receiver's."""
    life: int
    prune_rounds: int
    sync_state: SyncState
    lags: CheckedClock
    """In a first page, the sender's progress where it is less than the receiver's."""
    collected: CheckedClock
    """The sender's collected point; but in a first page, nothing if the receiver covers it."""


@frozen
class Pull(Question[Page]):
    waits_for = Durability.OWN_WRITES
    after: CheckedClock
    is_first: bool
    registers: dict[str, CheckedClock] | None = None
    """By sharded key, its register as an earlier page brought it. It would else come with each page of the key."""


@frozen
class Dump(OperatorRequest[Page]):
    """The operator's request to pull, as a peer would."""

    weight = 4.0
    after: CheckedClock
    is_first: bool


# Anti-entropy


@frozen
class CompareDigests(Question[dict[str, list[tuple[int, int]]]]):
    """For each actor whose root differs, the number and the digest of each of its ranges."""

    waits_for = Durability.OWN_WRITES
    roots: dict[str, int]
    progress: CheckedClock | None
    """If given, only for the actors of which both should hold the same."""


class DifferingSlots(NamedTuple):
    bundle: Bundle
    checksums: list[int]
    more: bool
    progress: CheckedClock


@frozen
class CompareRange(Question[DifferingSlots]):
    waits_for = Durability.OWN_WRITES
    actor: str
    number: CheckedCounter
    known: Sequence[int]
    """The checksums of the slots that the asker has."""
