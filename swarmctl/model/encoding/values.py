"""Keys and values: what is allowed, and the one encoding of each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from typing import Annotated, Any

import msgpack

from swarmctl.model import limits
from swarmctl.model.encoding.packing import UNREADABLE, pack
from swarmctl.model.errors import InvalidInput, LimitExceeded

INTEGERS = range(-(2**63), 2**64)
_LEAST, _MOST = INTEGERS[0], INTEGERS[-1]
PAST_EVERY_KEY = "\U0010ffff" * (limits.KEY_BYTES // 4 + 1)
_LARGEST_COUNTED = 1e300
"""Small enough that no number of shards adds up to infinity."""
_AS_THEY_ARE = frozenset({str, bytes, bool, type(None)})
_CONTAINERS = (dict, list, tuple)
_MOST_PARTS_WEIGHED = 10_000


class _Unstorable(Exception):
    """Its arguments are what was found, and the cure."""


def encode(value: Any) -> bytes:
    """Equal values give equal bytes: 1, 1.0 and True differ, and the order of a dict does not."""
    return check_size(encode_any_size(value))


def encode_any_size(value: Any) -> bytes:
    try:
        return pack(_canonical(value, 0))
    except (_Unstorable, UnicodeEncodeError):
        pass
    path, (what, cure) = _first_fault(value)
    raise InvalidInput(f"The value holds {what}{f' at {field_path(path)}' if path else ''}. {cure}")


def check_size(encoded: bytes) -> bytes:
    if len(encoded) > limits.VALUE_BYTES:
        where = f" Most of that is in {field_path(path)}." if (path := _largest_part(encoded)) else ""
        raise LimitExceeded(
            f"The value takes {len(encoded):,} bytes, and the limit is {limits.VALUE_BYTES:,}.{where} "
            "Split it over a map or a log, or store a reference to it."
        )
    return encoded


def decode(encoded: bytes) -> Any:
    return msgpack.unpackb(encoded)


def check_encoded(encoded: object) -> bytes:
    """Refuse bytes that would later fail every reader."""
    if type(encoded) is not bytes:
        raise InvalidInput("The write has no value.")
    if len(encoded) > limits.VALUE_BYTES:
        raise LimitExceeded(f"The value takes {len(encoded):,} bytes, and the limit is {limits.VALUE_BYTES:,}.")
    try:
        msgpack.unpackb(encoded)
    except UNREADABLE:
        raise InvalidInput("The value is not in swarmctl's encoding. Write it with swarmctl's client.") from None
    return encoded


def shown(given: object) -> str:
    """A bad argument, as an error quotes it."""
    try:
        return repr(given)[:40]
    except ValueError:  # Python refuses to spell an integer of thousands of digits
        return "a number of that size"


def field_path(path: Sequence[str | int]) -> str:
    """A place within a value, as an error names it: `steps[2].due`."""
    steps = (f".{it}" if type(it) is str and it.isidentifier() and len(it) <= 40 else f"[{shown(it)}]" for it in path)
    return f"`{''.join(steps).removeprefix('.')}`"


def check_text(text: object, what: str = "key", *, may_be_empty: bool = False) -> str:
    """Check a key, a prefix, a field or an op_id."""
    if type(text) is str and text.isascii() and 0 < len(text) <= limits.KEY_BYTES:  # nearly all
        return text
    if not isinstance(text, str):
        raise InvalidInput(f"The {what} must be a string, not {type(text).__name__}.")
    if not text and not may_be_empty:
        raise InvalidInput(f"The {what} is empty. Give at least one character.")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"The {what} {text[:40]!r} is not valid Unicode.") from None
    if size > limits.KEY_BYTES:
        raise LimitExceeded(f"The {what} takes {size:,} bytes, and the limit is {limits.KEY_BYTES:,}. Shorten it.")
    return text


Key = Annotated[str, check_text]


def _canonical(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is int and _LEAST <= value <= _MOST) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, _CONTAINERS):
        if depth >= limits.NESTING:
            raise LimitExceeded(f"The value is nested more than {limits.NESTING} deep, or holds itself. Flatten it.")
        if not isinstance(value, dict):
            return [item if type(item) in _AS_THEY_ARE else _canonical(item, depth + 1) for item in value]
        for name in value:
            if not isinstance(name, str):
                raise _Unstorable(f"a dict with the key {shown(name)}", "Use strings as dict keys.")
        ordered = {}
        for name in sorted(value):
            item = value[name]
            ordered[name] = item if type(item) in _AS_THEY_ARE else _canonical(item, depth + 1)
        return ordered
    if isinstance(value, int):
        if int(value) not in INTEGERS:
            raise _Unstorable("an integer that needs more than 64 bits", "Store it as a string.")
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _Unstorable(str(value), "JSON has no such number: store None or a string in its place.")
        return value
    if isinstance(value, str | bytes | bytearray):
        return value
    name = type(value).__name__
    model = f"`model={name}`" if depth == 0 and (is_dataclass(value) or hasattr(value, "model_dump")) else "a `model`"
    raise _Unstorable(f"a {name}", f"That can't be stored as it is. Use what JSON holds, or bytes, or give {model}.")


def _first_fault(value: Any) -> tuple[list[str | int], tuple[str, str]]:
    """Looked for only after a failure, so that a good value pays nothing for it."""
    path, fault = list[str | int](), _fault_in(value, 0)
    while found := next(((at, part, it) for at, part in _parts(value) if (it := _fault_in(part, len(path) + 1))), None):
        at, value, fault = found
        path.append(at)
    return path, fault or ("something that changed while it was read", "Let one thread at a time use it.")


def _fault_in(value: Any, depth: int) -> tuple[str, str] | None:
    try:
        pack(_canonical(value, depth))
    except _Unstorable as fault:
        return fault.args[0], fault.args[1]
    except UnicodeEncodeError:
        return "a string that is not valid Unicode", "Store it as bytes."
    return None


def _largest_part(encoded: bytes) -> list[str | int]:
    """The path to the innermost part that takes over half of it."""
    path, value = list[str | int](), decode(encoded)
    while isinstance(value, dict | list) and len(value) <= _MOST_PARTS_WEIGHED and len(path) < 8:
        if not (found := next((it for it in _parts(value) if 2 * len(pack(it[1])) > len(encoded)), None)):
            break
        at, value = found
        path.append(at)
    return path


def _parts(value: Any) -> Iterable[tuple[str | int, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()


def is_countable(number: object) -> bool:
    """Whether it can be a counter's step, or a shard's total."""
    return number in INTEGERS if type(number) is int else type(number) is float and abs(number) < _LARGEST_COUNTED
