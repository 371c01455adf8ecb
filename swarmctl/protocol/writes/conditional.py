"""Conditional writes at the agent's own replica: have the deciders rule, and store what they answer."""

from __future__ import annotations

from contextlib import suppress

from swarmctl.model.errors import Unavailable
from swarmctl.model.keys.write import Write
from swarmctl.protocol.consensus.client import ConsensusClient, Route
from swarmctl.protocol.forgetting.clearing import Clearing
from swarmctl.protocol.keyspace.merge import Merger
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.storage import DedupRecord
from swarmctl.protocol.runtime.timing import Recent
from swarmctl.protocol.wire.conditional import Ruling, WriteIf
from swarmctl.protocol.wire.durability import Durability


class Conditional:
    def __init__(
        self, env: Environment, merger: Merger, clearing: Clearing, quorum: WriteQuorum, deciders: ConsensusClient
    ) -> None:
        self._env = env
        self._merger = merger
        self._clearing = clearing
        self._quorum = quorum
        self._deciders = deciders
        self._turns: Recent[bytes, Route | None] = Recent()

    def tick(self) -> None:
        self._turns.tick()

    async def rule(self, command: WriteIf, *, was_sent: bool) -> Ruling:
        """`was_sent` if an earlier life of this replica may have sent it.

        If the ruling's `records` are None, this store could not be brought up to date with the proposer's.
        """
        env, turn = self._env, command.turn or b""
        # An attempt in its turn need not look again: the first saw all that was written before the `update` began.
        found = None if was_sent else self._turns.get(turn)
        if found:
            self._turns.put(turn, None)
        ruling, sent = await self._deciders.decide(command, command.write.key, route=found, is_in_doubt=was_sent)
        if ruling.outcome:
            env.counters["writes"] += not ruling.outcome.repeated
        elif ruling.verdict != "sharded":
            env.counters["retries"] += 1
        if turn and ruling.verdict == "refused-with-turn":
            self._turns.put(turn, sent.route._replace(dots={}))
        if ruling.records is None:
            with suppress(Unavailable):  # gossip will bring it
                await self._deciders.catch_up_with(sent.route)
                ruling = ruling._replace(records=())
        elif ruling.records and not env.store.error:
            self._merger.take(ruling.records)
        if ruling.outcome and not env.store.error:
            env.store.remember(
                command.name, DedupRecord(command.sequence, ruling.outcome.actor, ruling.outcome.counter)
            )
            self._deciders.note_stored(command.name, command.sequence)
            if not env.store.can_read_at_once(command.write.key):  # or else its span came first, and is on the disk
                env.outbox.require(Durability.EVERYTHING)
        if ruling.outcome and self._clearing.is_due(command.write.key):
            await self._erase_cleared(command.write)
        return ruling

    async def _erase_cleared(self, write: Write) -> None:
        """Reads show a large delete at once, and listings only when its tombstones are in. So the receipt waits."""
        env = self._env
        await self._clearing.finish(write.key)
        if last := env.store.progress.get(actor := env.store.state.actor or "", 0):
            await self._quorum.confirm(actor, last, env.config.copies_possible(write.w))

    async def catch_up(self) -> None:
        with suppress(Unavailable):
            await self._deciders.read()
