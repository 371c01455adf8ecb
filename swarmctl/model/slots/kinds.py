"""The kinds of key, and the slots that each is made of. A slot's id is a one-byte tag and a name."""

from __future__ import annotations

from hashlib import blake2b

MARKER = b"!"
"""Says that a register is sharded, or was."""
SHARD = b"c"
ENTRY = b"e"
FLOOR = b"f"
"""How far one actor's entries are deleted or pruned."""
GENERATION = b"g"
"""Names some retired actors. These are under `NO_KEY`."""
LEASE = b"l"
FIELD = b"m"
OPERATION = b"o"
"""Says that an `op_id` was used. These are all under `NO_KEY`."""
ROW = b"p"
REGISTER = b"r"
ELEMENT = b"s"
TASK = b"t"
SCHEDULES = b"w"
"""The one slot that says up to when each schedule has been served. It is under `NO_KEY`."""
CLEARED = b"x"
"""Followed by a tag: the members with that tag that were deleted at once. See `cleared.py`."""
ZERO = b"z"
"""What a delete saw of one counter shard."""
SUMMARY = b"~"
"""Sorts last, so that reading a key can stop before its summaries."""
END = b"\xff"

NO_KEY = ""
"""No user's key is empty, and no listing or watch shows this one."""

CHAINED = (REGISTER, FIELD)
"""The slots whose writes can conflict. There, conflicts = writes - depth gained."""

PLAIN_REGISTER = frozenset({REGISTER, LEASE})
"""A key with no other tags is at most one value, which may be claimed."""

KINDS = ("register", "counter", "map", "set", "per-agent", "log")
"""If replicas made a key as several kinds, a read gives the first of them, and the others beside it."""
SHARDED_KINDS = ("counter", "log", "map", "per-agent")
TAGS = {
    "register": (REGISTER,),
    "counter": (SHARD, ZERO),
    "map": (FIELD,),
    "set": (ELEMENT,),
    "per-agent": (ROW,),
    "log": (ENTRY, FLOOR, SUMMARY),
}
DATA = frozenset(tags[0] for tags in TAGS.values())
"""The slots that hold the user's data. The others are bookkeeping."""
MEMBERS = (FIELD, ELEMENT)
"""A key may have any number of these, and each is written and deleted by itself."""
REPLACEABLE = (REGISTER, FIELD, ELEMENT, ROW)
"""The slots that a delete leaves a tombstone in."""
FORGETTABLE = frozenset([*REPLACEABLE, MARKER, LEASE, TASK, OPERATION])
"""The slots whose values can be gone without a trace. Entries are not among them: their floors stay."""
WRITTEN_BY = {
    "register": "put or update",
    "counter": "incr",
    "map": "set_field",
    "set": "add",
    "per-agent": "put with own=True",
    "log": "append",
}

REMOVED = b""
"""In a field of a sharded map: hides the base's field, which a tombstone would let through."""


def after_tag(tag: bytes) -> bytes:
    """An id past every slot that starts with `tag`."""
    return tag[:-1] + bytes([tag[-1] + 1])


def named(tag: bytes, name: str) -> bytes:
    return tag + name.encode()


def name_of(slot_id: bytes) -> str:
    return slot_id[1:].decode()


def element_id(encoded: bytes) -> bytes:
    return ELEMENT + blake2b(encoded, digest_size=16).digest()


def entry_id(actor: str, counter: int) -> bytes:
    """An entry is numbered by its dot, so one actor's entries sort in the order that they were written."""
    return b"e%b\0%b" % (actor.encode(), counter.to_bytes(8, "big"))


def dot_of_entry(slot_id: bytes) -> tuple[str, int]:
    return slot_id[1:-9].decode(), int.from_bytes(slot_id[-8:], "big")


def after_entries(actor: str) -> bytes:
    return b"e%b\1" % actor.encode()


def summary_id(rule: str, actor: str, window_number: int) -> bytes:
    return f"~{rule} {actor} {window_number}".encode()


def describe_slot(slot_id: bytes) -> str:
    tag = slot_id[:1]
    if tag == ENTRY:
        return "entry {1} of {0}".format(*dot_of_entry(slot_id))
    if tag == ELEMENT:
        return f"element {slot_id[1:5].hex()}"
    return _WORDS.get(tag, "unknown slot {}").format(slot_id[1:].decode(errors="replace"))


_WORDS = {
    MARKER: "shard marker",
    SHARD: "shard of {}",
    FLOOR: "floor of {}",
    GENERATION: "generation {}",
    LEASE: "lease",
    FIELD: "field {}",
    ROW: "row of {}",
    REGISTER: "register",
    TASK: "task {}",
    CLEARED: "cleared members",
    ZERO: "deleted total of {}",
    SUMMARY: "summary {}",
}
