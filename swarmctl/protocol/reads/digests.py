"""A key's digest, by which replicas' copies of it are compared without being fetched."""

from __future__ import annotations

from collections import defaultdict, deque
from hashlib import blake2b

from swarmctl.model.slots import kinds
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.requests import KeyDigest, LogMark

MARK_EVERY = 100
_MOST_MARKS = 16
"""Of one actor. Replicas that are further apart than they reach have none in common."""


async def digest_of(env: Environment, key: str) -> KeyDigest:
    """Each actor's entries have a running digest of their own, from which the marks are taken."""
    whole, part, low = blake2b(digest_size=12), blake2b(digest_size=12), b""
    marks: defaultdict[str, deque[LogMark]] = defaultdict(lambda: deque(maxlen=_MOST_MARKS))
    end, last_hidden, passed, shown = b"", None, 0, 0
    while True:
        room = key_view.PAGE_BYTES
        for slot_id, packed in env.store.packed(key, low):
            if slot_id >= end:
                whole.update(part.digest())
                part, passed, shown = blake2b(digest_size=12), 0, 0
                end, last_hidden = _part_from(env, key, slot_id)
            if last_hidden:
                if passed and not passed % MARK_EVERY:
                    actor, counter = kinds.dot_of_entry(slot_id)
                    marks[actor].append(LogMark(actor, counter, shown, part.digest()))
                passed, shown = passed + 1, shown + (slot_id > last_hidden)
            part.update(b"%d %b%b" % (len(slot_id), slot_id, packed))
            if (room := room - 100 - len(packed)) <= 0:
                low = key_view.just_after(slot_id)
                break
        else:
            whole.update(part.digest())
            return KeyDigest(
                whole.hexdigest(), [mark for some in marks.values() for mark in some], env.store.state.actor
            )
        await env.scheduler.sleep()


def _part_from(env: Environment, key: str, first: bytes) -> tuple[bytes, bytes | None]:
    """Where it ends; and if it is an actor's entries, the id up to which those are deleted."""
    if first[:1] != kinds.ENTRY:
        return kinds.after_tag(first[:1]), None
    actor = kinds.dot_of_entry(first)[0]
    return kinds.after_entries(actor), kinds.entry_id(actor, key_view.hidden_through(env.store, key, actor))
