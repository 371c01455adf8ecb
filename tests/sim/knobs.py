"""Sizes and periods, shrunk so that a few seconds and a hundred writes reach what takes hours and millions."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from swarmctl.api import hot_keys
from swarmctl.model import limits
from swarmctl.model.keys import context
from swarmctl.model.slots import digests, retirement
from swarmctl.protocol import routing
from swarmctl.protocol.consensus import proposer, recovery
from swarmctl.protocol.decided.queues import backlog, mending, puts, upkeep
from swarmctl.protocol.decided.queues import replica as queue_replica
from swarmctl.protocol.decided.transactions import proposer as transaction_proposer
from swarmctl.protocol.forgetting import collection, expiry, purge, rounds
from swarmctl.protocol.keyspace import deletes, key_view, pruning
from swarmctl.protocol.replication import pacing, pull, push, quorum, sync_state
from swarmctl.protocol.rollups import rollups
from swarmctl.protocol.writes import blind
from swarmctl.replica.storage import presence, slot_queries, store

KNOBS = {
    "small pages": [(key_view, "PAGE_BYTES", 200), (pull, "PAGE_BYTES", 200), (push, "PAGES_IN_A_SPAN", 1)],
    "small steps": [
        (backlog, "AT_ONCE", 3),
        (backlog, "_SEARCHED_AT_ONCE", 2),
        (upkeep, "_AT_ONCE", 2),
        (puts, "_PUT_AT_ONCE", 2),
        (mending, "MENDED_AT_ONCE", 5),
        (queue_replica, "_LISTED_AT_ONCE", 5),
        (deletes, "_ITEMS_AT_ONCE", 2),
        (key_view, "FEW_MEMBERS", 4),
        (rollups, "_ENTRIES_AT_ONCE", 2),
        (pruning, "_ENTRIES_AT_ONCE", 2),
        (routing, "_WRITES_AT_ONCE", 2),
        (quorum, "_MOST_RUNS", 2),
        (collection, "_SLOTS_AT_ONCE", 2),
        (collection, "_SLOTS_AT_ONCE_WHEN_LATE", 20),
        (collection, "_BULK_WRITES", 1),
        (collection, "_LATE_AFTER", 2.0),
        (purge, "_SLOTS_AT_ONCE", 2),
        (store, "_STEP_WORK", 20),
        (pacing, "_MOST_AHEAD", 16),
    ],
    "small cache": [
        (store, "CACHE_BYTES", 3000),
        (store, "INDEX_AFTER_BYTES", 3000),
        (store, "_MOST_JOURNALLED", 3),
        (presence, "FEWEST_BITS", 64),
        (presence, "ROWS_PER_TICK", 3),
        (slot_queries, "_FEWEST_NEIGHBOURS", 1),
    ],
    # A block goes straight into the tables too.
    "early indexing": [(store, "INDEX_AFTER_SECONDS", 0.5), (blind, "_FEWEST_IN_BLOCK", 1)],
    "small ranges": [(digests, "RANGE_BITS", 3)],
    "few siblings": [(limits, "SIBLINGS", 3)],
    "short votes": [(recovery, "VOTE_LIFETIME", 1.5), (proposer, "VOTE_LIFETIME", 1.5)],
    "small batches": [(proposer, "_BATCH_JOBS", 1)],
    "eager guesses": [(transaction_proposer, "_LONG_LINE", 1), (hot_keys, "_HOT_FOR", 5.0)],
    "short acknowledgements": [(sync_state, "ACK_LIFETIME", 1.5), (quorum, "ACK_LIFETIME", 1.5)],
    "summed-up contexts": [(context, "MOST_LISTED", 0), (context, "MOST_LISTED_IF_SHARDED", 8)],
    "eager collection": [(rounds, "COLLECT_EVERY", 0.05), (rounds, "_TIMEOUT", 0.5), (expiry, "GRACE", 0.5)],
    "eager retirement": [(retirement, "WORTH_NAMING", 1)],
    "short waits for pages": [(pull, "PAGE_TIMEOUT", 1.0)],
}


@contextmanager
def turned(*names):
    with ExitStack() as stack:
        for name in names:
            for module, constant, value in KNOBS[name]:
                stack.enter_context(patch.object(module, constant, value))
        yield
