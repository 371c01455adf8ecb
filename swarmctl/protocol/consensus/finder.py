"""Finding who proposes, by a *quorum check*: asking a majority of the deciders what they have promised.

- If a proposer is ready, and a majority has promised no more than its ballot, no later ballot had a majority when the
  check began. So that proposer knows every batch decided by then, and may refuse a write with no round of its own.
- Each decider also says which dots it holds of the command's keys. The proposer gets those first, so it sees every
  plain write that a majority had acknowledged.
- Commands that come together share one check, and so do those that come while one is under way: they wait a moment
  for it to end, and then make the next. None can use a check that began before it came.
- If a majority votes and nobody proposes, one of them is asked to take over. Nothing else starts an election, so an
  idle swarm sends no heartbeats for consensus, and a replica that is cut off can't depose anybody.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from functools import partial, reduce
from typing import NamedTuple

from swarmctl.model.errors import Unavailable
from swarmctl.model.slots.clock import Clock, covers, join
from swarmctl.protocol.consensus.acceptor import Acceptor, majority_of, two_are_a_majority
from swarmctl.protocol.consensus.proposer import Proposer
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.timing import RoundTrip
from swarmctl.protocol.wire.consensus import (
    Ballot,
    QuorumCheck,
    QuorumCheckReply,
    TakeOver,
    Voter,
)

_ASK_ALL_AFTER = 0.1
_PROPOSER_IS_GONE_AFTER = 1.0
_MINORITY_AFTER = 2.0
"""With no majority answering for this long, this replica is taken to be on the smaller side."""
_WAIT_WHILE_STARTING = 15.0
_ANSWER_WITHIN = 10.0
_WAIT_FOR_CHECK = 0.002
"""A check that takes longer is waiting for the network, and then another beside it costs little."""
_MOST_SHARING = 200

Keys = str | tuple[str, ...] | None


class NoMajority(Unavailable):
    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(f"{reason} Nothing was written. {advice}")
        self.reason = reason
        """For a caller that can't say that nothing was written, since it has sent its command before."""


class Route(NamedTuple):
    ballot: Ballot
    dots: dict[str, Clock]
    """By replica, the writes that the proposer must get first."""


_Routes = dict[tuple[str, ...], Route]
"""By a command's keys. Each waits for the writes to its own, and so is not held up by another's."""


class _SharedCheck(NamedTuple):
    keys: dict[tuple[str, ...], None]
    routes: Promise[_Routes]


