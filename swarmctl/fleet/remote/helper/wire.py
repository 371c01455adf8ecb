"""The frames in which calls to the helper and their results travel: two lengths, JSON, and perhaps raw bytes."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, get_type_hints

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import fields_of

LENGTHS = struct.Struct(">II")


@frozen
class HelperCall:
    id: int
    module: str
    function: str
    """Its qualified name."""
    arguments: dict[str, object]
    """By name, without the machine. One that is bytes is None here, and follows the JSON."""


@frozen
class HelperReply:
    id: int | None
    """None in a heartbeat."""
    result: object = None
    """None also if it is bytes, which follow the JSON."""
    error: str | None = None


def frame(message: HelperCall | HelperReply, data: bytes = b"") -> bytes:
    text = json.dumps(message, default=lambda part: sorted(part) if isinstance(part, frozenset) else fields_of(part))
    return LENGTHS.pack(len(text), len(data)) + text.encode() + data


@cache
def types_of(function: Callable[..., object]) -> dict[str, Any]:
    """Of its parameters, by name, and of its "return"."""
    return get_type_hints(function)
