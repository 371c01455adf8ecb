"""Filling the tables from one replica, a page at a time, so that it is never held up and a log is never held whole."""

from collections.abc import Iterable

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.json_values import to_json
from swarmctl.model.encoding.values import check_text, decode
from swarmctl.model.keys.read import KeyInfo, fold
from swarmctl.model.slots import kinds
from swarmctl.model.slots.slot import Slot, Version, age_order
from swarmctl.ops.keys.claims import list_claims
from swarmctl.ops.query.database import TABLES, Scratch
from swarmctl.ops.queues import queue_names, tasks_of
from swarmctl.ops.sync import Step, filled_pivot
from swarmctl.protocol.wire.queries import AS_IT_IS, KEYS_PER_PAGE, ListKeys, ReadKey, ReadKeys, SlotPage

_WRITTEN = {tags[0] for tags in kinds.TAGS.values()}


async def copy_tables(swarm: SwarmAccess, scratch: Scratch, prefix: str, step: Step) -> dict[str, str]:
    """Returns why any replica's writes may be missing."""
    check_text(prefix, "prefix", may_be_empty=True)
    pivot = await filled_pivot(swarm, step)
    admin, copied = pivot.admin, 0
    after: str | None = "" if scratch.tables & {"keys", "entries"} else None
    while after is not None:
        found, after = await admin.call_patiently(ListKeys(1, prefix, after, KEYS_PER_PAGE))
        listed = [
            each for each in map(KeyInfo, found, found.values()) if each.kind == "log" or "keys" in scratch.tables
        ]
        while listed:
            pages = await admin.call_patiently(ReadKeys(1, [each.key for each in listed]))
            for info, page in zip(listed, pages, strict=False):
                await _copy_key(admin, scratch, info, page)
            del listed[: len(pages)]
            step(f"Copying ({(copied := copied + len(pages)):,} keys)")
    for queue in await queue_names(pivot.admin, prefix) if "tasks" in scratch.tables else ():
        async for some in tasks_of(pivot.admin, queue):
            rows = [task.fields() | {"queue": queue, "value": to_json(task.value)} for task in some]
            scratch.add("tasks", ([row[column] for column in TABLES["tasks"]] for row in rows))
    if "claims" in scratch.tables:
        claims = (await list_claims(swarm, prefix)).claims
        scratch.add("claims", ((c.key, c.holder, c.token, c.held_seconds, c.remaining_seconds) for c in claims))
    return pivot.causes


async def _copy_key(admin: ReplicaAdmin, scratch: Scratch, info: KeyInfo, page: SlotPage) -> None:
    key, is_log = info.key, info.kind == "log"
    slots: dict[bytes, Slot] = {}
    latest: list[Version] = []
    size, last_entry = 0, b""

    def add_entries(entries: Iterable[tuple[Version, object]]) -> None:
        if "entries" in scratch.tables:
            scratch.add("entries", ((key, each.time, each.writer, to_json(value)) for each, value in entries))

    while True:
        # The last page of a sharded key repeats some slots.
        streamed = {i: slot for i, slot in page.slots if is_log and i[:1] == kinds.ENTRY and i > last_entry}
        slots.update((i, slot) for i, slot in page.slots if not is_log or i[:1] != kinds.ENTRY)
        add_entries((slot.versions[0], decode(slot.versions[0].value or b"")) for slot in streamed.values())
        size, last_entry = size + sum(slot.size for slot in streamed.values()), max(streamed, default=last_entry)
        latest += [version for i, slot in page.slots if i[:1] in _WRITTEN for version in slot.versions]
        latest = sorted(latest, key=age_order)[-1:]
        if page.bookmark is None:
            break
        page = await admin.call_patiently(ReadKey(AS_IT_IS, key, page.bookmark))

    read = fold(key, slots)
    if is_log and read.kind == "log":  # it was sharded from a register, and starts with that list
        add_entries((slots[kinds.REGISTER].live[-1], item) for item in read.value)
    if "keys" in scratch.tables and (read.exists or last_entry):
        value = None if is_log else to_json(read.rows if read.kind == "per-agent" else read.value)
        size += sum(slot.size for slot in slots.values())
        scratch.add("keys", [(key, "log" if is_log else read.kind, value, size, latest[0].time, latest[0].writer)])
