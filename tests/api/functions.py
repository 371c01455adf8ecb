"""Functions that agents give to `update`, by the form that each has."""

import copy
import math
import operator
import time
from functools import partial, wraps

LIMIT, COST, ME, COSTS, NO_LIMIT = 100, 5, "me", [1, 2], None
TASK, OUT = {"model": "qwen"}, []


def spend(left):
    if left < COST:
        raise LookupError(f"Only {left} left.")
    return left - COST


def spend_in_a_loop(left):
    for cost in COSTS:
        if left - cost < 0.5:
            break
        left -= cost
    return left


def check(total, limit=None):
    if limit is not None and total > limit:
        raise LookupError


def add_checked(total, *, limit=None):
    check(total + COST, limit=limit)
    return total + COST


def add_each(total):
    for cost in COSTS:
        total += cost
    return total


def keep_id(last):
    OUT.append(last + 1)
    return last + 1


def asserting(left):
    assert left >= COST
    return left - COST


def catching(total):
    try:
        return total + int(ME)
    except ValueError:
        return 0


async def add_later(total):
    return total + await fetch()


async def spend_later(left):
    await fetch()
    return spend(left)


async def fetch():
    return 1


def decorated(function):
    @wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def through(helper):
    return lambda value: helper(value)


def recursive(n):
    return recursive(n + 1)


class Account:
    floor = 0

    def spend(self, left):
        return left - COST if self.allows(left) else left

    def allows(self, left):
        return left - COST >= self.floor

    def earn(self, left):
        return left + self.floor

    @property
    def trap(self):
        raise SystemExit("The look at a function ran the user's code.")


ACCOUNT = Account()


def append_in_place(items):
    items.append({"at": time.time(), "by": ME})
    return items


def append_to_a_copy(items):
    longer = []
    longer.extend(items)
    longer += [ME]
    return longer


def append_if_new(items):
    for item in items:
        if item == ME:
            return items
    return [*items, ME]


def be_first(items):
    if ME in items:
        raise LookupError
    return [*items, ME]


def admit(times):
    now = time.time()
    recent = [at for at in times if now - at < 60]
    if len(recent) >= LIMIT:
        raise LookupError
    return [*recent, now]


def admit_by_hand(times):
    recent = []
    for at in times:
        if at > time.time() - 60:
            recent.append(at)
    if len(recent) < LIMIT:
        recent.append(time.time())
    return recent


def leave(holders):
    holders.remove(ME)
    return holders


def take(items):
    OUT[:] = items[:1]
    return items[1:]


def pop(items):
    if items:
        OUT.append(items.pop(0))
    return items


def count_in_place(stats):
    stats["calls"] += 1
    stats["tokens"] = stats.get("tokens", 0) + COST
    return stats


def count_deep(job):
    job = copy.deepcopy(job)
    job["stats"]["done"] += 1
    return job


def move(accounts):
    if accounts["a"] < COST:
        raise LookupError
    return {**accounts, "a": accounts["a"] - COST, "b": accounts["b"] + COST}


def first_free(seats):
    for seat in COSTS:
        if seat not in seats:
            return {**seats, seat: ME}
    return seats


def doubled(items):
    same = items
    same += items
    return items


