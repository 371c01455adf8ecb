"""A line from a file, checked and taken apart into the versions that it needs; and those made into slots."""

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.model import limits
from swarmctl.model.encoding.packing import pack
from swarmctl.model.encoding.values import INTEGERS, check_text, encode
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys.rollup import Summary
from swarmctl.model.keys.write import check_step
from swarmctl.model.slots import kinds
from swarmctl.model.slots.blocks import ABSENT, NO_BODY, Block, StoredRegisters, block_of
from swarmctl.model.slots.bookkeeping import Marker
from swarmctl.model.slots.clock import Clock, actor_name
from swarmctl.model.slots.slot import EMPTY, Slot, Version, written
from swarmctl.ops.transfer.lines import Line, Slots

WRITER = "import"
_FIELDS = {
    "register": ("siblings", "expires"),
    "counter": ("sharded",),
    "set": (),
    "map": ("siblings", "sharded"),
    "per-agent": ("rows", "siblings", "sharded", "expires"),
    "log": ("times", "writers", "sharded"),
}
_TYPE_NAMES = {int: "a number", list: "a list", dict: "an object", bool: "true or false"}
_MOST_SHARDS = 10_000
YEAR_3000 = 32_503_680_000


class Piece(NamedTuple):
    slot_id: bytes
    """Only the tag for a shard or an entry, which are named after their actor."""
    value: bytes | None
    writer: str = WRITER
    time: float | None = None
    expires: float | None = None


class Head(NamedTuple):
    """The summary that one window of an imported log starts with."""

    rule: str
    window: int
    summary: Summary
    last: int
    """The index, among the log's entries, of the last that it stands for."""


def pieces_of(line: Any) -> tuple[str, list[Piece]]:
    if type(line) is not dict:
        raise InvalidInput('Each line must be one JSON object, such as {"key": "a", "value": 1}.')
    if "key" not in line:
        raise InvalidInput('It has no "key".')
    if "value" in line and len(line) == 2 + (line.get("kind") == "register"):  # most lines
        return check_text(line["key"]), [Piece(kinds.REGISTER, encode(line["value"]))]
    pieces = list(_pieces_of_kind(line, ("key", "other_kinds")))
    seen = {line.get("kind", "register")}
    for other in _typed(line, "other_kinds", list, []):
        if type(other) is not dict or "sharded" in other:
            raise InvalidInput('"other_kinds" must list objects, each with a "kind" and a "value".')
        pieces += _pieces_of_kind(other, ())
        if (kind := other.get("kind", "register")) in seen:
            raise InvalidInput(f"It gives the key as a {kind} twice.")
        seen.add(kind)
    return check_text(line["key"]), pieces


def plain_value(pieces: Sequence[Piece]) -> bytes | None:
    """Of a key that is one register, with no siblings and no expiry."""
    slot_id, value, _, _, expires = pieces[0]
    return value if len(pieces) == 1 and slot_id == kinds.REGISTER and expires is None else None


