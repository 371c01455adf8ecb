"""Deleting every key with a prefix."""

from __future__ import annotations

from itertools import groupby

from swarmctl.api.plan import Agent, Plan, ask
from swarmctl.api.reads import key_page
from swarmctl.api.receipts import send_batch
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.values import check_text
from swarmctl.model.keys.write import Write, check_quorum
from swarmctl.model.limits import BATCH_WRITES
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.queries import KEYS_PER_PAGE
from swarmctl.protocol.wire.requests import Confirm

_new = tuple.__new__


@frozen
class Deleted:
    deleted: int
    """How many keys."""
    committed: bool
    """False if any of the deletes is still pending."""


def delete_prefix(client: Agent, prefix: str, w: QuorumSize | None, r: QuorumSize | None) -> Plan[Deleted]:
    check_text(prefix, "prefix")  # an empty one is far more often an unset variable than a wish to delete everything
    w = w if w is None else check_quorum(w)
    count, committed, unconfirmed = 0, True, dict[str, int]()
    after: str | None = ""
    while after is not None:
        keys, after = yield from _next_keys(prefix, after, r)
        # Whoever holds an actor's write holds its earlier ones, so the batches in the middle need not wait for copies.
        # The peers then store one while the next is listed. The first shows that `w` is possible.
        waits = not count or after is None
        options = Write("delete", prefix, w if waits else 1)[2:]
        outcomes, refusal = yield from send_batch(client, [_new(Write, ("delete", key, *options)) for key in keys])
        if refusal:
            raise type(refusal)(f"{count + len(outcomes):,} keys were deleted, and the rest may not be. {refusal}")
        count += len(outcomes)
        for outcome, _ in groupby(outcomes):
            if waits:
                committed &= outcome.committed
                unconfirmed.pop(outcome.actor, None)
            elif outcome.counter:
                unconfirmed[outcome.actor] = outcome.counter
    for actor, counter in unconfirmed.items():
        committed &= (yield from ask(Confirm(actor, counter, w))).committed
    return Deleted(count, committed)


def _next_keys(prefix: str, after: str, r: QuorumSize | None) -> Plan[tuple[list[str], str | None]]:
    """For one batch. It is long only if they are registers, since other kinds may be slow to delete."""
    keys: list[str] = []
    while True:
        listed, rest = yield from key_page(prefix, after, KEYS_PER_PAGE, r, False)
        keys += listed
        if rest is None or len(keys) + KEYS_PER_PAGE > BATCH_WRITES or set(listed.values()) != {"register"}:
            return keys, rest
        after = rest