class ProposerFinder:
    def __init__(self, env: Environment, membership: Membership, acceptor: Acceptor, proposer: Proposer) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._membership = membership
        self._acceptor = acceptor
        self._proposer = proposer
        self._round_trip = RoundTrip()
        self._dot_reporters: dict[str, Callable[[], Clock]] = {}
        self._next: _SharedCheck | None = None
        self._latest: Promise[_Routes] | None = None
        self._latest_began = 0.0
        self._free: Promise[None] | None = None
        self.last_proposer = ""
        env.network.serve(QuorumCheck, lambda _, it: QuorumCheckReply(self.voter(), list(map(self.dots_of, it.keys))))

    def note_proposer(self, name: str) -> None:
        self.last_proposer = name

    def report_dots(self, name: str, dots: Callable[[], Clock]) -> None:
        self._dot_reporters[name] = dots

    def voter(self) -> Voter | None:
        env, acceptor = self._env, self._acceptor
        if not acceptor.votes:
            return None
        return Voter(env.config.epoch, env.store.state.promised, self._proposer.term is not None, acceptor.undecided)

    @property
    def majority(self) -> int:
        return majority_of(len(self._env.config.deciders))

    async def find(self, key: Keys) -> Route:
        if (check := self._next) is None or len(check.keys) >= _MOST_SHARING:
            check = self._next = _SharedCheck({}, self._scheduler.promise())
            self.before_next_check(lambda: self._scheduler.soon(partial(self._begin, check)))
        check.keys[keys := _as_tuple(key)] = None
        return (await check.routes)[keys]

    def route_again(self, ballot: Ballot, key: Keys) -> Route | None:
        """With no quorum check, for a command that needs to see only this replica's writes."""
        is_there = ballot.proposer == self._env.name or self._membership.is_responsive(ballot.proposer)
        return Route(ballot, {self._env.name: self.dots_of(key)}) if is_there else None

    def route_by_own_vote(self, key: Keys) -> Route | None:
        """Of three deciders, this one and the proposer are a majority, and so the command is its own quorum check.

        We have promised nothing later than its ballot, and send our dots. The proposer refuses it if it has moved on.
        It is only for a command that `is_harmless_unseen`, since nothing shows beforehand that the proposer can hear.
        """
        config, ballot = self._env.config, self._env.store.state.promised
        if not self._acceptor.votes or not two_are_a_majority(config.deciders) or ballot.epoch != config.epoch:
            return None
        return None if ballot.proposer == self._env.name else self.route_again(ballot, key)

    def before_next_check(self, action: Callable[[], object]) -> None:
        """Call `action` at the last moment at which a `find` still joins the next check."""
        if self._free is None or self._free.done:
            latest, left = self._latest, self._latest_began + _WAIT_FOR_CHECK - self._scheduler.now
            if latest is None or latest.done or left <= 0:
                self._scheduler.soon(action)
                return
            self._free = self._scheduler.first([latest], left)
        self._free.then(lambda _: action())

    def _begin(self, check: _SharedCheck) -> None:
        self._next = None if self._next is check else self._next
        self._latest, self._latest_began = check.routes, self._scheduler.now
        self._scheduler.spawn(self._check(list(check.keys))).then(check.routes.follow)

    async def _check(self, keys: Sequence[tuple[str, ...]]) -> _Routes:
        replies = await self.until_enough(
            lambda name: self.check_quorum(name, keys),
            lambda voters: self.proposer_among(voters) is not None,
            self._elect,
        )
        ballot = self.proposer_among(self._voters_in(replies))
        assert ballot
        dots = {name: reply.dots for name, reply in replies.items() if reply.voter}
        dots[self._env.name] = list(map(self.dots_of, keys))  # an agent's own writes count too, however few hold them
        return {
            wanted: Route(ballot, {name: each[number] for name, each in dots.items() if not covers(held, each[number])})
            for number, (wanted, held) in enumerate(zip(keys, dots[ballot.proposer], strict=True))
        }

    async def until_enough(
        self,
        ask: Callable[[str], Promise[QuorumCheckReply]],
        is_enough: Callable[[dict[str, Voter]], bool],
        help_out: Callable[[dict[str, Voter]], Coroutine[Promise[object], None, bool]],
    ) -> dict[str, QuorumCheckReply]:
        """Ask the deciders until their answers are enough, or `help_out` has done what was wanted in another way."""
        scheduler = self._scheduler
        began = majority_at = scheduler.now
        while True:
            due = scheduler.now + self.patience(_ASK_ALL_AFTER) + self.patience(_PROPOSER_IS_GONE_AFTER)
            replies = await self._ask_deciders(ask, is_enough)
            majority_at += max(0.0, scheduler.now - due)  # this process stalled, which is not the others' silence
            voters = self._voters_in(replies)
            if is_enough(voters):
                return replies
            if len(replies) >= self.majority:
                majority_at = scheduler.now
            if len(voters) >= self.majority and await help_out(voters):
                return replies
            names = self._env.config.deciders
            may_answer = [name for name in names if self._membership.state(name) != "dead"]
            if len(may_answer) < self.majority or scheduler.now - majority_at >= self.patience(_MINORITY_AFTER):
                raise NoMajority(
                    f"{self._env.name} reaches {len(replies)} of the {len(names)} deciders, and this needs a majority.",
                    "`swarmctl status` shows which are away; plain writes work without them.",
                )
            if scheduler.now - began >= _WAIT_WHILE_STARTING:
                raise NoMajority(
                    f"Of the {len(names)} deciders {len(voters)} vote, and no majority of them is in step.",
                    "`swarmctl status` says why.",
                )
            await scheduler.sleep(self._env.random.uniform(0, _ASK_ALL_AFTER) if len(voters) < self.majority else 0.002)

    async def _ask_deciders(
        self, ask: Callable[[str], Promise[QuorumCheckReply]], is_enough: Callable[[dict[str, Voter]], bool]
    ) -> dict[str, QuorumCheckReply]:
        """Ask the last proposer and the nearest others, and the rest only if that will not do."""
        env, membership = self._env, self._membership
        names = sorted(
            env.config.deciders,
            key=lambda name: (
                not membership.is_responsive(name),
                name not in (env.name, self.last_proposer),
                env.server_of(name) != env.server,
            ),
        )
        asked: dict[str, Promise[QuorumCheckReply]] = {}

        def replies() -> dict[str, QuorumCheckReply]:
            return {name: answer.value for name, answer in asked.items() if answer.succeeded}

        def is_over() -> bool:
            voters = self._voters_in(replies())
            if is_enough(voters):
                return True
            # With a majority in, only a live proposer's answer is worth waiting for.
            last = max([each.promised for each in voters.values()], default=Ballot()).proposer
            is_awaited = last not in voters and last in names and membership.is_responsive(last)
            return len(voters) >= self.majority and len(asked) == len(names) and not is_awaited

        waves = ((names[: self.majority], _ASK_ALL_AFTER), (names[self.majority :], _PROPOSER_IS_GONE_AFTER))
        for wave, seconds in waves:
            asked.update({name: ask(name) for name in wave})
            if await self._scheduler.until(is_over, asked.values(), self.patience(seconds)):
                break
        return replies()

    def patience(self, at_least: float) -> float:
        return self._round_trip.patience(at_least)

    def check_quorum(self, name: str, keys: Sequence[tuple[str, ...]]) -> Promise[QuorumCheckReply]:
        asked_at = self._scheduler.now
        answer = self._env.network.ask(name, QuorumCheck(keys), _ANSWER_WITHIN)
        if name != self._env.name:
            answer.then(
                lambda _: self._round_trip.note(name, self._scheduler.now - asked_at) if answer.succeeded else None
            )
        return answer

    def _voters_in(self, replies: dict[str, QuorumCheckReply]) -> dict[str, Voter]:
        epoch = self._env.config.epoch
        return {name: reply.voter for name, reply in replies.items() if reply.voter and reply.voter.epoch == epoch}

    def proposer_among(self, voters: dict[str, Voter]) -> Ballot | None:
        """A ballot whose proposer is ready, and beyond which no other can have had a majority when we began to ask."""
        ballot = max([each.promised for each in voters.values() if each.is_proposer], default=None)
        if ballot and sum(each.promised <= ballot for each in voters.values()) >= self.majority:
            return ballot
        return None

    async def _elect(self, voters: dict[str, Voter]) -> bool:
        """All who see the same deciders ask the same one, so that they don't outbid each other."""
        highest = max(each.promised for each in voters.values())
        name = next(name for name in (highest.proposer, *self._env.config.deciders) if name in voters)
        election = self._env.network.ask(name, TakeOver(highest), self.patience(_MINORITY_AFTER))
        await self._scheduler.first([election], self.patience(_MINORITY_AFTER))
        self.last_proposer = name
        if not election.succeeded:
            await self._scheduler.sleep(self._env.random.uniform(0, _ASK_ALL_AFTER))
        return False

    def dots_of(self, keys: Keys) -> Clock:
        if self._env.store.state.mending or not (keys := _as_tuple(keys)):
            return {}
        return reduce(join, map(self._dots_of_key, keys))

    def _dots_of_key(self, key: str) -> Clock:
        store, reporter = self._env.store, self._dot_reporters.get(key)
        dots = reporter() if reporter else key_view.dots_of(store, key)
        # A dot past a gap in our progress was never acknowledged from here, and no pull from here would bring it.
        return {actor: min(counter, store.progress.get(actor, 0)) for actor, counter in dots.items()}


def _as_tuple(keys: Keys) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else keys or ()
