"""Which keys there are."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection
from difflib import get_close_matches
from typing import TYPE_CHECKING

from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.errors import SwarmError, Unavailable
from swarmctl.model.keys.read import KeyInfo, Read, Sibling
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.ops.targets import any_client

if TYPE_CHECKING:
    from swarmctl.client.asynchronous import AsyncSwarm

PAGE = 1000


async def list_keys(
    client: AsyncSwarm, prefix: str = "", after: str = "", fresh: bool = False
) -> AsyncIterator[KeyInfo]:
    while page := await client.keys(prefix, after=after, limit=PAGE, fresh=fresh):
        for info in page:
            yield info
        after = page[-1].key


async def list_conflicted(
    client: AsyncSwarm, prefix: str = "", after: str = "", fresh: bool = False
) -> AsyncIterator[KeyInfo]:
    """The keys that hold concurrent versions, which a person or an `update` has yet to choose between."""
    async for read in client.scan(prefix, fresh=fresh):
        if read.key > after and read.kind and (read.other_kinds or rivals(read)):
            yield KeyInfo(read.key, read.kind)


def rivals(read: Read) -> dict[str | None, list[Sibling]]:
    """Concurrent versions, oldest first: a register's under None, and a map's under their fields."""
    if read.kind not in ("register", "map"):
        return {}
    by_field: dict[str | None, list[Sibling]] = {}
    for version in read.versions:
        if not version.deleted:
            by_field.setdefault(version.field if read.kind == "map" else None, []).append(version)
    return {field: versions for field, versions in by_field.items() if len(versions) > 1}


async def kind_of(client: AsyncSwarm, key: str) -> str | None:
    """Without reading the key, which may be huge."""
    return next((info.kind for info in await client.keys(key, limit=1) if info.key == key), None)


async def read_key(client: AsyncSwarm, key: str, r: QuorumSize | None, fresh: bool, must_exist: bool) -> Read:
    read = await client.get(key, r=r, fresh=fresh)
    if must_exist and not read.exists:
        raise SwarmError(await no_such_key(client, key))
    return read


async def explain_absence(swarm: SwarmAccess, key: str, silent: Collection[str]) -> str:
    try:
        return await no_such_key(await any_client(swarm, silent), key)
    except Unavailable:
        return f"There is no key {key!r}."


async def no_such_key(client: AsyncSwarm, key: str) -> str:
    """Say that a key is missing, and what may have been meant. Only a page from each of a few places is searched."""
    if below := await client.keys(key, limit=1):
        return f"There is no key {key!r}, but some start with it, such as {below[0].key!r}. `swarmctl keys` lists them."
    prefixes = {"", key[: key.rfind("/") + 1], key[:-2]}
    nearby = {info.key for prefix in prefixes for info in await client.keys(prefix, limit=PAGE)}
    if meant := get_close_matches(key, nearby, n=1, cutoff=0.75):
        return f"There is no key {key!r}. Did you mean {meant[0]!r}?"
    return f"There is no key {key!r}. `swarmctl keys` lists those that exist."
