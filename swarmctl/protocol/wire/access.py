"""What a request says of the keys that it reads and writes. `replica/scopes.py` holds agents to their scopes by it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from swarmctl.model.keys.write import Write
from swarmctl.model.swarm.scopes import Scope

Narrowing = Callable[[Scope, object], object]
"""Makes of a reply what the agent may see of it, or an `AskAgain`."""

_WRITES_OF_ONE_KEY = frozenset(
    ("put", "put_own", "incr", "add", "discard", "set_field", "delete_field", "append", "delete", "shard", "unshard")
) | {"adjust", "rate"}


class Touches(NamedTuple):
    reads: Sequence[str] = ()
    """Each key of which the reply, or a refusal, may show anything."""
    writes: Sequence[str] = ()
    narrowing: Narrowing | None = None
    """For a reply that names keys which the request did not."""
    is_counted: bool = True
    """False for what a client sends by itself after a refusal, or that would count twice."""


def touched_by(writes: Sequence[Write]) -> Touches | None:
    """None if one is of a kind that might reach past its own key."""
    if not _WRITES_OF_ONE_KEY.issuperset(write.op for write in writes):
        return None
    return Touches(
        [write.key for write in writes if write.conditional or write.op == "adjust"], [write.key for write in writes]
    )
