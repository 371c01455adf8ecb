"""What the protocol asks of a store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

from swarmctl.model.slots.blocks import Block, StoredRegisters
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.rows import Replaced, Row
from swarmctl.model.slots.slot import Place, Record, Slot
from swarmctl.protocol.runtime.memos import Memos
from swarmctl.protocol.runtime.state import HardState

Provenance = Literal["unbroken", "rebooted", "replaced", "damaged"]
"""Whether it is the very store that last ran, may be an old copy of it, is known to be new or old, or lost rows."""


class DedupRecord(NamedTuple):
    """A write that was made, kept so that a repeat of it is not."""

    sequence: int
    actor: str
    counter: int
    first_call: bytes | None = None
    """A packed `op_ids.FirstCall`."""


class SlotStore(Protocol):
    """What reading and editing one key takes. A proposer's draft is one too, and is no more than this."""

    progress: Clock
    state: HardState

    @property
    def provenance(self) -> Provenance: ...

    @property
    def memos(self) -> Memos: ...

    @property
    def now(self) -> float:
        """Swarm time, as the node last set it. Values that have expired by then are held, and not to be shown."""

    def get(self, key: str, slot_id: bytes) -> Slot:
        """EMPTY if there is none."""

    def issue(self, key: str, slot_id: bytes, slot: Slot, actor: str, counter: int) -> None:
        """`put` and `advance` for a dot of our own, which the next `commit` may not put off."""

    def tags(self, key: str) -> set[bytes]:
        """The first bytes of the key's slot ids."""

    def scan(self, key: str, low: bytes, high: bytes) -> Iterator[tuple[bytes, Slot]]:
        """The key's slots with low <= id < high, in order."""

    def live(self, key: str, tag: bytes, low: bytes = b"") -> Iterator[tuple[bytes, Slot]]:
        """The key's slots with this tag, from `low` on, that hold a value. Tombstones cost it nothing."""

    def entries_before(self, key: str, low: bytes, high: bytes) -> Iterator[tuple[bytes, Slot]]:
        """As `scan` over a log's entries, in reverse."""


