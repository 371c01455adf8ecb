"""Deciding a write that must look at all of a large key: a conditional delete, sharding, or its undo.

A job of the proposer runs in one step, during which the replica serves nobody. So the looking is done beforehand, in
steps, and the job gets only the findings. They are still true by then, because:

- The key is locked. No other decided write to it is drafted meanwhile, and those drafted before have reached the store.
- Plain writes may still arrive, but none that the write is obliged to see: those were pulled before it began. The job
  erases only what was in the store when the looking began, so they survive it, as concurrent writes do.

The lock is only in the proposer's memory. If its term ends, nothing has been written, and the next one starts again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from swarmctl.model import limits
from swarmctl.model.keys.read import Parts, parts_of
from swarmctl.model.keys.write import Write
from swarmctl.model.slots import kinds
from swarmctl.model.slots.cleared import without_cleared
from swarmctl.model.slots.clock import Clock, covers
from swarmctl.model.slots.slot import Slot, age_order
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.storage import Storage
from swarmctl.protocol.writes import conditions

_FOLDED = (kinds.ENTRY, kinds.FIELD)


class Findings(NamedTuple):
    through: Clock
    """The store's progress when the looking began. Every member under it was looked at."""
    is_as_read: bool = True
    members: Parts | None = None
    """For sharding and its undo, the fields and entries. None if they are more than a register can hold."""
    to_erase: Mapping[bytes, Slot] = {}
    """Those of them that `through` does not suffice to erase: each actor's last entry, and fields beyond a gap."""


def is_large(store: Storage, write: Write, writer: str) -> bool:
    """Whether deciding it means looking at more members than one step may."""
    key, few = write.key, key_view.FEW_MEMBERS
    if write.context is None:
        # Tombstones count too: those of a small undo travel with its register, which they can only while they are few.
        rows = (row for tag in _FOLDED if tag in store.tags(key) for row in key_view.tagged(store, key, tag))
    elif conditions.checked_slots(store, write, writer) is not None:
        return False
    elif len(write.context.slots) > few:
        return True
    else:
        rows = (row for tag in kinds.MEMBERS if tag in store.tags(key) for row in store.live(key, tag))
    return any(islice(rows, few, None))


async def examine(env: Environment, write: Write, writer: str) -> Findings:
    store, key, through = env.store, write.key, dict(env.store.progress)
    if write.context is not None:
        for holds in conditions.holds(store, write, writer):
            if not holds:
                return Findings(through, is_as_read=False)
            await env.scheduler.sleep()
        return Findings(through)
    members, to_erase, size = defaultdict[str, list[Any]](list), dict[bytes, Slot](), 0
    for page in key_view.in_pages(store, key, _FOLDED) if _folds_members(store, write) else ():
        cleared = {kinds.CLEARED + kinds.FIELD: store.get(key, kinds.CLEARED + kinds.FIELD)}
        for kind, part in parts_of(without_cleared(dict(page) | cleared)).items():
            members[kind] += part
        to_erase |= {at: it for at, it in page if at[:1] == kinds.FIELD and not covers(through, it.clock)}
        to_erase |= {it.versions[0].actor: (at, it) for at, it in page if at[:1] == kinds.ENTRY}.values()
        size += sum(len(slot.live[-1].value or b"") for _, slot in page)
        if size > limits.VALUE_BYTES:
            return Findings(through)
        await env.scheduler.sleep()
    if "log" in members:
        members["log"].sort(key=age_order)
    return Findings(through, members=dict(members), to_erase=to_erase)


def _folds_members(store: Storage, write: Write) -> bool:
    """Into the register. Sharding does so only with what is left of an earlier sharding as another kind."""
    marker = key_view.marker_of(store, write.key)
    if marker is None or write.op == "unshard":
        return bool(marker and marker.active)
    return not marker.active and marker.kind != write.value
