"""What to do about a contended register, judged from how it is written and what it holds.

A kind is advised only if the evidence has neither an objection to it nor a doubt. Otherwise the key gets the cure that
fits what its writers do, or is said to have none.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from swarmctl.contention.findings import Recommendation
from swarmctl.contention.live import cures
from swarmctl.contention.live.evidence import RARE, assumptions, changes, doubt, forms_of, objection, unwitnessed
from swarmctl.model.keys.sharding import SHAPES
from swarmctl.model.recording.contention import KeyTally
from swarmctl.model.recording.usage import DEPENDENT

SHARED_FIELDS = 0.6
"""The overlap past which a map would only move the wait into one field."""
_WORTH_SKIPPING = 1 / 3
"""The share of updates that change nothing, from which a look before each pays."""
_ONE_WAY = {
    "extreme": "It keeps the greatest number, or the least, and adding up its steps would be wrong.",
    "unique": "Writers append an item unless it is there, which shards of a log can't check.",
    "first": "Writers append an item unless it is there, and learn whether it was, which only turns can tell.",
    "ranks": "Writers add an entry, sort the list and keep its top.",
}
"""Forms that only ever move a value one way, so that what changes no old value changes no newer one."""


def judge(key: str, tally: KeyTally, value: object) -> Recommendation:
    """`value` is the key's current one, or None if that is not known."""
    informed, blind = changes(tally)
    total, forms = informed.total() + blind, forms_of(tally)
    if tally.puts_after_get and (tally.overwrites or tally.puts_after_get > RARE * total):
        return cures.use_update(key)
    if tally.transaction_retries or (tally.transaction_writes and not forms):
        return _in_transactions(key, tally, value)
    if informed and informed.keys() <= {"adjust", "rate"} and not forms:
        return cures.no_cure("Its writes are worked out at the deciders already, and can't be sharded.")
    if "expires" in tally.usage:
        why = "Its writes give it a `ttl`, which a sharded key can't have. Give each writer a key of its own."
        return Recommendation(
            "none", why + " Or use `adjust`, whose `ttl` runs from the first write." * ("delta" in informed)
        )
    if not informed and not forms & DEPENDENT:
        if tally.blind_shapes.get("same", 0) >= (1 - RARE) * total or objection(tally, "per-agent"):
            why = "The writers only create it, or write what it already holds, so no change is lost."
            return Recommendation("none", why, status_if_none="fine")
        why = f"{_agents(tally)} overwrite it, and none is seen to read it first. Their writes only leave siblings."
        return Recommendation("per-agent", why, assumptions(tally, "per-agent"))
    if blind <= RARE * total and (found := _by_use(key, tally, value, forms, set(informed))):
        return _minding_resets(found, tally)
    against = objection(tally, _nearest_kind(informed))
    ways = f"Of its writes, {against}." if against else "Its writers use it in several ways."
    if (unseen := unwitnessed(tally)) and not forms & DEPENDENT:
        return _cannot_tell(f"{ways} {unseen}")
    return cures.no_cure(ways)


def doubt_about(tally: KeyTally, kind: str) -> str | None:
    """Why one key, however seldom it is written, should stay out of a rule that shards its family as `kind`."""
    if against := objection(tally, kind):
        return f"Of its writes, {against}."
    # One key of a family may be too young to tell of its receipts. All of them together have told.
    return doubt(replace(tally, usage={"unread": 1, **tally.usage}), kind)


def _by_use(key: str, tally: KeyTally, value: object, forms: set[str], shapes: set[str]) -> Recommendation | None:
    if forms <= {"adds", "bounded", "unclear"} and shapes <= {"delta", "adjust"}:
        return _number(key, tally, value)
    if forms <= {"adds", "unclear"} and shapes == {"append"}:
        return _list(key, tally)
    if forms <= {"count", "counts", "field", "unclear"} and shapes <= {"fields", "several"} and tally.edits:
        return _dict(key, tally, value)
    if unwitnessed(tally):  # a cure for the writers that are known might break the others
        return None
    is_read = "read" in tally.usage
    if forms == {"replaces"}:
        return cures.use_put(key)
    if forms == {"unique"} and not is_read:
        return cures.use_set(key)
    if len(forms) == 1 and forms <= _ONE_WAY.keys():
        return _one_way(key, tally, *forms)
    if "removes" in forms and forms - {"removes"} in ({"capped"}, {"rate"}):
        return cures.use_semaphore(key)
    if forms == {"rate"} and isinstance(value, list) and all(type(item) in (int, float) for item in value):
        return cures.use_rate_limit(key)
    if forms - {"adds"} == {"takes"}:
        return cures.use_queue(key)
    if forms == {"window"} and not is_read:
        return cures.use_log(key, "Writers append to it, and drop its old items.", "Readers drop the old items.")
    return None


def _minding_resets(cure: Recommendation, tally: KeyTally) -> Recommendation:
    """Most cures move the data, or rely on its going one way. To reset the old key would then not do."""
    resets = changes(tally)[1] + tally.shapes.get("delete", 0) + tally.blind_shapes.get("delete", 0)
    if not resets or not cure.code or cure.advice in ("adjust", "put"):
        return cure
    stopped = f"The plain puts and deletes ({resets:,} seen) only set it up, and have stopped."
    return replace(cure, assumes=(*cure.assumes, stopped))


def _nearest_kind(informed: Counter[str]) -> str:
    return next((kind for kind, shape in SHAPES.items() if informed.keys() == {shape}), "per-agent")


