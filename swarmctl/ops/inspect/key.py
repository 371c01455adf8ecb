"""What every replica holds of one key. It reads raw slots, and so repairs nothing."""

from functools import partial
from typing import Any, Literal

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.contention.findings import RecentContention
from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.hosts.replicas import Answers
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.values import check_text, decode
from swarmctl.model.keys.read import LeaseState, fold
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock, replica_of
from swarmctl.model.swarm.groups import is_user
from swarmctl.ops.inspect.contention_logs import recent_contention
from swarmctl.ops.inspect.key_versions import KeyCopy, KeyVersion, Slots, clock_of, compare, merged
from swarmctl.ops.inspect.listing import explain_absence
from swarmctl.ops.targets import placement, require_some
from swarmctl.protocol.wire.requests import KeyDigest, LogMark

SMALL_KEY_BYTES = 64 * 1024
"""A key of this size is cheap to fetch from every replica."""
FETCH_BYTES = 64 * 1024 * 1024
"""Once so much has been fetched of a huge key that is changing, its remaining versions are only named."""


ActorRole = Literal["plain", "deciding", "deciding-or-earlier", "earlier", "outside", "unknown"]
"""Whose writes an actor numbers: a replica's plain ones, those that it decides, or those of an earlier life."""


@frozen
class SiblingReport:
    value: Any
    writer: str
    time: float
    clock: Clock
    """The write's own dot. The history that it saw is in the clocks of the versions that hold it."""
    field: str | None
    held_by: list[str]
    """Labels of versions."""


@frozen
class KeyReport:
    key: str
    exists: bool
    kind: str | None
    value: Any
    """Of all versions merged: what every replica will read."""
    converged: bool
    siblings: list[SiblingReport]
    """A register's values, even if it has only one; or those of a map's fields that have several. Oldest first."""
    versions: list[KeyVersion]
    """The most widely held first."""
    clock: Clock
    rows: dict[str, Any]
    other_kinds: dict[str, Any]
    sharded: str | None
    lease: LeaseState | None
    servers: dict[str, list[str]]
    """Each one's replicas."""
    unreachable: list[str]
    causes: dict[str, str]
    contention: RecentContention | None
    actors: dict[str, ActorRole]
    hint: str | None = None
    """If no replica has it: what may have been meant."""
    entries_left_out: int = 0
    """Of a log's `value`. It is 0 in JSON, which has them all."""


async def inspect_key(swarm: SwarmAccess, key: str, *, may_abridge: bool = False) -> KeyReport:
    """With `may_abridge`, the early entries of a long log are not fetched if every replica has the same ones."""
    check_text(key)
    digests = await swarm.ask_all(lambda admin: admin.key_digest(key))
    copies, causes, marks = await _survey(swarm, key, digests, may_abridge)
    whole = merged(copies)
    versions = compare(copies, whole)
    read = fold(key, whole)
    return KeyReport(
        key=key,
        exists=read.exists,
        kind=read.kind,
        value=read.value,
        converged=len(versions) == 1 and not causes,
        siblings=_siblings(whole, {v.label: h.slots or {} for v, h in zip(versions, copies, strict=True)}),
        versions=versions,
        clock=clock_of(whole),
        rows=read.rows,
        other_kinds=read.other_kinds,
        sharded=read.sharded,
        lease=read.lease,
        servers=placement(swarm),
        unreachable=[name for name in swarm.config.by_name if name in causes],
        causes=causes,
        contention=await recent_contention(swarm, key, causes),
        actors=_actor_roles(swarm, whole, digests.answers),
        entries_left_out=sum(mark.shown for mark in marks),
        hint=None if whole else await explain_absence(swarm, key, causes),
    )


def _actor_roles(swarm: SwarmAccess, whole: Slots, digests: dict[str, KeyDigest]) -> dict[str, ActorRole]:
    members, actors = swarm.config.by_name, clock_of(whole)
    writers = {(version.actor, version.writer) for slot in whole.values() for version in slot.versions}

    def role(actor: str) -> ActorRole:
        if (name := replica_of(actor)) not in digests:
            return "unknown" if name in members else "outside"
        if actor == digests[name].actor:
            return "plain"
        # Only a decider makes writes on behalf of another replica's agents.
        own = (name, *members[name].agents)
        if any(its == actor and writer not in own and not is_user(writer) for its, writer in writers):
            return "deciding"
        return "deciding-or-earlier" if name in swarm.config.deciders else "earlier"

    return {actor: role(actor) for actor in actors}


async def _survey(
    swarm: SwarmAccess, key: str, digests: Answers[KeyDigest], may_abridge: bool
) -> tuple[list[KeyCopy], dict[str, str], list[LogMark]]:
    """Digests first, so that a key that has converged crosses the network once."""
    causes = dict(digests.unreachable)
    by_digest: dict[str, list[str]] = {}
    for name, digest in digests.answers.items():
        by_digest.setdefault(digest.digest, []).append(name)
    marks = _last_common_marks(list(digests.answers.values())) if may_abridge else []
    fetch = partial(ReplicaAdmin.slots, key=key, entries_from={mark.actor: mark.counter for mark in marks})

    copies: list[KeyCopy] = []
    fetched_bytes = 0
    for names in sorted(by_digest.values(), key=len, reverse=True):
        slots = None
        while names and slots is None and fetched_bytes < FETCH_BYTES:
            asked = await swarm.ask_all(fetch, names[:1])
            slots = asked.answers.get(names[0])
            causes |= asked.unreachable
            names = [name for name in names if name not in causes]
        if names:
            copies.append(KeyCopy(names, slots))
        size = sum(slot.size for slot in (slots or {}).values())
        if slots and not fetched_bytes and size <= SMALL_KEY_BYTES and len(by_digest) > 1:
            # The key is on the move, and one replica's slots may no longer stand for others with the same digest.
            asked = await swarm.ask_all(fetch, [n for n in digests.answers if n not in causes])
            copies = [KeyCopy([name], held) for name, held in asked.answers.items()]
            causes |= asked.unreachable
            break
        fetched_bytes += size
    require_some([name for copy in copies for name in copy.replicas], causes)
    return _distinct(copies), causes, marks


def _last_common_marks(digests: list[KeyDigest]) -> list[LogMark]:
    common = set.intersection(*(set(each.marks) for each in digests)) if digests else set()
    return list({mark.actor: mark for mark in sorted(common)}.values())


def _distinct(copies: list[KeyCopy]) -> list[KeyCopy]:
    distinct: list[KeyCopy] = []
    for copy in copies:
        same = next((d for d in distinct if copy.slots is not None and d.slots == copy.slots), None)
        if same:
            same.replicas += copy.replicas
        else:
            distinct.append(copy)
    return sorted(distinct, key=lambda copy: -len(copy.replicas))


def _siblings(whole: Slots, held: dict[str, Slots]) -> list[SiblingReport]:
    siblings = []
    for slot_id in sorted(i for i in whole if i[:1] in (kinds.REGISTER, kinds.FIELD)):
        field = None if slot_id == kinds.REGISTER else kinds.name_of(slot_id)
        live = [version for version in whole[slot_id].versions if version.value]
        if field is not None and len(live) < 2:
            continue
        for version in live:
            holders = [
                label for label, slots in held.items() if slot_id in slots and version in slots[slot_id].versions
            ]
            value, dot = decode(version.value or b""), {version.actor: version.counter}
            siblings.append(SiblingReport(value, version.writer, version.time, dot, field, holders))
    return siblings