class Storage(SlotStore, Protocol):
    """Changes show at once, and a crash leaves all of a commit or none. Iterators must be used up within one step."""

    error: str | None
    """Why it can store nothing for now. It can still be read."""
    now: float

    @property
    def is_step_full(self) -> bool:
        """Whether so much was read and put since the last commit that a loop should let other work in.

        A count of keys or writes can't tell: one may stand for megabytes, or for a thousand slots.
        """

    def prefetch(self, keys: Iterable[str]) -> None:
        """They are about to be looked up, and finding the new and the plain ones together is much quicker."""

    def prefetch_slots(self, places: Iterable[Place]) -> None:
        """The same for single slots, of any kind of key."""

    def put(self, key: str, slot_id: bytes, slot: Slot, row: Row | None = None) -> None:
        """Give its `row` if it is packed already."""

    def put_newer(self, rows: Sequence[Row]) -> tuple[Sequence[tuple[Row, Replaced]], list[Row]]:
        """Keep, as they are, the rows whose places are empty or whose slots they replace (`Row.replaces`).

        Returns those, each with what was there, and then the others.
        """

    def registers_to_replace(self, keys: Sequence[str]) -> list[Slot]:
        """Of the first keys, up to one that comes again or has another kind of slot. Call `issue_rows` next."""

    def issue_rows(self, changes: Sequence[tuple[Row, Slot]], actor: str, counter: int) -> None:
        """As `issue`, for a row in place of each of those registers. `counter` is the last of their dots."""

    def registers_for_block(self, keys: list[str], fewest: int) -> StoredRegisters | None:
        """Of the first keys, for as long as each is new, a small value or a tombstone. The keys must all differ."""

    def issue_block(self, block: Block, ids: Sequence[int]) -> None:
        """As `issue_rows`, in place of the rows that `registers_for_block` has just given."""

    def put_block(self, block: Block) -> bool:
        """Keep all of it, if it holds just the rows that the block replaces. Otherwise nothing changes."""

    def blocks_since(self, actor: str, after: int) -> list[Block]:
        """Those between this counter and `progress` that were lately issued or put, in order."""

    def live_keys(self, low: str) -> Iterator[str]:
        """In order, every key that has data, and a few that lost it lately."""

    def listing(
        self, low: str, high: str, reverse: bool = False, with_values: bool = True
    ) -> Iterator[tuple[str, bytes | None]]:
        """As `live_keys`, for low <= key < high, each with its `lone_register`; without values, a small one's id."""

    def plain_names(self, low: str, high: str, reverse: bool) -> Iterator[str]:
        """The first keys of that `listing`, more quickly. They are all small lone registers, and may end at any key."""

    def small_lone_registers(self, keys: Sequence[str]) -> dict[str, bytes]:
        """The `lone_register` of those where it is small, found together."""

    def unknown_among(self, keys: Sequence[str]) -> set[str]:
        """Those of which it holds no slot at all."""

    def packed(self, key: str, low: bytes) -> Iterator[tuple[bytes, bytes]]:
        """As `scan` to the key's end, with each slot as it is stored."""

    def lone_register(self, key: str) -> bytes | None:
        """The key's one slot, packed, if that is a register that never expires and has not just changed.

        Most keys are such, and a bulk read passes them on without unpacking them.
        """

    def leased_keys(self, low: str) -> Iterator[str]:
        """In order, every key with a lease that was not released, and a few others that changed lately."""

    def tidy(self, after: int, limit: int, tidied: Callable[[Record], Slot]) -> tuple[int, int]:
        """`rewrite` the next slots that have history (`model/slots/history.py`), each as `tidied` gives it back.

        Returns how many changed, and the number to go on after. That is 0 at the start, and when none is left.
        """

    def count_history(self) -> int:
        """Of the slots that have some, as of a few seconds ago."""

    def expiring(self, after: float, through: float) -> Iterator[tuple[float, str, bytes]]:
        """The time, key and id of each slot whose first version to expire does so in this period, in order."""

    def rewrite(self, records: Sequence[Record]) -> None:
        """Put these in place of slots that it holds, although their clocks may be less. EMPTY leaves no trace."""

    def keys(self, low: str) -> Iterator[str]:
        """Every key from `low` on, in order, the deleted too."""

    def logs(self) -> list[str]:
        """The keys that have ever had entries, or been sharded as a log."""

    def since(self, actor: str, after: int) -> Iterator[tuple[int, Row]]:
        """The slots whose clock has `actor` past `after`, each with that counter and ordered by it."""

    def tops(self) -> Clock:
        """Covers the clock of every slot, also of those beyond a gap in `progress`."""

    def drop(self, key: str, low: bytes, high: bytes, limit: int) -> int:
        """Remove at most `limit` slots, from `low` up, leaving no trace. Returns how many.

        It stops early if the step is full.
        """

    def advance(self, actor: str, counter: int) -> None:
        """Raise `progress`."""

    def operation(self, name: bytes) -> DedupRecord | None: ...

    def remember(self, name: bytes, operation: DedupRecord) -> None:
        """For a day at least."""

    def roots(self) -> dict[str, int]:
        """Digests of the content, by actor. Two stores with equal roots hold the same slots."""

    def settled_root(self) -> int | None:
        """One digest of everything, if that costs nothing to know."""

    def digests(self, actor: str) -> dict[int, int]:
        """What makes up the actor's root, by range of counters."""

    def in_range(self, actor: str, number: int) -> list[tuple[int, str, bytes]]:
        """The checksum, key and id of each slot that the range's digest may depend on."""

    def commit(self, *, is_required: bool = False) -> None:
        """Write all changes to the file, or none. Unless it is required or a dot was issued, they may wait."""

    def note_sync(self) -> None:
        """Every commit so far has reached the disk."""

    def can_read_at_once(self, key: str) -> bool:
        """Whether the key's slots are known to be on the disk as they are, so that no crash could take a read back."""

    def maintain(self, now: float) -> None:
        """Called on each tick, for work that nothing waits on."""
