"""Naming keys, and writing them so that whichever agent reads next, with `fresh=True`, sees them."""

from __future__ import annotations

from collections.abc import Sequence
from urllib.parse import quote

from swarmctl.api.receipts import reach_majority
from swarmctl.client.blocking import Batch, Swarm
from swarmctl.model.errors import InvalidInput, LimitExceeded, OutcomeUnknown

PATIENCE = 30.0
_KEYS_AT_ONCE = 1000


def checked(swarm: Swarm) -> Swarm:
    if not isinstance(swarm, Swarm):
        raise InvalidInput("Give the client from `swarmctl.connect()`. It serves async graphs too.")
    return swarm


def folder(*parts: object) -> str:
    """Each part ends with a slash and holds none, so that one name is never the start of another."""
    return "".join(quote(str(part), safe=":") + "/" for part in parts)


def put_all(swarm: Swarm, values: dict[str, object]) -> None:
    batch = swarm.batch()
    for key, value in values.items():
        batch.put(key, value)
    try:
        _send_to_majority(swarm, batch)
    except LimitExceeded:  # they may fit one at a time
        if len(values) == 1:
            raise
        for key, value in values.items():
            put_all(swarm, {key: value})


def delete_keys(swarm: Swarm, keys: Sequence[str]) -> None:
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        batch = swarm.batch()
        for key in keys[start : start + _KEYS_AT_ONCE]:
            batch.delete(key)
        _send_to_majority(swarm, batch)


def delete_all(swarm: Swarm, prefix: str) -> None:
    while page := swarm.keys(prefix, limit=_KEYS_AT_ONCE, fresh=True):
        delete_keys(swarm, [each.key for each in page])


def _send_to_majority(swarm: Swarm, batch: Batch) -> None:
    if not swarm._run(reach_majority(swarm, batch.send(), PATIENCE)):
        raise OutcomeUnknown(
            "No majority of the servers took the write in time. It is stored here, and spreads when they answer."
        )
