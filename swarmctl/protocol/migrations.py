"""What the protocol must do with a store of an earlier release. Its tables are in `replica/storage/migration.py`."""

from __future__ import annotations

from swarmctl.protocol.runtime.storage import Storage


def take_over_format_1(store: Storage) -> None:
    """Format 1 had no deciders. Any replica might hold a lease, and tokens were counted for each key.

    The deciders' register so knows nothing of those, just as if they had lost it, and the same rules serve: a decider
    pulls from every live replica before it votes, and tokens go on from the time. Such a store has data and has never
    voted. A new one has never voted either, but is *lost* until it has recovered.
    """
    state = store.state
    if store.progress and not state.voting_epoch and state.memory != "lost":
        state.may_have_forgotten = True
