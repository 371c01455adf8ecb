"""Deleting every key with a prefix."""

from __future__ import annotations

from swarmctl.api.plan import Agent, Plan
from swarmctl.api.reads import key_page
from swarmctl.api.receipts import send_batch
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.values import check_text
from swarmctl.model.keys.write import Write, check_quorum
from swarmctl.model.limits import BATCH_WRITES
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.queries import KEYS_PER_PAGE


@frozen
class Deleted:
    deleted: int
    """How many keys."""
    committed: bool
    """False if any of the deletes is still pending."""


def delete_prefix(client: Agent, prefix: str, w: QuorumSize | None, r: QuorumSize | None) -> Plan[Deleted]:
    check_text(prefix, "prefix")  # an empty one is far more often an unset variable than a wish to delete everything
    options = Write("delete", prefix, w if w is None else check_quorum(w))[2:]
    count, committed = 0, True
    after: str | None = ""
    while after is not None:
        deletes: list[Write] = []
        # In a long batch, the peers store some deletes while the replica makes the next. Other kinds may be slow.
        while after is not None and len(deletes) + KEYS_PER_PAGE <= BATCH_WRITES:
            listed, after = yield from key_page(prefix, after, KEYS_PER_PAGE, r, False)
            deletes += [tuple.__new__(Write, ("delete", key, *options)) for key in listed]
            if set(listed.values()) != {"register"}:
                break
        outcomes, refusal = yield from send_batch(client, deletes)
        if refusal:
            raise type(refusal)(f"{count + len(outcomes):,} keys were deleted, and the rest may not be. {refusal}")
        count, committed = count + len(outcomes), committed and all(each.committed for each in outcomes)
    return Deleted(count, committed)
