"""Naming keys, and writing them so that whichever agent reads next, with `fresh=True`, sees them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from urllib.parse import quote

from swarmctl.client.blocking import Receipt, Swarm
from swarmctl.model.errors import InvalidInput, LimitExceeded, OutcomeUnknown

_PATIENCE = 30.0
_KEYS_AT_ONCE = 1000


def checked(swarm: Swarm) -> Swarm:
    if not isinstance(swarm, Swarm):
        raise InvalidInput("Give the client from `swarmctl.connect()`. It serves async graphs too.")
    return swarm


def folder(*parts: object) -> str:
    """Each part ends with a slash and holds none, so that one name is never the start of another."""
    return "".join(quote(str(part), safe=":") + "/" for part in parts)


def to_majority(send: Callable[[], Sequence[Receipt]]) -> None:
    """`send` must be safe to repeat."""
    deadline = time.monotonic() + _PATIENCE
    while not all(receipt.majority for receipt in send()):
        if time.monotonic() > deadline:
            raise OutcomeUnknown(
                "No majority of the servers took the write in time. It is stored here, and spreads when they answer."
            )
        time.sleep(0.5)


def put_all(swarm: Swarm, values: dict[str, object]) -> None:
    def send() -> list[Receipt]:
        batch = swarm.batch()
        for key, value in values.items():
            batch.put(key, value)
        return batch.send()

    try:
        to_majority(send)
    except LimitExceeded:  # they may fit one at a time
        if len(values) == 1:
            raise
        for key, value in values.items():
            put_all(swarm, {key: value})


def delete_keys(swarm: Swarm, keys: Sequence[str]) -> None:
    def send(page: Sequence[str]) -> list[Receipt]:
        batch = swarm.batch()
        for key in page:
            batch.delete(key)
        return batch.send()

    for start in range(0, len(keys), _KEYS_AT_ONCE):
        to_majority(partial(send, keys[start : start + _KEYS_AT_ONCE]))


def delete_all(swarm: Swarm, prefix: str) -> None:
    while page := swarm.keys(prefix, limit=_KEYS_AT_ONCE, fresh=True):
        delete_keys(swarm, [each.key for each in page])