NUMBERS = {
    "adds": [
        lambda n: n + 1,
        lambda n: COST * 2 + n - len(ME),
        lambda n: (n or 0) + 1,
        lambda n: 1 if n is None else n + 1,
        lambda n: n + (1 if COST > 3 else max(COSTS)),
        lambda n, by=2: float(n) + by,
        add_each,
        add_checked,
        add_later,
        ACCOUNT.earn,
        through(add_each),
        partial(add_checked, limit=NO_LIMIT),
    ],
    "bounded": [
        spend,
        spend_in_a_loop,
        spend_later,
        asserting,
        ACCOUNT.spend,
        through(spend),
        partial(add_checked, limit=LIMIT),
        lambda n: add_checked(n, limit=LIMIT),
        lambda n: ACCOUNT.spend(n),
        lambda n: n + 1 if n < 1e9 else n,
        lambda n: n + COST if LIMIT - n >= COST else n,
        lambda n: n + COST if 0 <= n + COST <= LIMIT else n,
        lambda n: n - 1 if n else n,
    ],
    "extreme": [lambda n: max(n, COST), lambda n: min(COST, n), lambda n: COST if n < COST else n],
    "tests": [
        lambda n: max(0, n - COST),
        lambda n: n + 1 if n < LIMIT else 0,
        lambda n: 0 if n > LIMIT else n,
        lambda n: n + (n < LIMIT),
        lambda n: n + 1 if n % 2 else n + 2,
        lambda n: n - 1 if n else 0,
        lambda n: n + 1 if math.isfinite(n) else n,
        lambda n: n + sum(1 for cost in COSTS if cost * n > 3),
    ],
    "computes": [lambda n: n * 2, lambda n: (n + 1) % 10, lambda n: 0.9 * n + COST, lambda n: 1 - n, lambda n: n + n],
    "replaces": [lambda _: time.time(), lambda _: 0],
    "unclear": [
        keep_id,
        catching,
        recursive,
        decorated(spend),
        partial(operator.add, 1),
        lambda n: round(n + 0.1, 2),
        lambda n: n + 1 if n else 1,
        lambda n: sum([n, COST]),
        lambda n: ACCOUNT.trap(n),
        lambda n: n + math.prod(COSTS, start=n),
    ],
}
LISTS = {
    "adds": [
        lambda items: [*items, ME],
        lambda items: items + COSTS,
        lambda items: (items or []) + [f"{ME}:{COST}"],
        lambda items: [*items, *(cost * 2 for cost in COSTS)],
        lambda items: (*items, ME),
        append_in_place,
        append_to_a_copy,
    ],
    "unique": [lambda items: items if ME in items else [*items, ME], append_if_new],
    "unclear": [lambda held: [*held, ME] if TASK else {**held, ME: 1}],
    "first": [be_first],
    "capped": [lambda items: [*items, ME] if len(items) < LIMIT else items],
    "rate": [admit, admit_by_hand],
    "window": [lambda items: [*items, ME][-LIMIT:], lambda times: [at for at in times if at > COST] + [time.time()]],
    "ranks": [lambda board: sorted([*board, [COST, ME]], key=lambda row: row[0], reverse=True)[:10]],
    "removes": [leave, lambda holders: [each for each in holders if each != ME]],
    "takes": [pop, take],
    "computes": [lambda items: [*items, len(items)], lambda items: [ME, *items], lambda items: items[-9:], doubled],
    "tests": [lambda times: [*times, COST] if times[-1] < COST else times],
}
DICTS = {
    "count": [
        lambda d: {**d, ME: d.get(ME, 0) + 1},
        lambda d: d | {TASK["model"]: d[TASK["model"]] + 1},
        count_deep,
    ],
    "counts": [count_in_place, lambda d: {"calls": d["calls"] + 1, "tokens": d["tokens"] + COST}],
    "field": [lambda d: {**d, ME: "busy"}, lambda d: {**d, ME: max(d.get(ME, 0), COST)}],
    "spans": [
        move,
        lambda d: {**d, ME: 1} if len(d) < LIMIT else d,
        lambda d: {**d, ME: sum(d.values())},
        lambda d: {**d, "a": d["a"] + 1} if d["open"] else d,
    ],
    "replaces": [lambda _: {"state": ME}],
    "unclear": [first_free, lambda d: {**d, "a": d["b"]}, lambda d: (print(d), 1)[1], lambda d: {**d, **TASK}],
}


def misjudged(form_of):
    return [
        (getattr(getattr(function, "__code__", None), "co_firstlineno", function), form, found)
        for value, cases in ((0, NUMBERS), ([], LISTS), ({}, DICTS))
        for form, functions in cases.items()
        for function in functions
        if (found := form_of(function, value)) != form
    ]
