"""The arithmetic of sharding: what a write changed, and how a register's siblings become the base of another kind."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from hashlib import blake2b
from typing import Annotated, Any, Literal, NamedTuple, cast

from swarmctl.model.encoding.packing import pack
from swarmctl.model.encoding.records import Malformed
from swarmctl.model.encoding.values import decode, encode, is_countable
from swarmctl.model.errors import InvalidInput, NotShardable, WrongKind
from swarmctl.model.recording.attempt import Shape
from swarmctl.model.recording.usage import DEPENDENT
from swarmctl.model.slots.kinds import SHARDED_KINDS
from swarmctl.model.slots.slot import Version

BASE_TYPES: dict[str, tuple[type, ...]] = {"counter": (int, float), "log": (list,), "map": (dict,)}
TRANSLATED = {"counter": "add a number", "log": "append to the list", "map": "change the dict's fields"}
SHAPES = {"counter": "delta", "log": "append", "map": "fields"}
"""The one shape of write that each kind takes from code written for a register."""

COMMUTING = ("counter", "log")
"""Sharded as one of these, a key takes an `update` as a plain write."""

Basis = (
    tuple[Literal["absent"], None]
    | tuple[Literal["int"], int]
    | tuple[Literal["float"], float]
    | tuple[Literal["list"], tuple[int, bytes]]
    | tuple[Literal["dict"], dict[str, bytes]]
    | tuple[Literal["other"], bytes]
)
"""Enough of a value that was read to tell later how a new one differs, and small enough to ride in a context."""
ABSENT: Basis = ("absent", None)
_LARGEST_BASIS = 400


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise Malformed("not a finite number")
    return number


class Change(NamedTuple):
    shape: Shape
    number: Annotated[int | float, _finite] = 0
    """The step for "delta", and the index of the first new item for "append"."""
    fields: tuple[str, ...] = ()


CREATE, DELETE = Change("create"), Change("delete")


def basis_of(value: Any) -> Basis:
    if is_countable(value):
        return ("int", value) if type(value) is int else ("float", value)
    if isinstance(value, list):
        return "list", (len(value), _fingerprint(value))
    if isinstance(value, dict):
        return "dict", {name: _fingerprint(item) for name, item in value.items()}
    return "other", _fingerprint(value)


def small_basis_of(value: Any) -> Basis:
    """It does not say which of a large dict's fields changed."""
    if isinstance(value, dict) and sum(len(name) + 8 for name in value) > _LARGEST_BASIS:
        return "other", _fingerprint(value)
    return basis_of(value)


def change_from(basis: Basis, encoded: bytes) -> Change:
    was, detail = cast("tuple[str, Any]", basis)
    if was == "absent":
        return Change("create")
    value = decode(encoded)
    if was in ("int", "float") and is_countable(value) and is_countable(value - detail):
        return Change("delta", value - detail) if value != detail else Change("same")
    if was == "list" and type(value) is list and _fingerprint(value[: detail[0]]) == detail[1]:
        return Change("append", detail[0]) if len(value) > detail[0] else Change("same")
    if was == "list" and type(value) is list and len(value) < detail[0]:
        return Change("shrink")
    if was == "dict" and type(value) is dict:
        names = [name for name, item in value.items() if detail.get(name) != _fingerprint(item)]
        names += [name for name in detail if name not in value]
        return Change("fields", fields=tuple(names)) if names else Change("same")
    return Change("same" if was == "other" and _fingerprint(value) == detail else "replace")


def translated(key: str, kind: str, change: Change | None, value: Any) -> Any:
    """What a write to a sharded register adds: a step, a list of entries, or the names of the fields to copy."""
    if change and can_be(kind, value):
        if change.shape == "create":
            return value
        if change.shape == "same":
            return BASE_TYPES[kind][0]()
        if (kind, change.shape) == ("counter", "delta"):
            return change.number
        if (kind, change.shape) == ("map", "fields"):
            return change.fields
        if (kind, change.shape) == ("log", "append"):
            return value[int(change.number) :]
    raise NotShardable(
        f"{key!r} is sharded as a {kind}, so a write must {TRANSLATED[kind]}, through `update` or with the context "
        "of a read. To overwrite it, undo the sharding first: `swarmctl shard KEY --undo`."
    )


def suits(kind: str, change: Change, usage: Collection[str]) -> bool:
    """Whether a key sharded as `kind` would have taken this conditional write."""
    if not DEPENDENT.isdisjoint(usage):
        return False
    return kind in SHAPES and change.shape in ("create", SHAPES[kind]) and len(change.fields) <= 1


def fits(kind: str, version: Version) -> bool:
    """Whether a live version of the register can be the base of this kind."""
    return kind not in BASE_TYPES or can_be(kind, decode(version.value or b""))


def base_of(kind: str, siblings: list[Any]) -> Any:
    """The greatest of the siblings for a counter, else their union. Siblings of another type are left out."""
    fitting = [sibling for sibling in siblings if can_be(kind, sibling)]
    if kind == "counter":
        return max(fitting, default=0)
    if kind == "map":
        return {name: item for sibling in fitting for name, item in sibling.items()}
    if len(fitting) == 1:
        return list(fitting[0])
    union: list[Any] = []
    taken: Counter[bytes] = Counter()
    for sibling in fitting:
        here: Counter[bytes] = Counter()
        for item in sibling:
            here[packed := pack(item)] += 1
            if here[packed] > taken[packed]:
                union.append(item)
        taken |= here
    return union


def check_kind(kind: object) -> str:
    if not isinstance(kind, str) or kind not in SHARDED_KINDS:
        raise InvalidInput(f"A key can't be sharded as {kind!r}. Choose from {', '.join(SHARDED_KINDS)}.")
    return kind


def check_is_register(key: str, kind: str | None, sharded: str | None) -> None:
    if sharded:
        raise WrongKind(f"{key!r} is sharded as a {sharded}. Undo that first: `swarmctl shard KEY --undo`.")
    if kind not in (None, "register"):
        raise WrongKind(f"{key!r} is a {kind} already. Only a register can be sharded.")


def can_be(kind: str, value: object) -> bool:
    return type(value) in BASE_TYPES[kind] and (type(value) is not float or is_countable(value))


def _fingerprint(value: Any) -> bytes:
    try:
        packed = pack(value)
    except (TypeError, ValueError, OverflowError):
        packed = encode(value)  # raises the error that explains it
    return blake2b(packed, digest_size=8).digest()
