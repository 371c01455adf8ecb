"""Leases at the proposer. A lease is a conditional write to its key's lease slot, with an expiry."""

from __future__ import annotations

from functools import partial
from itertools import islice
from typing import NamedTuple

from swarmctl.model import kinds
from swarmctl.model.bookkeeping import Grant, grants_in
from swarmctl.model.clock import Clock, replica_of
from swarmctl.model.errors import LeaseLost
from swarmctl.model.packing import pack
from swarmctl.model.slot import Record
from swarmctl.model.status import Claimed
from swarmctl.protocol.consensus.deciders import Deciders
from swarmctl.protocol.consensus.proposer import Proposer, Term
from swarmctl.protocol.operations.turns import Turns
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.storage import Storage
from swarmctl.protocol.runtime.timing import Recent
from swarmctl.protocol.wire.messages import EndLease, Lease, RenewLease, RevokeLease, TakeLease

_LOOK_AGAIN_AFTER = 1.0
_SWEEP_EVERY = 60.0
_SWEPT_AT_ONCE = 200


def last_grant(store: Storage, key: str, era: int) -> Grant | None:
    slot = store.get(key, kinds.LEASE)
    if not slot.live:
        return None
    grant = max(grants_in(slot), key=lambda each: (each.token, each.released, each.renewed_at))
    replicas = grant.replicas or tuple(replica_of(version.actor) for version in slot.live)
    return grant.on_clock(era)._replace(replicas=replicas)


def claimed(key: str, grant: Grant | None, clock: float) -> Claimed | None:
    if grant is None or not (remaining := grant.remaining(clock)):
        return None
    return Claimed(key, grant.holder, grant.token, max(0.0, clock - grant.granted_at), remaining, grant.revoked)


class _Desk(NamedTuple):
    """What lasts as long as a term."""

    term: Term
    turns: Turns
    waiting: dict[bytes, Promise[Grant | None]]
    """By claim."""
    released: dict[str, Promise[None]]
    """By key, for the first in its line."""
    over: Recent[bytes, bool]
    """Claims that were refused or ended. A late copy of one must not be granted, to nobody."""


