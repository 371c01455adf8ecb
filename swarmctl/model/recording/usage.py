"""What a client tells of how an `update` used the key's value: the evidence for sharding the key, or against it."""

from collections.abc import Collection
from typing import Literal, get_args

from swarmctl.model.errors import NotShardable

Form = Literal[
    "unclear",  # its code could not be followed, or it hands the value to code that can't be
    "adds",  # adds to a number, or appends to a list, whatever that holds
    "replaces",  # never looks at the value
    "computes",  # works the new value out from the old in some other way
    "tests",  # tests the value, in a way that has no name here
    "bounded",  # adds to a number, unless that would pass a bound
    "extreme",  # keeps the greater of two numbers, or the lesser
    "unique",  # appends an item unless it is there
    "first",  # the same, and lets its caller know which it was
    "capped",  # appends an item if the list is short enough
    "rate",  # appends an item if few enough are recent
    "window",  # appends an item, and drops old ones
    "ranks",  # appends an item, sorts, and keeps the top
    "removes",  # removes an item that it names
    "takes",  # removes whichever item is at one end, and hands it out
    "count",  # adds to one field of a dict
    "counts",  # adds to several
    "field",  # reads and writes one field of a dict, and no other
    "spans",  # works a field out from others, or from the whole dict
]
"""What the function's code does."""
FORMS = frozenset(get_args(Form))
DEPENDENT = FORMS - {"unclear", "adds", "count", "counts", "field"}
"""A function of these forms is surely wrong on a part of the value, or on one that is out of date."""

Sign = Literal["raised", "read", "unread"]
"""What came of the client's earlier updates: the function raised, or the receipt's `.value` was read, or it was not."""
Usage = Form | Sign


def check_ignores_total(key: str, kind: str | None, usage: Collection[str]) -> None:
    """`kind` is what the key is sharded as, if anything."""
    if kind in ("counter", "log") and not DEPENDENT.isdisjoint(usage):
        exact, blind = (
            ("`adjust`, which takes bounds", "`incr`") if kind == "counter" else ("this `update`", "`append`")
        )
        raise NotShardable(
            f"{key!r} is sharded as a {kind}, so no writer sees all of it, and this function's result depends on what "
            f"it holds. Nothing was written. Run `swarmctl shard KEY --undo` and then use {exact}; or use {blind} if "
            "what it holds does not matter."
        )