class Mint:
    """Actors that live for one import. Being no replica's, they can write any agent's row and any entry's time."""

    def __init__(self) -> None:
        self._first = random.SystemRandom().getrandbits(47)
        self._actor = actor_name(WRITER, self._first)
        self.progress: Clock = {}

    def block(self, values: Mapping[str, bytes]) -> Block:
        """For new keys that are no more than a value, as most are."""
        actor, count = self._actor, len(values)
        first = Version(actor, self.progress.get(actor, 0) + 1, time.time(), WRITER, 1, None)
        none = StoredRegisters([ABSENT] * count, [NO_BODY] * count, [ABSENT] * count)
        self.progress[actor] = first.counter + count - 1
        keys = sorted(values)  # so that neighbours have neighbouring dots
        return block_of(first, keys, [values[key] for key in keys], none)[0]

    def slots(self, pieces: Sequence[Piece], held: Slots, heads: Sequence[Head] = ()) -> dict[bytes, Slot]:
        """They replace what `held` has in the same slots. Pieces of one slot become siblings."""
        if held and held.get(kinds.MARKER, EMPTY).live and all(piece.slot_id != kinds.MARKER for piece in pieces):
            pieces = [Piece(kinds.MARKER, None), *pieces]  # a marker outlives a delete
        made: dict[bytes, Slot] = {}
        now, shards, entries = time.time(), 0, []
        if heads:  # their dots come first, so that no replica can count an entry before it has them
            before_heads = self.progress.get(self._actor, 0)
            self.progress[self._actor] = before_heads + len(heads)
        for slot_id, value, writer, moment, expires in pieces:
            # An actor has one shard, so a counter past 64 bits takes several actors.
            actor = actor_name(WRITER, self._first + shards) if slot_id == kinds.SHARD else self._actor
            counter = self.progress[actor] = self.progress.get(actor, 0) + 1
            if slot_id == kinds.SHARD:
                slot_id, shards = kinds.named(kinds.SHARD, actor), shards + 1
            elif slot_id == kinds.ENTRY:
                slot_id = kinds.entry_id(actor, counter)
                entries.append(counter)
            before = held.get(slot_id, EMPTY)
            fields = (actor, counter, now if moment is None else moment, writer, before.depth + 1, value, expires)
            version = tuple.__new__(Version, fields)  # calling the class takes several times as long
            made[slot_id] = written(before, version, None, made.get(slot_id, EMPTY).versions)
        for number, head in enumerate(heads, 1):
            summary = replace(head.summary, through=entries[head.last]).packed()
            version = Version(self._actor, before_heads + number, now, WRITER, 1, summary)
            made[kinds.summary_id(head.rule, self._actor, head.window)] = written(EMPTY, version, None, ())
        return made


def _pieces_of_kind(line: Line, also: Sequence[str]) -> Iterator[Piece]:
    kind = line.get("kind", "register")
    if kind not in kinds.KINDS:
        raise InvalidInput(f"There is no kind {str(kind)[:40]!r}. {suggest(str(kind), kinds.KINDS)}")
    known = [*also, "kind", "value", *_FIELDS[kind]]
    for name in line:
        if name not in known:
            raise InvalidInput(f"A {kind} has no field {name[:40]!r}. {suggest(name, known)}")
    if "value" not in line and kind != "per-agent" and not (kind == "register" and "siblings" in line):
        raise InvalidInput('It has no "value".')
    pieces = _BY_KIND[kind](line)
    if line.get("expires") is not None:
        pieces = _expiring(pieces, line["expires"])
    if _typed(line, "sharded", bool, False):
        yield Piece(kinds.MARKER, pack(Marker(kind, active=True)))
        pieces = pieces or [Piece(kinds.REGISTER, encode(line.get("value")))]
    if not pieces and kind == "map":
        pieces = [Piece(kinds.FIELD, kinds.REMOVED)]
    if not pieces:
        raise InvalidInput(f"An empty {kind} is the same as no key. Leave the line out.")
    yield from pieces


def _expiring(pieces: list[Piece], expires: Any) -> list[Piece]:
    if type(expires) is dict and expires.keys() <= {piece.writer for piece in pieces}:
        expires = [expires.get(piece.writer) for piece in pieces]
    times = expires if type(expires) is list else [expires] * len(pieces)
    if len(times) != len(pieces) or not all(
        t is None or (type(t) in (int, float) and 0 < t < YEAR_3000) for t in times
    ):
        raise InvalidInput('"expires" must be seconds since the epoch: one time, or one for each sibling or row.')
    return [piece._replace(expires=time and float(time)) for piece, time in zip(pieces, times, strict=True)]


def _register(line: Line) -> list[Piece]:
    if "value" not in line:
        return [Piece(kinds.REGISTER, encode(each)) for each in _typed(line, "siblings", list)]
    return [Piece(kinds.REGISTER, each) for each in _versions(line["value"], line.get("siblings"))]


