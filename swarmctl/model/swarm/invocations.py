"""An invocation is one start of a launched agent: its process, and all that descend from it.

Many processes may use one agent's name, so the name does not say whose a lease is. The token of each start ends in a
random id, and the id of each lease that is asked for with that token begins with it. So the deciders can find an
invocation's leases, whichever replicas have restarted meanwhile.

Every start of every agent loads this, so it imports little.
"""

from typing import Literal

INVOCATION_BYTES = 8
LEASE_ID_BYTES = 16
"""Longer than the id of any lease that belongs to no invocation."""
HTTP_PATH = "/invocation"

Stage = Literal["draining", "stopping", "stopped", "crashed"]
"""In their order. One that is draining gets no more tasks, and one that is stopping is being sent signals. In the last
two, none of its processes is left."""


def token_of(token: str, invocation: str) -> str:
    return f"{token}-{invocation}"


def split_token(token: str) -> tuple[str, bytes]:
    """The agent's own token, and the invocation, which is empty if it names none."""
    own, _, digits = token.rpartition("-")
    is_named = len(digits) == 2 * INVOCATION_BYTES and not digits.strip("0123456789abcdef")
    return (own, bytes.fromhex(digits)) if is_named else (token, b"")


def invocation_of(lease_id: bytes) -> bytes | None:
    return lease_id[:INVOCATION_BYTES] if len(lease_id) == LEASE_ID_BYTES else None
