"""What to do about a contended register, judged from how it is written and what it holds.

A kind is advised only if `objection` finds no write that it would refuse or lose. What writes can't show is stated.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from swarmctl.contention.findings import Recommendation
from swarmctl.model.keys.sharding import SHAPES
from swarmctl.model.recording.contention import KeyTally

RARE = 0.1
"""Plain puts up to this share of the writes are taken for seeding, and are pointed out."""
SHARED_FIELDS = 0.6
"""The overlap past which a map would only move the wait into one field."""

_WORDS = {
    "delta": "added to a number",
    "append": "appended to a list",
    "shrink": "took items out of a list",
    "fields": "edited a field",
    "several": "edited several fields at once",
    "replace": "replaced the value that they had read",
}
_AFTER_GET = "put a value after a `get`, without its context"
_BLIND = "put a value without a context"


def lost_update_cure(key: str) -> Recommendation:
    return Recommendation(
        "update",
        "Its writers `get` it and then `put` it, which overwrites whatever came in between. Replace the two with "
        f"`swarm.update({key!r}, change)`, where `change` returns the new value from the old.",
    )


def judge(key: str, tally: KeyTally, value: object) -> Recommendation:
    """`value` is the key's current one, or None if that is not known."""
    informed, blind = _changes(tally)
    total = informed.total() + blind
    if tally.puts_after_get and (tally.overwrites or tally.puts_after_get > RARE * total):
        return lost_update_cure(key)
    if not informed:
        if tally.blind_shapes.get("same", 0) >= (1 - RARE) * total or objection(tally, "per-agent"):
            why = "The writers only create it, or write what it already holds, so no change is lost."
            return Recommendation("none", why, status_if_none="fine")
        why = f"{_agents(tally)} overwrite it, and none is seen to read it first. Their writes only leave siblings."
        return Recommendation("per-agent", why, assumptions(tally, "per-agent"))
    if informed["shrink"]:
        return Recommendation(
            "queue",
            f"It is a list that writers take items from. Move them to `swarm.queue({key!r})`, with `put` and `take`: "
            "the producers first, while the consumers empty the list. "
            "If it is only trimmed to its latest entries, `append` to a log that has a rollup rule with `keep`.",
        )
    for kind in SHAPES:
        if not objection(tally, kind):
            return (
                _number(tally, value)
                if kind == "counter"
                else _list(tally)
                if kind == "log"
                else _dict(key, tally, value)
            )
    if informed.keys() <= {"fields", "several"} and blind <= RARE * total:
        return Recommendation(
            "none",
            "Some writes change several fields at once, which a map can't do atomically. Give the busiest fields keys "
            "of their own, or change one field in each `update` and then shard it as a map.",
        )
    ways = ", ".join(f"{count:,} {what}" for what, count in untranslatable(tally, "").items())
    return Recommendation(
        "none",
        f"No other kind of key would keep the result of its writes: {ways}. Through `update` they take turns, and none "
        "is lost. To go faster, split it into keys, or `append` each change to a log.",
    )


def untranslatable(tally: KeyTally, kind: str) -> dict[str, int]:
    """The writes seen that a key sharded as `kind` would refuse or lose, by what they did."""
    informed, blind = _changes(tally)
    found = {_WORDS[shape]: count for shape, count in informed.most_common() if shape != SHAPES.get(kind)}
    found[_AFTER_GET] = after_get = min(blind, tally.puts_after_get)
    found[_BLIND] = 0 if kind == "per-agent" else blind - after_get
    return {what: count for what, count in found.items() if count}


def objection(tally: KeyTally, kind: str) -> str | None:
    """The recorded writes which show that sharding as `kind` would not keep the result."""
    found = untranslatable(tally, kind)
    if found.keys() <= {_BLIND} and found.get(_BLIND, 0) <= RARE * sum(tally.writes.values()):
        return None
    return ", ".join(f"{count:,} {what}" for what, count in found.items())


def doubt_about(tally: KeyTally, kind: str, value: object) -> str | None:
    """Why one key, however seldom it is written, should stay out of a rule that shards its family as `kind`."""
    if against := objection(tally, kind):
        return f"Of its writes, {against}."
    if kind == "counter" and tally.shapes.get("delta") and (verdict := _number(tally, value)).advice != kind:
        return verdict.reason
    return None


def assumptions(tally: KeyTally, kind: str) -> tuple[str, ...]:
    """What must be true for sharding to be right, and no write can show."""
    assumed = {
        "counter": [
            "No writer relies on a floor or a limit: shards can't stop a budget from being overspent.",
            "Each write adds an amount. A maximum, or a source of unique numbers, must not be sharded.",
        ],
        "log": ["No writer relies on an entry's position, on its being unique, or on the list's length."],
        "map": ["No field is worked out from another, and no rule spans two: each is then updated on its own."],
        "per-agent": ["Readers want the latest value, or each agent's own, and no writer builds on another's."],
    }[kind]
    if seeds := untranslatable(tally, kind).get(_BLIND):
        assumed.append(
            f"The plain puts ({seeds:,} seen) only seeded it, and have stopped: they would raise NotShardable."
        )
    return tuple(assumed)


