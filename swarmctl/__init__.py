"""Leaderless shared state for a swarm of agents.

    with swarmctl.connect() as swarm:
        swarm.incr("tokens", 512)
        print(swarm.get("tokens").value)

Names are imported when first used, so that the command line starts quickly.
"""

from __future__ import annotations

import os
from importlib import import_module

from swarmctl.model.release import VERSION as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    from swarmctl.api.reads import Entries, Entry
    from swarmctl.api.searches import Match
    from swarmctl.api.updates import latest
    from swarmctl.client.asynchronous import (
        AsyncBatch,
        AsyncLease,
        AsyncQueue,
        AsyncRateLimit,
        AsyncReceipt,
        AsyncSemaphore,
        AsyncSwarm,
        AsyncTask,
        AsyncTransaction,
    )
    from swarmctl.client.blocking import Batch, Lease, Queue, RateLimit, Receipt, Semaphore, Swarm, Task, Transaction
    from swarmctl.model.errors import (
        AccessDenied,
        Conflict,
        InvalidInput,
        LeaseLost,
        LimitExceeded,
        NewerFormat,
        NotShardable,
        OutcomeUnknown,
        OutOfBounds,
        Overloaded,
        ProtocolError,
        StorageFailed,
        SwarmError,
        Unavailable,
        WrongKind,
    )
    from swarmctl.model.keys.read import KeyInfo, LeaseState, Read, Sibling
    from swarmctl.model.keys.rollup import Measure, SummaryRow
    from swarmctl.model.keys.task_listing import Counts, TaskInfo
    from swarmctl.model.swarm.status import MemberState

    _Client = TypeVar("_Client", Swarm, AsyncSwarm)

__all__ = [
    "AccessDenied",
    "AsyncBatch",
    "AsyncLease",
    "AsyncQueue",
    "AsyncRateLimit",
    "AsyncReceipt",
    "AsyncSemaphore",
    "AsyncSwarm",
    "AsyncTask",
    "AsyncTransaction",
    "Batch",
    "Conflict",
    "Counts",
    "Entries",
    "Entry",
    "InvalidInput",
    "KeyInfo",
    "Lease",
    "LeaseLost",
    "LeaseState",
    "LimitExceeded",
    "Match",
    "Measure",
    "MemberState",
    "NewerFormat",
    "NotShardable",
    "OutOfBounds",
    "OutcomeUnknown",
    "Overloaded",
    "ProtocolError",
    "Queue",
    "RateLimit",
    "Read",
    "Receipt",
    "Semaphore",
    "Sibling",
    "StorageFailed",
    "SummaryRow",
    "Swarm",
    "SwarmError",
    "Task",
    "TaskInfo",
    "Transaction",
    "Unavailable",
    "WrongKind",
    "__version__",
    "connect",
    "connect_async",
    "latest",
]

_HOMES = (
    "model.errors",
    "model.keys.read",
    "model.keys.rollup",
    "model.swarm.status",
    "model.keys.task_listing",
    "api.reads",
    "api.searches",
    "api.updates",
    "client.blocking",
    "client.asynchronous",
)


def connect(
    agent: str | None = None,
    inventory: str | os.PathLike[str] | None = None,
    *,
    user: str | None = None,
    timeout: float | None = 30.0,
) -> Swarm:
    """A launched agent needs no arguments. Elsewhere the inventory is found as the command line finds it.

    A person gives `user`, a name of their own, in place of an agent's. Real servers are reached only if an agent, a
    user or an inventory is named: here, or in `SWARMCTL_AGENT` or `SWARMCTL_INVENTORY`.
    """
    from swarmctl.client.blocking import Swarm
    from swarmctl.client.launched import diversion, while_latest

    if for_tests := diversion():
        return while_latest(for_tests, for_tests.connect(agent, user=user, timeout=timeout))
    return _connect(Swarm, agent, inventory, user, timeout)


def connect_async(
    agent: str | None = None,
    inventory: str | os.PathLike[str] | None = None,
    *,
    user: str | None = None,
    timeout: float | None = 30.0,
) -> AsyncSwarm:
    """Like `connect`, for `async with`."""
    from swarmctl.client.asynchronous import AsyncSwarm
    from swarmctl.client.launched import diversion, while_latest

    if for_tests := diversion():
        return while_latest(for_tests, for_tests.connect_async(agent, user=user, timeout=timeout))
    return _connect(AsyncSwarm, agent, inventory, user, timeout)


def _connect(
    kind: type[_Client],
    agent: str | None,
    inventory: str | os.PathLike[str] | None,
    user: str | None,
    timeout: float | None,
) -> _Client:
    from swarmctl.client.launched import launched_as
    from swarmctl.model.encoding.values import check_text
    from swarmctl.model.errors import InvalidInput
    from swarmctl.model.swarm.groups import user_name

    user = None if user is None else user_name(user, agent)
    if agent is not None:
        check_text(agent, "agent's name", may_be_empty=True)
    if inventory is not None:
        check_text(os.fspath(inventory) if isinstance(inventory, os.PathLike) else inventory, "inventory's path")
    if inventory is None and (launched := launched_as(user or agent)):
        client = kind(launched.agent, lambda: launched.endpoint, timeout)
        client._invocation = launched.invocation
        return client
    try:
        from swarmctl.fleet.access.locator import locate_agent
    except ImportError as error:  # on Python 3.10, a name from the standard library may be the first that is missing
        raise InvalidInput(
            f"Reading an inventory needs all of swarmctl, and {error.name} is missing here. "
            "In an agent that `swarmctl up` launched, call `connect()` with no arguments and keep its environment."
        ) from None
    located = locate_agent(user or agent or os.environ.get("SWARMCTL_AGENT"), inventory, is_user=bool(user))
    return kind(located.agent, located.locate, timeout, located.close)


if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        if name == "testing":
            return import_module("swarmctl.testing")
        for home in _HOMES if name in __all__ else ():
            if (found := getattr(import_module(f"swarmctl.{home}"), name, None)) is not None:
                globals()[name] = found
                return found
        raise AttributeError(f"module 'swarmctl' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
