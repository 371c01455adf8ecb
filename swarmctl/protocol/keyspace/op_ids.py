"""The record of an `op_id`: a slot written right after its write, which so goes wherever the write goes.

It therefore outlasts the agent's replica, a move to another, and a restore. It names the call that made the write,
since a resend of that call, as after a failover, is no repeat: its caller did change something.
"""

from __future__ import annotations

from hashlib import blake2b
from typing import NamedTuple

from swarmctl.model import limits
from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.keys.write import Results
from swarmctl.model.slots import kinds
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.runtime.environment import EditEnvironment
from swarmctl.protocol.runtime.storage import DedupRecord


class FirstCall(NamedTuple):
    """What a later call needs to know of the one that made the write."""

    call: bytes = b""
    """From `call_of`. It is empty where there is no `op_id`, and in records of format 2."""
    results: Results = ()

    def packed(self) -> bytes | None:
        return pack(self) if any(self) else None


def call_of(lane: bytes, sequence: int) -> bytes:
    return blake2b(pack((lane, sequence)), digest_size=8).digest()


def name_of(agent: str, key: str, op_id: str) -> bytes:
    return blake2b(pack((agent, key, op_id)), digest_size=20).digest()


def record(env: EditEnvironment, author: Author, agent: str, name: bytes, first: FirstCall) -> None:
    expires = env.time.latest + limits.OP_ID_SECONDS
    author.replace(kinds.NO_KEY, kinds.OPERATION + name, pack(first), agent, expires=expires)


def recall(env: EditEnvironment, name: bytes) -> DedupRecord | None:
    for version in env.store.get(kinds.NO_KEY, kinds.OPERATION + name).live:
        if not (env.time.is_agreed and (version.expires or 0) <= env.time.now):
            return DedupRecord(0, version.actor, version.counter, version.value)
    return None


def first_call_in(made: DedupRecord) -> FirstCall:
    return FirstCall(*((made.first_call and unpack(made.first_call)) or ()))
