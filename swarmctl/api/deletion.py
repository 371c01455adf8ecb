"""Deleting every key with a prefix."""

from __future__ import annotations

from swarmctl.api.plan import Agent, Plan
from swarmctl.api.reads import key_page
from swarmctl.api.receipts import send_batch
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.values import check_text
from swarmctl.model.keys.write import check_quorum
from swarmctl.model.limits import BATCH_WRITES
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.requests import DeletesOf


@frozen
class Deleted:
    deleted: int
    """How many keys."""
    committed: bool
    """False if any of the deletes is still pending."""


def delete_prefix(client: Agent, prefix: str, w: QuorumSize | None, r: QuorumSize | None) -> Plan[Deleted]:
    check_text(prefix, "prefix")  # an empty one is far more often an unset variable than a wish to delete everything
    w = w if w is None else check_quorum(w)
    count, committed = 0, True
    after: str | None = ""
    while after is not None:
        keys, after = yield from key_page(prefix, after, BATCH_WRITES, r, False)
        outcomes, refusal = yield from send_batch(client, DeletesOf(list(keys), w))
        if refusal:
            raise type(refusal)(f"{count + len(outcomes):,} keys were deleted, and the rest may not be. {refusal}")
        count += len(outcomes)
        committed &= all(outcome.committed for outcome in outcomes)
    return Deleted(count, committed)