class Grants:
    def __init__(self, env: Environment, proposer: Proposer, deciders: Deciders) -> None:
        self._scheduler = env.scheduler
        self._proposer = proposer
        self._draft = proposer.drafting.store
        self._store = env.store
        self._desk: _Desk | None = None
        self._sweep_at, self._swept_to = env.scheduler.now + _SWEEP_EVERY, ""
        deciders.serve(TakeLease, self._on_take)
        deciders.serve(RenewLease, self._on_renew)
        deciders.serve(EndLease, self._on_end)
        deciders.serve(RevokeLease, self._on_revoke)

    def tick(self) -> None:
        if self._desk:
            self._desk.over.tick()
        if (term := self._proposer.term) and self._scheduler.now >= self._sweep_at:
            keys = list(islice(self._store.leased_keys(self._swept_to), _SWEPT_AT_ONCE))
            self._swept_to = keys[-1] + "\0" if len(keys) == _SWEPT_AT_ONCE else ""
            self._sweep_at = self._scheduler.now + (0.0 if self._swept_to else _SWEEP_EVERY)
            for key in keys:
                self._proposer.submit(term, partial(self._release_if_over, term, key))

    def _release_if_over(self, term: Term, key: str) -> None:
        """A lease whose holder died would else be kept for ever."""
        if (last := last_grant(self._draft, key, term.era)) and not last.released and not last.remaining(term.clock):
            self._write(key, last._replace(released=True))

    def _desk_for(self, term: Term) -> _Desk:
        if self._desk is None or self._desk.term is not term:
            self._desk = _Desk(term, Turns(self._scheduler, term.ended), {}, {}, Recent())
        return self._desk

    async def _on_take(self, term: Term, replica: str, take: TakeLease, _: dict[str, Clock]) -> Lease | None:
        desk, arrived = self._desk_for(term), term.clock
        if (waiting := desk.waiting.get(take.claim)) is None:
            waiting = desk.waiting[take.claim] = self._scheduler.spawn(self._wait_for(desk, replica, take))
            waiting.then(lambda _: desk.waiting.pop(take.claim))
        last = last_grant(self._store, take.key, term.era)
        was_held = bool(last and last.id != take.claim and last.remaining(arrived))
        grant = await waiting
        return grant and Lease(
            grant.token, grant.renewed_at + grant.ttl - arrived, grant.replicas, self._record(take.key), was_held
        )

    async def _wait_for(self, desk: _Desk, replica: str, take: TakeLease) -> Grant | None:
        term, scheduler, deadline = desk.term, self._scheduler, self._scheduler.now + take.wait
        grant = partial(self._proposer.submit, term, partial(self._grant, desk, replica, take), is_urgent=True)
        # Before it joins the line, for it may be a resend whose lease the others there are waiting for.
        held, has_turn = await grant(), False
        try:
            while held and held.id != take.claim and scheduler.now < deadline:
                if not has_turn:
                    has_turn = await desk.turns.take(take.key, take.claim, deadline - scheduler.now)
                else:
                    pause = min(deadline - scheduler.now, held.remaining(term.clock), _LOOK_AGAIN_AFTER)
                    await scheduler.first([desk.released[take.key]], pause + 1e-4)
                if has_turn:
                    desk.released[take.key] = scheduler.promise()
                held = await grant()
        finally:
            if has_turn:
                desk.released.pop(take.key, None)
                desk.turns.pass_on(take.key)
        if held and held.id == take.claim:
            return held
        desk.over.put(take.claim, True)
        return None

    def _grant(self, desk: _Desk, replica: str, take: TakeLease) -> Grant | None:
        """The lease that runs now, whoever's it is. None if this claim is over."""
        term, last = desk.term, last_grant(self._draft, take.key, desk.term.era)
        if last and (last.id, last.holder) == (take.claim, take.agent):
            return (
                None if last.released or last.revoked else self._write(take.key, last._replace(renewed_at=term.clock))
            )
        if desk.over.get(take.claim):
            return None
        if last and last.remaining(term.clock):
            return last if last.id != take.claim else None
        term.token = max(term.token, last.token if last else 0) + 1
        # Its own replica comes last. Those before it stay until it is known to have got their writes.
        replicas = (*[name for name in (last.replicas if last else ()) if name != replica], replica)
        times = (term.era, term.clock, term.clock)
        return self._write(
            take.key, Grant(term.token, take.claim, take.agent, take.ttl, False, *times, False, replicas)
        )

    async def _on_renew(self, term: Term, replica: str, renew: RenewLease, _: dict[str, Clock]) -> Record | None:
        def run() -> None:
            last = last_grant(self._draft, renew.key, term.era)
            if not last or (last.id, last.holder) != (renew.claim, renew.agent) or last.released:
                raise LeaseLost(
                    f"The lease on {renew.key!r} has passed to another holder. Stop the work that it guarded."
                )
            if last.revoked:
                raise LeaseLost(
                    f"The operator has taken the lease on {renew.key!r} away. Stop the work that it guarded."
                )
            # Never shorter, for the holder may go by an earlier renewal.
            ttl = max(renew.ttl, last.ttl)
            self._write(renew.key, last._replace(ttl=ttl, renewed_at=term.clock, replicas=_with(last, replica)))

        await self._proposer.submit(term, run, is_urgent=True)
        return self._record(renew.key)

    async def _on_end(self, term: Term, replica: str, end: EndLease, _: dict[str, Clock]) -> Record | None:
        desk = self._desk_for(term)

        def run() -> None:
            desk.over.put(end.claim, True)
            last = last_grant(self._draft, end.key, term.era)
            if last and (last.id, last.holder) == (end.claim, end.agent) and not last.released:
                replicas = _with(last, replica) if end.was_used else last.replicas
                self._write(end.key, last._replace(released=True, replicas=replicas))

        await self._proposer.submit(term, run, is_urgent=True)
        if released := desk.released.get(end.key):
            released.resolve(None)
        return self._record(end.key)

    async def _on_revoke(self, term: Term, _: str, revoke: RevokeLease, __: dict[str, Clock]) -> Claimed | None:
        def run() -> Claimed | None:
            last = last_grant(self._draft, revoke.key, term.era)
            if last is None or not last.remaining(term.clock):
                return None
            return claimed(revoke.key, self._write(revoke.key, last._replace(revoked=True)), term.clock)

        return await self._proposer.submit(term, run, is_urgent=True)

    def _record(self, key: str) -> Record | None:
        """For the holder's replica, so that its reads show the lease at once."""
        slot = self._store.get(key, kinds.LEASE)
        return Record(key, kinds.LEASE, slot) if slot.versions else None

    def _write(self, key: str, grant: Grant) -> Grant:
        self._proposer.author.write(key, kinds.LEASE, self._draft.get(key, kinds.LEASE), pack(grant), grant.holder)
        return grant


def _with(grant: Grant, replica: str) -> tuple[str, ...]:
    """A holder that uses its lease has the earlier holders' writes. It may have moved to another replica since."""
    return tuple(dict.fromkeys((grant.replicas[-1], replica)))
