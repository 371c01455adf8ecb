"""Doing one thing to many servers, or replicas, at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from swarmctl.fleet.hosts.home import state_home
from swarmctl.fleet.machine.disk import full_disk
from swarmctl.model.errors import StorageFailed, SwarmError, Unavailable

T = TypeVar("T")


async def attempt_each(
    names: Iterable[str], work: Callable[[str], Awaitable[T]]
) -> tuple[dict[str, T], dict[str, SwarmError]]:
    """The results and the failures, by name. One failure cuts no other attempt short."""
    names = list(names)
    outcomes = await asyncio.gather(*map(work, names), return_exceptions=True)
    results: dict[str, T] = {}
    failures: dict[str, SwarmError] = {}
    for name, outcome in zip(names, outcomes, strict=True):
        if isinstance(outcome, SwarmError):
            failures[name] = outcome
        elif isinstance(outcome, OSError) and (full := full_disk(outcome, [state_home()])):
            failures[name] = StorageFailed(f"{name}: {full}")
        elif isinstance(outcome, OSError):
            failures[name] = Unavailable(f"{name}: {str(outcome) or 'no answer in time'}")
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            results[name] = outcome
    return results, failures


async def first_success(names: Iterable[str], work: Callable[[str], Awaitable[T]]) -> T | None:
    """None if every attempt fails. Those still running are cancelled."""
    attempts = [asyncio.ensure_future(work(name)) for name in names]
    try:
        for attempt in asyncio.as_completed(attempts):
            with suppress(SwarmError, OSError):
                return await attempt
        return None
    finally:
        for each in attempts:
            each.cancel()
        await asyncio.gather(*attempts, return_exceptions=True)


async def on_each(names: Iterable[str], work: Callable[[str], Awaitable[T]]) -> dict[str, T]:
    """Raises the first failure, once every attempt has ended."""
    results, failures = await attempt_each(names, work)
    for failure in failures.values():
        raise failure
    return results
