"""A key's slots as the JSON object that stands for it."""

from collections.abc import Mapping, Sequence
from typing import Any

from swarmctl.model import limits
from swarmctl.model.encoding.packing import packed_list
from swarmctl.model.encoding.values import decode
from swarmctl.model.keys.read import Read, fold
from swarmctl.model.keys.sharding import fits
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import marker_in
from swarmctl.model.slots.slot import EMPTY, Slot, age_order, sole_values, unpacked

LONGEST_LINE = 256 * limits.MIB
"""Characters."""

Line = dict[str, Any]
Slots = Mapping[bytes, Slot]


def lines_of_page(page: Sequence[tuple[str, Slots | bytes]]) -> list[Line]:
    """Most keys are a lone register, and come as it is stored. Their values are decoded together."""
    packed = {key: slots for key, slots in page if isinstance(slots, bytes)}
    encoded = {key: value for key, value in zip(packed, sole_values(list(packed.values())), strict=True) if value}
    values = dict(zip(encoded, decode(packed_list(list(encoded.values()))), strict=True))
    lines = (
        {"key": key, "kind": "register", "value": values[key]}
        if key in values
        else line_of(key, {kinds.REGISTER: unpacked(slots)} if isinstance(slots, bytes) else slots)
        for key, slots in page
    )
    return list(filter(None, lines))


def line_of(key: str, slots: Slots) -> Line | None:
    """None for a key that is deleted, or only claimed."""
    if len(slots) == 1 and len(versions := slots.get(kinds.REGISTER, EMPTY).versions) == 1:
        only = versions[0]
        if only.value and only.expires is None:  # most keys
            return {"key": key, "kind": "register", "value": decode(only.value)}
    read = fold(key, slots)
    if not read.exists:
        return None
    line = {"key": key, **_part(read, slots)}
    for kind in read.other_kinds:
        part = _part(fold(key, _of_kind(slots, kind)), slots)
        if kind == "register" and (marker := marker_in(slots.get(kinds.MARKER, EMPTY))):
            # The siblings that fit are folded into the value already.
            misfits = [decode(each.value or b"") for each in slots[kinds.REGISTER].live if not fits(marker.kind, each)]
            if read.kind == "register":
                line["siblings"] = [*misfits, *read.siblings]
                continue
            part = {"kind": kind, "value": misfits[-1]} | ({"siblings": misfits} if misfits[1:] else {})
        line.setdefault("other_kinds", []).append(part)
    return line


def _part(read: Read, slots: Slots) -> Line:
    part: Line = {"kind": read.kind, "value": read.value}
    if read.sharded == read.kind:
        part["sharded"] = True
    if read.kind == "per-agent":
        part["rows"] = dict(sorted(read.rows.items()))
    if read.kind == "register" and len(read.siblings) > 1:
        part["siblings"] = read.siblings
    elif read.kind in ("map", "per-agent") and (siblings := _siblings_by_name(_of_kind(slots, read.kind))):
        part["siblings"] = siblings
    elif read.kind == "log":
        part["times"], part["writers"] = _authorship(len(read.value), slots)
    if expires := _expiries(read):
        part["expires"] = expires
    return part


def _expiries(read: Read) -> float | list[float | None] | dict[str | None, float | None] | None:
    """A register's time, or one for each of its siblings; or a time for each row that has one."""
    versions = [version for version in read.versions if not version.deleted]
    if all(version.expires is None for version in versions):
        return None
    if read.kind == "per-agent":
        latest = {version.field: version.expires for version in versions if version.field}
        return {agent: time for agent, time in latest.items() if time is not None}
    times = [version.expires for version in versions if version.field is None][: len(read.siblings)]
    return None if read.kind != "register" or not any(times) else times if len(times) > 1 else times[0]


def _of_kind(slots: Slots, kind: str) -> Slots:
    return {slot_id: slot for slot_id, slot in slots.items() if slot_id[:1] in kinds.TAGS[kind]}


def _siblings_by_name(slots: Slots) -> dict[str, list[Any]]:
    return {
        kinds.name_of(slot_id): [decode(value) for value in values]
        for slot_id, slot in sorted(slots.items())
        if len(values := [value for value in slot.values if value != kinds.REMOVED]) > 1
    }


def _authorship(count: int, slots: Slots) -> tuple[list[float], list[str]]:
    entries = sorted((slot.versions[0] for slot_id, slot in slots.items() if slot_id[:1] == kinds.ENTRY), key=age_order)
    if count > len(entries):  # a sharded log starts with the items of its register
        base = slots[kinds.REGISTER].live[-1]
        entries[:0] = [base._replace(time=min(each.time for each in [base, *entries[:1]]))] * (count - len(entries))
    return [entry.time for entry in entries], [entry.writer for entry in entries]
