"""Sharding a register and undoing that, and which writes a sharded key takes without the deciders."""

from __future__ import annotations

from swarmctl.model import limits
from swarmctl.model.encoding.packing import pack
from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import LimitExceeded, NotShardable, WrongKind
from swarmctl.model.keys import sharding
from swarmctl.model.keys.read import Read, fold, value_once_sharded
from swarmctl.model.keys.write import Write
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import Marker
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.keyspace.deletes import Deletes
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.runtime.environment import EditEnvironment
from swarmctl.protocol.runtime.storage import SlotStore
from swarmctl.protocol.writes.edit import Edit


def becomes_plain(store: SlotStore, write: Write) -> bool:
    """Whether a conditional write is to a key sharded as a counter or a log, where writes commute.

    The agent's replica asks, so that such a key works in a partition. If it has yet to hear of the sharding, the
    proposer's answer sends the write back. One that makes the key stays conditional: it holds a default besides its
    step, and two of those would count the default twice.
    """
    if write.op != "put" or not write.conditional or not (marker := key_view.marker_of(store, write.key)):
        return False
    is_for_another_kind = write.is_patch and not (write.context and write.context.folded == marker.kind)
    is_creation = write.change is not None and write.change.shape == "create"
    return marker.active and marker.kind in sharding.COMMUTING and not (is_for_another_kind or is_creation)


class Sharder:
    def __init__(self, env: EditEnvironment, author: Author, deletes: Deletes) -> None:
        self._env = env
        self._store = env.store
        self._author = author
        self._deletes = deletes

    def shard(self, edit: Edit) -> None:
        key, kind = edit.write.key, sharding.check_kind(edit.write.value)
        if any(rule.forbids and rule.matches(key) for rule in self._env.config.shards):
            raise NotShardable(f"{key!r} is under `never_shard` in the inventory. Take it out there first.")
        marker = key_view.marker_of(self._store, key)
        if not (marker and marker.active and marker.kind == kind):
            found = key_view.kind_of(self._store, key)
            sharding.check_is_register(key, found, marker.kind if marker and marker.active else None)
            value_once_sharded(read := self._read(edit), kind)  # raises if it can't be
            if marker and marker.kind != kind and key_view.holds(self._store, key, marker.kind):
                self._absorb(edit, read, marker.kind)
        self._author.replace(key, kinds.MARKER, pack(Marker(kind, active=True)), edit.writer)

    def unshard(self, edit: Edit) -> None:
        key = edit.write.key
        if not ((marker := key_view.marker_of(self._store, key)) and marker.active):
            raise WrongKind(f"{key!r} is not sharded, so there is nothing to undo.")
        if (read := self._read(edit)).sharded == read.kind:
            self._absorb(edit, read, marker.kind)
        self._author.replace(key, kinds.MARKER, pack(Marker(marker.kind, active=False)), edit.writer)

    def follow_rule(self, key: str, kind: str, writer: str) -> None:
        """Shard the key if the inventory says so. One whose sharding was undone stays as it is.

        A plain write may do this too. An `update` decided meanwhile read only the base, so it and the shards add up.
        """
        store, config = self._store, self._env.config
        if not config.shards or key_view.marker_of(store, key) or config.shard_kind_for(key) != kind:
            return
        fits = all(sharding.fits(kind, each) for each in store.get(key, kinds.REGISTER).live)
        if fits and key_view.kind_of(store, key) in (None, "register", kind):
            self._author.replace(key, kinds.MARKER, pack(Marker(kind, active=True)), writer)

    def _absorb(self, edit: Edit, read: Read, kind: str) -> None:
        """Move the folded value into the register. Siblings stay, and so do base versions that were left out of it."""
        key, writer, values = read.key, edit.writer, [encode(sibling) for sibling in read.siblings]
        if kind == "per-agent" and read.sharded:  # no row saw the others
            values = [*(row for row in map(encode, read.rows.values()) if row != values[-1]), values[-1]]
        for number, value in enumerate(values):
            slot = self._store.get(key, kinds.REGISTER)
            kept = slot.live if number else [each for each in slot.live if not sharding.fits(kind, each)]
            self._author.write(key, kinds.REGISTER, slot, value, writer, slot.depth + (not number), None, kept)
        list(self._deletes.erase(key, read.seen(), writer, [kind], edit.findings and edit.findings.through))

    def _read(self, edit: Edit) -> Read:
        """As a register or a sharded one. It leaves out the elements of a set that was made under the same key."""
        key, findings = edit.write.key, edit.findings
        if findings is None:
            return fold(key, dict(key_view.readable(self._store, key, without=[kinds.ELEMENT])))
        if findings.members is None:
            raise LimitExceeded(
                f"{key!r} takes over {limits.VALUE_BYTES:,} bytes, which is more than a register holds. "
                "Leave it sharded, or delete some of it first."
            )
        rest = key_view.readable(self._store, key, without=[kinds.ENTRY, *kinds.MEMBERS])
        return fold(key, {**findings.to_erase, **dict(rest)}, members=findings.members)