def _counter(line: Line) -> list[Piece]:
    if type(total := line.get("value")) is float:
        return [Piece(kinds.SHARD, encode(check_step(total)))]
    total = _typed(line, "value", int)
    most = INTEGERS[0 if total < 0 else -1]
    full, rest = divmod(total, most)
    if full >= _MOST_SHARDS:
        raise InvalidInput(f"The counter is larger than {_MOST_SHARDS:,} replicas can count. Import it as a string.")
    return [Piece(kinds.SHARD, encode(share)) for share in [rest, *[most] * full]]


def _set(line: Line) -> list[Piece]:
    elements = dict.fromkeys(map(encode, _typed(line, "value", list)))
    return [Piece(kinds.element_id(element), element) for element in elements]


def _map(line: Line) -> list[Piece]:
    fields = _typed(line, "value", dict)
    long = {name: value for name, value in fields.items() if len(name.encode(errors="replace")) > limits.KEY_BYTES}
    if long and line.get("sharded"):
        # Only the register that the map was sharded from can hold such names.
        rest = {name: value for name, value in fields.items() if name not in long}
        return [Piece(kinds.REGISTER, encode(long)), *_map(line | {"value": rest})]
    return [Piece(kinds.named(kinds.FIELD, name), value) for name, value in _named(line, "value")]


def _per_agent(line: Line) -> list[Piece]:
    pieces = [Piece(kinds.named(kinds.ROW, agent), value, agent) for agent, value in _named(line, "rows")]
    if "value" in line:
        wanted = encode(line["value"])
        latest = next((agent for agent, row in line["rows"].items() if encode(row) == wanted), None)
        if latest is None:
            raise InvalidInput('"value" must be one of the "rows", the latest. Make it so, or leave it out.')
        pieces.sort(key=lambda piece: piece.writer == latest)
    return pieces


def _log(line: Line) -> list[Piece]:
    values = _typed(line, "value", list)
    times = _typed(line, "times", list, [None] * len(values))
    writers = _typed(line, "writers", list, [WRITER] * len(values))
    if not len(values) == len(times) == len(writers):
        raise InvalidInput('"times" and "writers" must be as long as "value". Make them so, or leave them out.')
    if "times" in line:
        if not all(type(each) in (int, float) and 0 <= each < YEAR_3000 for each in times) or times != sorted(times):
            raise InvalidInput('"times" must be seconds since the epoch, oldest first.')
        times = [float(each) for each in times]
    return [
        Piece(kinds.ENTRY, encode(value), check_text(writer, "writer"), moment)
        for value, writer, moment in zip(values, writers, times, strict=True)
    ]


_BY_KIND = {"register": _register, "counter": _counter, "set": _set, "map": _map, "per-agent": _per_agent, "log": _log}


def _named(line: Line, field: str) -> Iterator[tuple[str, bytes]]:
    values, siblings = _typed(line, field, dict), _typed(line, "siblings", dict, {})
    for name in siblings.keys() - values.keys():
        raise InvalidInput(f'"siblings" has {name[:40]!r}, and "{field}" does not.')
    for name, value in values.items():
        check_text(name, "field", may_be_empty=True)
        yield from ((name, version) for version in _versions(value, siblings.get(name)))


def _versions(value: Any, siblings: Any) -> list[bytes]:
    if siblings is None:
        return [encode(value)]
    versions = [encode(each) for each in siblings] if type(siblings) is list else []
    if versions[-1:] != [encode(value)]:
        raise InvalidInput('"siblings" must be a list that ends with the value. To keep just the value, leave it out.')
    return versions


def _typed(line: Line, name: str, expected: type, default: Any = None) -> Any:
    value = line.get(name, default)
    if type(value) is not expected:
        raise InvalidInput(f'For a {line.get("kind", "register")}, "{name}" must be {_TYPE_NAMES[expected]}.')
    return value