def _cannot_tell(why: str) -> Recommendation:
    return Recommendation("none", why, status_if_none="unknown")


def _in_transactions(key: str, tally: KeyTally, value: object) -> Recommendation:
    why = "Transactions change it together with other keys, so it can't be sharded."
    if type(value) in (int, float) and tally.transaction_retries:
        return cures.adjust_in_transaction(key, why)
    return cures.no_cure(why)


def _one_way(key: str, tally: KeyTally, form: str) -> Recommendation:
    why, unchanged = _ONE_WAY[form], tally.usage.get("unchanged", 0) / tally.usage[form]
    if form == "extreme" and 0 < tally.falls < tally.shapes.get("delta", 0):
        return cures.no_cure("Some writers raise it to a number, and others lower it to one.")
    if "read" in tally.usage:
        return cures.no_cure(f"{why} Its writers read what they stored.")
    if unchanged >= _WORTH_SKIPPING:
        return cures.skip_unchanged(key, why, unchanged)
    if form == "ranks":
        return cures.use_log(key, why, "Readers sort `items` and cut them, as the function did.")
    return cures.no_cure(f"{why} Most of its updates do change it.")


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


def _number(key: str, tally: KeyTally, value: object) -> Recommendation:
    usage, unsure = tally.usage, doubt(tally, "counter")
    is_sure = not unwitnessed(tally) and "unclear" not in usage
    if "bounded" in usage:
        why = "An `update` tests it against a bound, which shards can't hold."
    elif "read" in usage:
        why = "Writers read the total from their receipts, as for ids, and shards have no total to give."
    elif against := objection(tally, "counter"):
        why = f"Of its writes, {against}."
    elif unsure:
        why = unsure
    else:
        why = f"{_agents(tally)} added {_steps(tally)} to it, {tally.shapes['delta']:,} times."
        return Recommendation("counter", f"{why} None looked at the total.", assumptions(tally, "counter"))
    if not is_sure and "bounded" not in usage and (guess := _unlike_a_sum(tally, value)):
        return _cannot_tell(f"{unsure} {guess}")
    return cures.use_adjust(key, tally, why, is_sure=is_sure)


def _unlike_a_sum(tally: KeyTally, value: object) -> str | None:
    """What the steps alone suggest, where the code that made them is not known."""
    deltas = tally.shapes.get("delta", 0)
    if sum(sorted(tally.steps.values())[-4:]) >= deltas / 2:
        return None
    if isinstance(value, int | float) and any(abs(value / 1000**unit - tally.last) < 86400 for unit in range(4)):
        return "It looks like a timestamp. If it is one, write it with a plain `put`."
    if tally.shapes.get("same", 0) > RARE * deltas:
        return "Many writes leave it as it is, as they would a maximum or a limit."
    if 0.3 * deltas < tally.falls < (1 - RARE) * deltas:
        return "It jumps up and down, as a gauge, an average or a balance does."
    return None


def _agents(tally: KeyTally) -> str:
    return "1 agent" if len(tally.writes) == 1 else f"{len(tally.writes):,} agents"


def _steps(tally: KeyTally) -> str:
    """The amounts, if there are few."""
    return " or ".join(f"{step:,}" for step in sorted(tally.steps)) if 0 < len(tally.steps) <= 3 else "various amounts"


def _list(key: str, tally: KeyTally) -> Recommendation | None:
    if objection(tally, "log"):
        return None
    if unsure := doubt(tally, "log"):
        if tally.shapes.get("same"):
            return _cannot_tell(f"{unsure} Some left the list as it was, as a test for repeats or of its length would.")
        return cures.use_log(key, unsure, assumes=assumptions(tally, "log")[:1])
    why = f"{_agents(tally)} appended to this list, {tally.shapes['append']:,} times, and none looked at its items."
    return Recommendation("log", why, assumptions(tally, "log"))


def _dict(key: str, tally: KeyTally, value: object) -> Recommendation | None:
    edits: Counter[str] = Counter()
    for (name, _), count in tally.edits.items():
        edits[name] += count
    [(busiest, _)], unsure, forms = edits.most_common(1), doubt(tally, "map"), forms_of(tally)
    is_spread = not objection(tally, "map") and field_overlap(tally) < SHARED_FIELDS
    if is_spread and not unsure:
        named = ", ".join(map(repr, sorted(edits)[:3])) + ", …" * (len(edits) > 3)
        why = f"{_agents(tally)} changed this dict one field at a time, and read no other: {named}."
        return Recommendation("map", why, assumptions(tally, "map"))
    if unwitnessed(tally) or "unclear" in forms:
        return _cannot_tell(f"{unsure} If each write reads and changes just one field, it can be sharded as a map.")
    if forms <= {"count", "counts"} and "read" not in tally.usage:
        held = value.get(busiest) if isinstance(value, dict) else None
        together = "several" in tally.shapes
        why = "Its writers only add to its numbers, " + (
            "several at once, which a map can't do."
            if together
            else f"mostly in the field {busiest!r}, so as a map it would be as slow."
        )
        return cures.count_apart(key, why, next(_numbers_in(held, busiest), busiest), together=together)
    if "several" in tally.shapes:
        return None
    return cures.no_cure(unsure or f"Most writes change its field {busiest!r}, so as a map it would be as slow.")


def _numbers_in(value: object, path: str) -> Iterator[str]:
    if type(value) in (int, float):
        yield path
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _numbers_in(inner, f"{path}/{name}")
