"""The cures that change the agents' code, each with the lines to write.

A cure must keep what the old code kept, when followed to the letter. So it says how to switch, where old and new code
can't run side by side, and how readers get at what the old key still holds.
"""

from swarmctl.contention.findings import Recommendation
from swarmctl.model.recording.contention import KeyTally

_STOP_FIRST = "Old code and new don't see each other, so stop every writer before you start the new code"


def use_update(key: str) -> Recommendation:
    return Recommendation(
        "update",
        "Its writers `get` it and then `put` it, which overwrites whatever came in between.",
        code={"write": f"swarm.update({key!r}, change, merge=swarmctl.latest)"},
        how="This replaces the two. `change` returns the new value from the old, and `merge` settles the siblings "
        "that the puts have left.",
    )


def use_adjust(key: str, tally: KeyTally, why: str, *, is_sure: bool) -> Recommendation:
    """Without `is_sure` the functions are not known, so any of them may have a bound."""
    usage, receipt = tally.usage, "number = {}.value" if "read" in tally.usage else "{}"
    has_no_side = "bounded" in usage and not usage.keys() & {"floor", "ceiling"}
    floor, ceiling = (side in usage or has_no_side or not is_sure for side in ("floor", "ceiling"))
    code = {}
    if tally.falls or has_no_side:
        code["take"] = f"swarm.adjust({key!r}, -amount{', at_least=floor' * floor}, default=start)"
    if tally.falls < tally.shapes.get("delta", 0) or not tally.falls:
        code["add"] = f"swarm.adjust({key!r}, amount{', at_most=ceiling' * ceiling}, default=start)"
    bounds = [
        meaning
        for name, meaning in (("floor", "`floor` is the least"), ("ceiling", "`ceiling` is the most"))
        if name in "".join(line.rpartition("amount")[2] for line in code.values())
    ]
    how = "`start` is the old `default`."
    if bounds:
        how += f" {' and '.join(bounds)} that a write may leave; past that it raises OutOfBounds and changes nothing."
        how += " Leave it out where the old code had no bound."
    return Recommendation(
        "adjust",
        f"{why} `adjust` is as exact, and never retries.",
        () if is_sure else ("Each write adds an amount, and tests no more than a bound.",),
        code={name: receipt.format(line) for name, line in code.items()},
        how=f"{how} Agents can switch one at a time.",
    )


def adjust_in_transaction(key: str, why: str) -> Recommendation:
    return Recommendation(
        "adjust",
        f"{why} A `tx.adjust` reads nothing, so it makes none retry.",
        ("The transaction adds an amount to it, tests no more than a bound, and uses its value for nothing else.",),
        code={"write": f"tx.adjust({key!r}, amount, at_least=floor)"},
        how="This replaces its `tx.get` and `tx.put`, in the same transaction. `amount` may be negative. Past `floor` "
        "the whole transaction raises OutOfBounds; leave it out if there is none, or give `at_most`.",
    )


def skip_unchanged(key: str, why: str, share: float) -> Recommendation:
    return Recommendation(
        "skip",
        f"{why} {share:.0%} of its updates waited only to change nothing, which the agent's own replica can tell.",
        ("Nothing resets it, or deletes it: what would not change an old value must not change a newer one.",),
        code={
            "write": f"old = swarm.get({key!r}).value\n"
            "if old is None or change(copy.deepcopy(old)) != old:\n"
            f"    swarm.update({key!r}, change, default=start)"
        },
        how="`change` and `start` are the `update`'s function and default. Agents can switch one at a time.",
    )


def use_log(key: str, why: str, then: str = "", assumes: tuple[str, ...] = ()) -> Recommendation:
    log = f"{key}/log"
    return Recommendation(
        "append",
        f"{why} Entries of a log never collide.",
        assumes,
        code={
            "write": f"swarm.append({log!r}, item)",
            "read": f"items = (swarm.get({key!r}).value or []) + (swarm.get({log!r}).value or [])",
        },
        how=f"{then} Switch the readers first. The log keeps every entry, unless a rollup rule has `keep`.".lstrip(),
    )


def use_set(key: str) -> Recommendation:
    members = f"{key}/set"
    return Recommendation(
        "set",
        "Writers append an item unless it is there, which shards of a log can't check. A set holds each item once.",
        ("The order of the items does not matter, and an item is a repeat only if all of it is equal.",),
        code={
            "write": f"swarm.add({members!r}, item)",
            "read": f"items = swarm.get({key!r}).value or []\n"
            f"items += [new for new in swarm.get({members!r}).value or [] if new not in items]",
        },
        how="Switch the readers first. The old list stays, and they add the set to it.",
    )


def use_rate_limit(key: str) -> Recommendation:
    return Recommendation(
        "rate-limit",
        "Writers drop its old times, and add one if few enough are left: it is a rate limit.",
        code={"write": f"allowed = swarm.rate_limit({key + '/rate'!r}, limit, per=seconds).acquire()"},
        how=f"`limit` is how many the window holds, and `seconds` its length. {_STOP_FIRST}, and let one window pass.",
    )


def use_semaphore(key: str) -> Recommendation:
    return Recommendation(
        "semaphore",
        "Writers join this list if it is short enough, and later leave it: it is a semaphore, in which an agent that "
        "dies keeps its place for ever.",
        ("Whoever joins the list is the one who leaves it.",),
        code={
            "write": f"if place := swarm.semaphore({key + '/places'!r}, limit).acquire(ttl=30, wait=60):\n"
            "    with place:\n"
            "        work()"
        },
        how=f"`limit` is how many the list holds, and `work` what a holder does. {_STOP_FIRST}.",
    )


def use_queue(key: str) -> Recommendation:
    return Recommendation(
        "queue",
        "Some writers append to this list, and others take an item from one end: it is a work list.",
        ("An item may be worked on again if its agent dies, and the oldest may go first.",),
        code={
            "add": f"swarm.queue({key!r}).put(item)",
            "take": f"if task := swarm.queue({key!r}).take():\n    with task:\n        work(task.value)",
        },
        how="Switch the producers first, and the consumers once they have emptied the list.",
    )


def count_apart(key: str, why: str, example: str, *, together: bool) -> Recommendation:
    prefix = f"{key}/"
    write = f"for name, amount in amounts.items():\n    {'tx' if together else 'swarm'}.incr({prefix!r} + name, amount)"
    return Recommendation(
        "own-key",
        f"{why} Counters of their own never collide.",
        code={
            "write": "with swarm.transaction() as tx:\n    " + write.replace("\n", "\n    ") if together else write,
            "read": f"total = old + (swarm.get({prefix!r} + name).value or 0)",
        },
        how=f"`amounts` is what the function added, such as `{{{example!r}: 1}}`, and `old` is the number that stays "
        "in the dict. Switch the readers first."
        + " The transaction keeps the counts in step; `transact` reads them at one instant."
        * together,
    )


def use_put(key: str) -> Recommendation:
    return Recommendation(
        "put",
        "Its updates replace the value without looking at it, so they take turns for nothing.",
        ("Of two writes at about the same time, either may win, and readers take `.value`, which is the latest.",),
        code={"write": f"swarm.put({key!r}, value)"},
        how="Switch every writer at once: an `update` raises Conflict on the siblings that puts can leave.",
    )


def no_cure(why: str) -> Recommendation:
    return Recommendation(
        "none",
        f"{why} No cure is known that keeps its result. Nothing is lost, but its writers will go on taking turns: to "
        "go faster, write it less often, or split it into keys that fewer agents share.",
    )
