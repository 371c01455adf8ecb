"""What has changed since the last commit and the last fsync, and how a commit's row holds it."""

from __future__ import annotations

from typing import NamedTuple

from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Slot
from swarmctl.protocol.runtime.storage import DedupRecord

Place = tuple[str, bytes]
"""A key, and the id of one of its slots."""


class Commit(NamedTuple):
    slots: list[tuple[Place, Slot]]
    progress: Clock
    state: dict[str, object]
    """The fields of the HardState that changed."""
    operations: dict[bytes, DedupRecord]


class Uncommitted:
    def __init__(self) -> None:
        self.slots: dict[Place, Slot] = {}
        self.progress: Clock = {}
        self.operations: dict[bytes, DedupRecord] = {}

    def __bool__(self) -> bool:
        return bool(self.slots or self.progress or self.operations)

    def take(self, state: dict[str, object]) -> Commit:
        commit = Commit(list(self.slots.items()), self.progress, state, self.operations)
        self.slots, self.progress, self.operations = {}, {}, {}
        return commit


class Unsynced:
    """The keys with a change that a crash or a power cut could yet take back."""

    def __init__(self) -> None:
        self.uncommitted: set[str] = set()
        self._committed: set[str] = set()
        self.may_be_any = False
        """For a bulk load, whose keys are too many to list."""

    def __contains__(self, key: str) -> bool:
        return self.may_be_any or key in self.uncommitted or key in self._committed

    def note_commit(self, *, needs_sync: bool) -> None:
        if self.uncommitted:
            self._committed, self.uncommitted = self.uncommitted if needs_sync else set(), set()

    def note_sync(self, *, is_loading: bool) -> None:
        self._committed.clear()
        self.may_be_any &= is_loading
