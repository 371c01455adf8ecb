"""What a key should read as, worked out from the writes that clients asked for."""

from collections import Counter, defaultdict

import msgpack

from swarmctl.model.slots import kinds
from tests.sim.ledger import DATA_TAGS, Violation

_KIND_OF = {tags[0]: kind for kind, tags in kinds.TAGS.items()}


def showing(ledger, slots):
    """The writes whose effect a reader of these slots sees: values, increments and entries."""
    known = ledger.known_in(slots.values())
    hidden, shown = ledger.hidden_in(known), []
    for slot_id, slot in slots.items():
        tag = slot_id[:1]
        if tag == kinds.SHARD:
            shown += sorted(ledger.known_in([slot]) - hidden)
        elif tag in DATA_TAGS or tag == kinds.ENTRY:
            shown += [each[:2] for each in slot.versions if each.value is not None and each[:2] not in hidden]
    return [ledger.by_dot[dot] for dot in shown]


def check_read(ledger, read, slots):
    """For a key that was never sharded."""
    by_kind = defaultdict(list)
    for written in sorted(showing(ledger, slots), key=lambda each: (each.version.time, *each.dot)):
        by_kind[_KIND_OF[written.slot_id[:1]]].append(written.intent)
    expected = {kind: _VALUES[kind](intents) for kind, intents in by_kind.items()}
    found = {**read.other_kinds, **({read.kind: read.value} if read.exists else {})}
    if found != expected:
        raise Violation(2, f"{read.key!r} reads as {found}, and its writes add up to {expected}")
    if read.kind == "register" and read.siblings != [_value(each) for each in by_kind["register"]]:
        raise Violation(2, f"{read.key!r} shows the siblings {read.siblings}, and has {by_kind['register']}")
    if read.kind == "per-agent" and read.rows != {each.agent: _value(each) for each in by_kind["per-agent"]}:
        raise Violation(2, f"{read.key!r} shows the rows {read.rows}, and has {by_kind['per-agent']}")


def _value(intent):
    return msgpack.unpackb(intent.write.value)


def _fields(intent):
    if intent.write.op == "set_field":
        return {intent.write.field: _value(intent)}
    return {name: value for name, value in _value(intent).items() if name in intent.write.change.fields}


_VALUES = {
    "register": lambda intents: _value(intents[-1]),
    "counter": lambda intents: sum(each.write.value for each in intents),
    "map": lambda intents: {name: value for each in intents for name, value in _fields(each).items()},
    "set": lambda intents: sorted({_value(each) for each in intents}),
    "per-agent": lambda intents: _value(intents[-1]),
    "log": lambda intents: [_value(each) for each in intents],
}


def check_summary(key, rule, rows, entries, owed):
    """Each entry's `bit` is a power of two of its own, so a sum says exactly which entries it counted."""
    by_bit = {_value(each.intent)["bit"]: each for each in entries}
    counted = set()
    for row in rows:
        total = row.measures["bit"]
        bits = [bit for bit in by_bit if bit & total.sum]
        places = {
            (by_bit[bit].version.time // rule.window * rule.window, _value(by_bit[bit].intent)["group"]) for bit in bits
        }
        if (
            (len(bits), sum(bits)) != (row.count, total.sum)
            or (min(bits), max(bits)) != (total.min, total.max)
            or places != {(row.window, row.group["group"])}
        ):
            raise Violation(8, f"{row} of {key!r} is not a count of distinct entries of its window and group")
        counted.update(by_bit[bit] for bit in bits)
    if missing := [each.dot for each in owed if each not in counted]:
        raise Violation(8, f"the rollup of {key!r} by {rule.window:g} s has not counted {missing}")


def items_in(value):
    """The updates in a sharded key's value. In a counter each is a power of four, so that one made twice shows."""
    if type(value) is int:
        return [4**place for place in range(32) for _ in range(value >> 2 * place & 3)]
    return [item["id"] for item in value] if type(value) is list else list(value)


def decided_twice(ledger, key):
    """The updates that were sent again to deciders who had all lost their stores, and with them the first answer."""
    items = Counter()
    for each in ledger.by_slot[key, kinds.REGISTER]:
        if each.batch and (change := each.intent.write.change):
            value = _value(each.intent)
            items.update([change.number] if change.shape == "delta" else items_in(value)[-1:])
    return [item for item, times in items.items() if times > 1]


def check_sharded(read, tried, owed, repeated):
    values = [*read.siblings, *read.other_kinds.values()]
    for items in map(items_in, values):
        once = [item for item in items if item not in repeated]
        if len(once) != len(set(once)) or not tried.issuperset(items):
            raise Violation(9, f"{read.key!r} holds an update twice, or one that was never made: {items}")
    if missing := [item for item in owed if not any(item in items_in(value) for value in values)]:
        raise Violation(9, f"{read.key!r} has lost the updates {missing}: {values}")
