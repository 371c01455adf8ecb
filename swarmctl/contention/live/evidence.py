"""What a register's recorded writes say about sharding it.

An *objection* shows that the result would change, and bars sharding. A *doubt* is a lack of evidence that it would not:
the report then prints no command, and the operator may still give one.
"""

from collections import Counter

from swarmctl.model.keys.sharding import COMMUTING, SHAPES
from swarmctl.model.recording.contention import KeyTally
from swarmctl.model.recording.usage import DEPENDENT, FORMS

RARE = 0.1
"""Plain puts up to this share of the writes are taken for seeding, and are pointed out."""
BLIND = "put a value without a context"
_AFTER_GET = "put a value after a `get`, without its context"
_CHANGES = {
    "delta": "added to a number",
    "append": "appended to a list",
    "shrink": "took items out of a list",
    "fields": "edited a field",
    "several": "edited several fields at once",
    "replace": "replaced the value that they had read",
    "adjust": "used `adjust`",
    "rate": "were grants of a rate limit",
}
_USES = {
    "replaces": "set it without looking at it",
    "computes": "worked the new value out from the old",
    "spans": "worked a field out from others",
}


def changes(tally: KeyTally) -> tuple[Counter[str], int]:
    """The writes that changed what they had read, by shape; and how many writes said nothing of what they had read."""
    informed = Counter({shape: count for shape, count in tally.shapes.items() if shape in _CHANGES})
    blind = sum(count for shape, count in tally.blind_shapes.items() if shape not in ("create", "delete"))
    return informed, blind


def forms_of(tally: KeyTally) -> set[str]:
    return tally.usage.keys() & FORMS


def untranslatable(tally: KeyTally, kind: str) -> dict[str, int]:
    """The writes seen that a key sharded as `kind` would refuse or lose, by what they did."""
    informed, blind = changes(tally)
    found = Counter({_CHANGES[shape]: count for shape, count in informed.most_common() if shape != SHAPES.get(kind)})
    found[_AFTER_GET] = after_get = min(blind, tally.puts_after_get)
    found[BLIND] = 0 if kind == "per-agent" else blind - after_get
    found["were part of a transaction"] = tally.transaction_writes
    found["gave it a `ttl`"] = tally.usage.get("expires", 0)
    for form in sorted(tally.usage.keys() & DEPENDENT):
        found[_USES.get(form, "tested the value")] += tally.usage[form]
    if kind in COMMUTING:
        found["had their receipt's `.value` read"] = tally.usage.get("read", 0)
        if "unclear" in tally.usage:  # a function that is known to add may well add 0, or fail for its own reasons
            found["followed a function that raised"] = tally.usage.get("raised", 0)
            found["gave the value back unchanged"] = tally.usage.get("unchanged", 0)
    return {what: count for what, count in found.items() if count}


def objection(tally: KeyTally, kind: str) -> str | None:
    """The recorded writes which show that sharding as `kind` would not keep the result."""
    found = untranslatable(tally, kind)
    if found.keys() <= {BLIND} and found.get(BLIND, 0) <= RARE * sum(tally.writes.values()):
        return None
    return ", ".join(f"{count:,} {what}" for what, count in found.items())


def unwitnessed(tally: KeyTally) -> str | None:
    """Says so if some writes went on from a read, and no Python client saw how."""
    unseen = sum(tally.shapes.get(shape, 0) for shape in ("same", *_CHANGES) if shape not in ("adjust", "rate"))
    if (unseen := unseen - tally.witnessed) <= 0:
        return None
    return (
        f"There is no evidence of how {unseen:,} of its writes used the value: they came over HTTP, from a `put` with "
        "a context, or from an earlier release."
    )


def doubt(tally: KeyTally, kind: str) -> str | None:
    """Why writes that raise no objection are still no evidence that sharding as `kind` keeps the result."""
    if kind == "per-agent" or not changes(tally)[0]:
        return None
    if unseen := unwitnessed(tally):
        return unseen
    if "unclear" in tally.usage:
        return "An `update` hands the value to code that could not be followed, and that may test it or keep it."
    if "counts" in tally.usage:
        return "An `update` may change more than one field."
    if "read" in tally.usage:
        return "Writers read the receipt's `.value`, where a map's other fields may be out of date."
    if "unread" not in tally.usage:
        return "No client has made a second `update`, which would tell whether it read the first one's receipt."
    if kind == "counter" and tally.falls > (1 - RARE) * tally.shapes.get("delta", 0):
        return "It almost only falls, as a budget does, and shards can't hold a floor."
    return None


def assumptions(tally: KeyTally, kind: str) -> tuple[str, ...]:
    """What must be true for sharding to be right, and the writes do not show."""
    if kind == "per-agent":
        assumed = ["Readers want the latest value, or each agent's own, and no writer builds on another's."]
    elif tally.witnessed and not doubt(tally, kind):
        assumed = ["Nothing unseen holds it to a limit, such as a check after a `get`, or code that has yet to run."]
    else:
        assumed = {
            "counter": [
                "No writer relies on a floor or a limit: shards can't stop a budget from being overspent.",
                "Each write adds an amount. A maximum, or a source of unique numbers, must not be sharded.",
            ],
            "log": ["No writer relies on an entry's position, on its being unique, or on the list's length."],
            "map": ["No field is worked out from another, and no rule spans two: each is then updated on its own."],
        }[kind]
    if seeds := untranslatable(tally, kind).get(BLIND):
        assumed.append(
            f"The plain puts ({seeds:,} seen) only seeded it, and have stopped: they would raise NotShardable."
        )
    return tuple(assumed)
