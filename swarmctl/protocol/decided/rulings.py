"""Conditional writes at the proposer: each is judged once, in its turn, on all that a majority holds of its key."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from swarmctl.model import limits
from swarmctl.model.errors import Conflict, SwarmError, Unavailable
from swarmctl.model.keys.write import Write
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Record, Slot
from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.consensus.proposer import Proposer, Term
from swarmctl.protocol.decided.turns import Turns
from swarmctl.protocol.forgetting.clearing import Clearing
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.timing import Recent
from swarmctl.protocol.wire.conditional import Preview, Ruling, WriteIf
from swarmctl.protocol.wire.consensus import Applied
from swarmctl.protocol.writes import large_keys
from swarmctl.protocol.writes.edits import Edits, becomes_plain
from swarmctl.protocol.writes.large_keys import Findings

_SHORTEST_TURN, _LONGEST_TURN = 0.1, 2.0


class _Desk(NamedTuple):
    """What lasts as long as a term."""

    term: Term
    id: int
    turns: Turns
    rulings: Recent[tuple[bytes, int], Promise[Ruling]]
    """By ticket, so that a request that comes twice is judged once."""
    made: Recent[bytes, Applied]
    """The term's own list loses a write as soon as its replica has the answer, and a late copy may yet come."""
    refused: Recent[Hashable, float]
    locks: dict[str, Promise[None]]
    """By key, for as long as a write is looking at all of it. See `large_keys.py`."""


class _NotNow(SwarmError):
    """The write's key is locked, or is so large that the write must lock it."""


class _Turn(NamedTuple):
    place: Hashable
    who: Hashable
    is_held: bool
    """If not, its patience ran out, and it is judged out of turn."""
    kept_for: float
    """How many seconds it stays the writer's after a refusal."""


