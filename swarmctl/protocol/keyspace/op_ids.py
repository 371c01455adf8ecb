"""The record of an `op_id`: a slot written right after its write, which so goes wherever the write goes.

It therefore outlasts the agent's replica, a move to another, and a restore.
"""

from __future__ import annotations

from hashlib import blake2b

from swarmctl.model import limits
from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.keys.write import Results
from swarmctl.model.slots import kinds
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.runtime.environment import EditEnvironment
from swarmctl.protocol.runtime.storage import DedupRecord


def name_of(agent: str, key: str, op_id: str) -> bytes:
    return blake2b(pack((agent, key, op_id)), digest_size=20).digest()


def record(env: EditEnvironment, author: Author, agent: str, name: bytes, results: Results = ()) -> None:
    expires = env.time.latest + limits.OP_ID_SECONDS
    author.replace(kinds.NO_KEY, kinds.OPERATION + name, pack(results or None), agent, expires=expires)


def recall(env: EditEnvironment, name: bytes) -> DedupRecord | None:
    for version in env.store.get(kinds.NO_KEY, kinds.OPERATION + name).live:
        if not (env.time.is_agreed and (version.expires or 0) <= env.time.now):
            return DedupRecord(0, version.actor, version.counter, version.value)
    return None


def results_in(made: DedupRecord) -> Results:
    return (made.results and unpack(made.results)) or ()