def field_overlap(tally: KeyTally) -> float:
    """The chance that two writes by different writers edit the same field."""
    by_field: Counter[str] = Counter()
    for (name, _), count in tally.edits.items():
        by_field[name] += count
    same_field = _squares(by_field.values()) - _squares(tally.edits.values())
    pairs = sum(tally.writes.values()) ** 2 - _squares(tally.writes.values())
    return min(1.0, same_field / pairs) if pairs else 0.0


def _squares(counts: Iterable[int]) -> int:
    return sum(count**2 for count in counts)


def read_cost(kind: str) -> str:
    return {
        "counter": "A read adds up a shard for each writer, on the reader's own replica.",
        "log": "`get` returns every entry still kept, so it slows as the log grows. Page with `entries`, and add a "
        "rollup rule with `keep` to the inventory to summarise and prune it.",
        "map": "A read gathers one slot for each field, on the reader's own replica.",
        "per-agent": "A read gathers a row for each agent. `.value` is the latest; `.rows` has all.",
    }[kind]


def _changes(tally: KeyTally) -> tuple[Counter[str], int]:
    """The writes that changed what they had read, by shape; and how many writes said nothing of what they had read."""
    informed = Counter({shape: count for shape, count in tally.shapes.items() if shape in _WORDS})
    blind = sum(count for shape, count in tally.blind_shapes.items() if shape not in ("create", "delete"))
    return informed, blind


def _number(tally: KeyTally, value: object) -> Recommendation:
    deltas = tally.shapes["delta"]
    regular = sum(sorted(tally.steps.values())[-4:]) >= deltas / 2
    doubt = None
    if tally.falls > (1 - RARE) * deltas:
        doubt = "It almost only falls, as a budget does, and shards can't hold a floor."
    elif tally.shapes.get("same", 0) > RARE * deltas:
        doubt = "Many updates leave it as it is, as they would a maximum or a limit, which shards can't keep."
    elif (
        not regular
        and isinstance(value, int | float)
        and any(abs(value / unit - tally.last) < 86400 for unit in (1, 10**3, 10**6, 10**9))
    ):
        return Recommendation(
            "none", "It is a timestamp, and adding up its steps would be wrong. Write it with a plain `put`."
        )
    elif not regular and tally.falls > 0.3 * deltas:
        doubt = "It jumps up and down, as a gauge, an average or a balance does, and adding up the steps may be wrong."
    if doubt:
        return Recommendation(
            "none", f"{doubt} Shard it as a counter only if each write adds an amount, whatever the total."
        )
    return Recommendation(
        "counter", f"{_agents(tally)} added {_steps(tally)} to it, {deltas:,} times.", assumptions(tally, "counter")
    )


def _agents(tally: KeyTally) -> str:
    return "1 agent" if len(tally.writes) == 1 else f"{len(tally.writes):,} agents"


def _steps(tally: KeyTally) -> str:
    """The amounts, if there are few."""
    return " or ".join(f"{step:,}" for step in sorted(tally.steps)) if 0 < len(tally.steps) <= 3 else "various amounts"


def _list(tally: KeyTally) -> Recommendation:
    return Recommendation(
        "log",
        f"{_agents(tally)} appended to this list, {tally.shapes.get('append', 0):,} times.",
        assumptions(tally, "log"),
    )


def _dict(key: str, tally: KeyTally, value: object) -> Recommendation:
    if field_overlap(tally) < SHARED_FIELDS:
        fields = sorted({name for name, _ in tally.edits})
        named = ", ".join(map(repr, fields[:3])) + ", …" * (len(fields) > 3)
        why = f"{_agents(tally)} changed this dict one field at a time: {named}."
        return Recommendation("map", why, assumptions(tally, "map"))
    edits: Counter[str] = Counter()
    for (name, _), count in tally.edits.items():
        edits[name] += count
    [(name, _)] = edits.most_common(1)
    shared = f"Most writes change its field {name!r}, so as a map it would be as slow."
    if not (counts := list(_numbers_in(value.get(name) if isinstance(value, dict) else None, f"{key}/{name}"))):
        return Recommendation("none", f"{shared} Give that field a key of its own, and see what the report says of it.")
    return Recommendation(
        "own-key",
        f"{shared} Count on a key of its own, as in `incr({counts[0]!r})`, and have readers add the number that stays "
        "in the dict.",
        ("The field is a count, or holds counts, that writers only add to, with no floor or limit.",),
    )


def _numbers_in(value: object, path: str) -> Iterator[str]:
    if type(value) in (int, float):
        yield path
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _numbers_in(inner, f"{path}/{name}")