class Rulings:
    def __init__(
        self,
        env: Environment,
        membership: Membership,
        quorum: WriteQuorum,
        clearing: Clearing,
        proposer: Proposer,
        deciders: ConsensusClient,
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._deciders = deciders
        self._quorum = quorum
        self._clearing = clearing
        self._proposer = proposer
        self._edits = Edits(proposer.drafting, proposer.author, membership)
        self._desk: _Desk | None = None
        deciders.serve(WriteIf, self._on_write)

    def tick(self) -> None:
        if (desk := self._desk) and desk.term.ended.done:
            self._desk = None
        elif desk:
            for recent in (desk.rulings, desk.made, desk.refused):
                recent.tick()
            expiry, made = desk.term.clock - limits.OP_ID_SECONDS, desk.term.applied
            for name in [name for name, each in made.items() if each.clock < expiry]:
                del made[name]

    async def _on_write(self, term: Term, _: str, command: WriteIf, dots: dict[str, Clock]) -> Ruling:
        if self._desk is None or self._desk.term is not term:
            id, turns = self._env.random.getrandbits(62), Turns(self._scheduler, term.ended)
            self._desk = _Desk(term, id, turns, Recent(), Recent(), Recent(), {})
        desk, ticket = self._desk, command.ticket[:2]
        ruling = desk.rulings.get(ticket) or self._scheduler.spawn(self._rule(desk, command, dots))
        desk.rulings.put(ticket, ruling)
        ruled = await ruling
        if ruled.preview:  # it holds a whole value, and a late copy of the request can do without
            ruling.value = ruled._replace(preview=None)
        return ruled._replace(records=() if ruled.preview else self._records_of(command.write.key))

    async def _rule(self, desk: _Desk, command: WriteIf, dots: dict[str, Clock]) -> Ruling:
        key, arrived = command.write.key, self._scheduler.now
        is_caught_up = await self._deciders.get_first(dots)
        while True:
            if lock := desk.locks.get(key):
                await lock
            elif self._clearing.is_due(key):
                await self._clearing.finish(key)
            else:
                with suppress(_NotNow):
                    return await self._rule_in_turn(desk, command, arrived, is_caught_up, None)
                if key not in desk.locks and large_keys.is_large(self._env.store, command.write, command.agent):
                    return await self._rule_locked(desk, command, arrived, is_caught_up)

    async def _rule_locked(self, desk: _Desk, command: WriteIf, arrived: float, is_caught_up: bool) -> Ruling:
        lock = desk.locks[command.write.key] = self._scheduler.promise()
        try:
            await self._proposer.submit(desk.term, lambda: None)  # so that all that was drafted is in the store
            findings = await large_keys.examine(self._env, command.write, command.agent)
            return await self._rule_in_turn(desk, command, arrived, is_caught_up, findings)
        finally:
            del desk.locks[command.write.key]
            lock.resolve(None)

    async def _rule_in_turn(
        self, desk: _Desk, command: WriteIf, arrived: float, is_caught_up: bool, findings: Findings | None
    ) -> Ruling:
        write = command.write
        turn = await self._take_turn(desk, command, arrived)
        waited = self._scheduler.now - arrived
        early: Promise[Preview | None] = self._scheduler.promise()

        def judge() -> tuple[Applied, bool] | None:
            is_refused = False
            try:
                return self._make(desk, command, is_caught_up, waited, findings)
            except Conflict:
                is_refused = True
                if turn.kept_for and command.turn and (slot := self._undecided_register(write.key)):
                    early.resolve(Preview(desk.id, slot))
                raise
            finally:
                self._end_turn(desk, turn, is_refused=is_refused, has_preview=early.done)

        decided = self._proposer.submit(desk.term, judge)
        decided.then(lambda _: early.resolve(None))
        if preview := await early:
            return Ruling("refused-with-turn", None, None, preview)
        try:
            ruled = await decided
        except Conflict:
            return Ruling("refused-with-turn" if turn.kept_for else "refused", None, None)
        if ruled is None:
            return Ruling("sharded", None, None)
        made, is_new = ruled
        copies = self._env.config.copies_possible(write.w) if made.counter else 1
        outcome = await self._quorum.confirm(made.actor, made.counter, copies)
        return Ruling("made", outcome._replace(majority=True, repeated=not is_new and bool(write.op_id)), None)

    async def _take_turn(self, desk: _Desk, command: WriteIf, arrived: float) -> _Turn:
        place, who = self._place_of(command.write), command.turn or command.agent
        is_held = await desk.turns.take(place, who, command.patience)
        refused_at = desk.refused.get((place, who))
        away = command.write.seconds if refused_at is None else arrived - refused_at
        # A writer with `if_match` may never come back, so it is kept a turn only once it has shown that it does.
        comes_back = command.turn is not None or (refused_at is not None and away < _LONGEST_TURN)
        is_kept = is_held and comes_back and not command.write.if_absent
        return _Turn(place, who, is_held, min(_SHORTEST_TURN + 2 * max(0.0, away), _LONGEST_TURN) if is_kept else 0.0)

    def _end_turn(self, desk: _Desk, turn: _Turn, *, is_refused: bool, has_preview: bool) -> None:
        if is_refused:
            desk.refused.put((turn.place, turn.who), self._scheduler.now)
        if is_refused and turn.kept_for:
            desk.turns.keep(turn.place, turn.who, turn.kept_for)
            self._proposer.expect_more(desk.term, has_preview)
        elif turn.is_held:
            # Never the whole line in one batch: those who come back first would then get turns out of order.
            self._proposer.expect_more(desk.term, desk.turns.pass_on(turn.place) > self._proposer.draft.writes)

    def _make(
        self, desk: _Desk, command: WriteIf, is_caught_up: bool, waited: float, findings: Findings | None
    ) -> tuple[Applied, bool] | None:
        """Runs on the draft. Returns the write and whether it is new, or None if it is to be made as a plain one."""
        term, write, draft = desk.term, command.write, self._proposer.drafting.store
        if (
            made := term.applied.get(command.name) or desk.made.get(command.name)
        ) and made.sequence >= command.sequence:
            return made, False
        if not is_caught_up:
            raise Unavailable(
                f"{self._env.name} could not get the latest writes to {write.key!r}. Nothing was written."
            )
        if write.preview is not None and (write.preview != desk.id or not self._is_plain_register(write.key)):
            raise Conflict(f"What was read of {write.key!r} may never have been decided.")
        if becomes_plain(draft, write):
            return None
        if findings is None and (write.key in desk.locks or large_keys.is_large(draft, write, command.agent)):
            raise _NotNow
        self._edits.waited = waited
        for _ in self._edits.apply(write, command.agent, findings) or ():
            pass
        made = term.applied[command.name] = Applied(
            command.sequence, term.actor, draft.progress.get(term.actor, 0), term.clock
        )
        desk.made.put(command.name, made)
        return made, True

    def _undecided_register(self, key: str) -> Slot | None:
        """So that the next `update` in line can go on from it, and join the same batch."""
        return self._proposer.draft.written(key, kinds.REGISTER) if self._is_plain_register(key) else None

    def _is_plain_register(self, key: str) -> bool:
        return self._proposer.draft.tags(key) <= {kinds.REGISTER, kinds.LEASE}

    def _place_of(self, write: Write) -> Hashable:
        """The fields of a map each have a line of their own."""
        fields = write.change.fields if write.change else ()
        return (write.key, fields) if fields and key_view.kind_of(self._env.store, write.key) == "map" else write.key

    def _records_of(self, key: str) -> list[Record] | None:
        store = self._env.store
        tags = store.tags(key) - {kinds.LEASE}
        if not tags <= {kinds.MARKER, kinds.REGISTER}:
            return None
        return [Record(key, tag, store.get(key, tag)) for tag in sorted(tags)]
