"""msgpack, as frames, stores and contexts use it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import msgpack

from swarmctl.model.encoding.records import as_sent
from swarmctl.model.limits import KIB

UNREADABLE = (ValueError, TypeError, RecursionError, msgpack.UnpackException)
"""What unpacking garbage can raise."""

IS_NATIVE: bool = msgpack.Packer.__module__ != "msgpack.fallback"

# Making a Packer costs more than packing a small record. One is taken out while in use, so threads never share it.
_idle_packers: list[Any] = []
_LARGEST_KEPT_BUFFER = 256 * KIB


def pack(record: object) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer(default=as_sent)
    packed: bytes = packer.pack(record)
    if len(packed) <= _LARGEST_KEPT_BUFFER:
        _idle_packers.append(packer)
    return packed


def pack_each(records: Iterable[object]) -> list[bytes]:
    """Of many that hold no dataclass."""
    return list(map(msgpack.Packer().pack, records))


def packed_list(items: Sequence[bytes]) -> bytes:
    """Of items that are packed already."""
    count = len(items)
    return (b"%c" % (0x90 + count) if count < 16 else b"\xdd" + count.to_bytes(4, "big")) + b"".join(items)


def unpack(packed: bytes | bytearray | memoryview) -> Any:
    """Arrays come back as tuples."""
    return msgpack.unpackb(packed, use_list=False)
