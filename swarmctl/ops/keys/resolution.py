"""Settling a conflict: find the siblings, or the rival kinds, and replace exactly those."""

from contextlib import suppress
from dataclasses import field
from typing import Any

from swarmctl.client.asynchronous import AsyncSwarm
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.text import key_command
from swarmctl.model.errors import InvalidInput, Unavailable, WrongKind
from swarmctl.model.keys.read import Read, Sibling
from swarmctl.ops.inspect.listing import no_such_key, rivals
from swarmctl.ops.keys.writing import WriteOptions, WriteReport


@frozen
class Dispute:
    read: Read
    field: str | None
    siblings: list[Sibling]
    """Oldest first, as `inspect key` numbers them; empty if there are none, or if the kinds must be settled first."""
    kinds: dict[str, Any]
    """The value under each kind, if the key was made as several at once."""
    heard_all: bool

    def pick(self, choice: str) -> Sibling:
        """By number, by writer, or "latest"."""
        if choice == "latest":
            return self.siblings[-1]
        numbered = enumerate(self.siblings, 1)
        chosen = [sibling for number, sibling in numbered if choice in (str(number), sibling.writer)]
        if len(chosen) != 1:
            listing = ", ".join(f"{number} ({sibling.writer})" for number, sibling in enumerate(self.siblings, 1))
            raise InvalidInput(f"{choice!r} does not name one sibling. Keep one of {listing}, or latest.")
        return chosen[0]


@frozen
class Resolution(WriteReport):
    value: Any
    replaced: list[Sibling] = field(default_factory=list)
    dropped_kinds: dict[str, Any] = field(default_factory=dict)


async def find_dispute(swarm: SwarmAccess, writer: WriteOptions, key: str, field: str | None) -> Dispute:
    client = await writer.client(swarm)
    read, heard_all = await _widest_read(client, key)
    if not read.exists:
        raise InvalidInput(await no_such_key(client, key))
    if read.other_kinds and read.sharded:
        raise WrongKind(
            f"{key!r} is sharded as a {read.sharded}, and was also written as a {' and a '.join(read.other_kinds)}. "
            f"Run `{key_command('shard', key, '--undo')}`, and resolve it then."
        )
    if read.other_kinds:
        return Dispute(read, None, [], {str(read.kind): read.value, **read.other_kinds}, heard_all)
    if read.kind not in ("register", "map"):
        raise WrongKind(f"{key!r} is a {read.kind} key, which merges by itself: there is nothing to resolve.")
    disputed = rivals(read)
    if read.kind == "register" and field is not None:
        raise WrongKind(f"{key!r} is a register, which is resolved whole. Leave out --field.")
    if read.kind == "map" and disputed and field not in disputed:
        fields = ", ".join(map(repr, disputed))
        raise InvalidInput(f"{key!r} is a map. Name a field that has siblings with --field: {fields}.")
    return Dispute(read, field, disputed.get(field, []), {}, heard_all)


async def settle(
    swarm: SwarmAccess, writer: WriteOptions, dispute: Dispute, keep: str | None, merged: Any
) -> Resolution:
    """Keeps the sibling or kind that `keep` names, or else writes `merged`. What the dispute did not show survives."""
    client, read, w, op_id = await writer.client(swarm), dispute.read, writer.w, writer.op_id
    dropped = dict(dispute.kinds)
    if dispute.kinds:
        if keep not in dropped:
            choices = " or ".join(f"--keep {kind}" for kind in dropped)
            raise InvalidInput(f"{read.key!r} was made as several kinds at once. Choose one with {choices}.")
        value = dropped.pop(keep)
        receipt = await client.delete(read.key, context=read.context_of_kinds(dropped), w=w, op_id=op_id)
    else:
        value = merged if keep is None else dispute.pick(keep).value
        if dispute.field is None:
            receipt = await client.put(read.key, value, context=read.context, w=w, op_id=op_id)
        else:
            receipt = await client.set_field(read.key, dispute.field, value, context=read.context, w=w, op_id=op_id)
    what = f"dropped its {', '.join(dropped)}" if dropped else f"{len(dispute.siblings)} siblings"
    await swarm.audit(f"resolve {read.key!r}: {what}")
    return Resolution(
        **vars(WriteReport.of(receipt, client)), value=value, replaced=dispute.siblings, dropped_kinds=dropped
    )


async def _widest_read(client: AsyncSwarm, key: str) -> tuple[Read, bool]:
    """A sibling that the read misses is not lost: it survives the resolution, as a sibling of the new value."""
    with suppress(Unavailable):
        return await client.get(key, r="all"), True
    with suppress(Unavailable):
        return await client.get(key, r="majority"), False
    return await client.get(key, r=1), False
