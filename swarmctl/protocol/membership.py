"""Who is alive: SWIM, with Lifeguard's allowance for an observer that is itself slow.

Each replica has an incarnation number that only it raises, to refute a rumour. Of two rumours about a replica, the one
with the higher incarnation wins, then the graver. `dead` is never a rumour: it is a suspicion that has gone unrefuted
on this replica's own clock, so one slow replica can't declare anyone dead for the others.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Final

from swarmctl.model.encoding.packing import pack
from swarmctl.model.swarm.status import MemberState
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.wire.membership import Ping, PingFor, Rumour, View

ALIVE: Final = 0
SUSPECT: Final = 1
LEFT: Final = 2
_NEVER_SEEN = Rumour(0, SUSPECT)

PROBE_EVERY = 1.0
DIRECT_TIMEOUT = 0.7
PROBE_TIMEOUT = 2.0
"""With the second between probes, a silent replica is suspect after 3 s."""
SUSPICION = 7.0
"""And dead after 10 s."""
HELPERS = 3
MOST_SLOWNESS = 4
_DISTURBANCE_LINGERS = 2.0


class Membership:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._view: dict[str, Rumour] = {env.name: Rumour(1, ALIVE)}
        self._suspected_at: dict[str, float] = {}
        self._dead: set[str] = set()
        self._unlinked: set[str] = set()
        self._heard_at: dict[str, float] = {}
        self._probing: set[str] = set()
        self._to_probe: list[str] = []
        # Probed each second. With random probes alone, a replica often goes several seconds without one.
        self._successor: str | None = None
        self._slowness = 0
        self._last_tick = env.scheduler.now
        self._next_probe = env.scheduler.now + env.random.uniform(0, PROBE_EVERY)
        self._disturbed_until = 0.0
        self._server_is_lost = False
        self.version = 0
        """Rises whenever a state or a link changes, for those who cache what they derive from them."""
        self.digest = 0
        self.alive: list[str] = []
        """The peers, in the configuration's order."""
        self.rank = 0
        """How many of those come before this replica by name."""
        self.just_probed: str | None = None
        """The peer whose turn it was at this tick, if any."""
        env.network.listen(View, self._on_view)
        env.network.serve(Ping, lambda peer, ping: self.compare(peer, ping.view_digest))
        env.network.serve(PingFor, lambda _, ping: env.scheduler.spawn(self._ping_for(ping.target)))
        self.reconfigure()

    def state(self, name: str) -> str:
        return "dead" if name in self._dead else ("alive", "suspect", "left")[self._view[name].gravity]

    def states(self) -> list[MemberState]:
        return [MemberState(each.name, each.server, self.state(each.name)) for each in self._env.config.members]

    def is_responsive(self, name: str) -> bool:
        return name in self._view and self._view[name].gravity == ALIVE and name not in self._unlinked

    def may_answer(self, name: str) -> bool:
        """False for a peer that is not worth waiting for."""
        return name in self._view and name not in self._unlinked and self.state(name) in ("alive", "suspect")

    @property
    def disturbed(self) -> bool:
        """Whether a whole server is suspect or dead, or just was."""
        return self._server_is_lost or self._scheduler.now < self._disturbed_until

    def reconfigure(self) -> None:
        names = [self._env.name, *self._env.peers]
        self._view = {name: self._view.get(name, _NEVER_SEEN) for name in names}
        self._suspected_at = {
            name: self._suspected_at.get(name, self._scheduler.now)
            for name in names
            if self._view[name].gravity == SUSPECT
        }
        self._dead.intersection_update(names)
        self._changed()
        self._announce()

    def leave(self) -> None:
        self._view[self._env.name] = self._view[self._env.name]._replace(gravity=LEFT)
        self._announce()

    def heard_from(self, peer: str) -> None:
        self._heard_at[peer] = self._scheduler.now
        if peer in self._unlinked:
            self._unlinked.remove(peer)
            self.version += 1

    def link_down(self, peer: str) -> None:
        if peer not in self._unlinked:
            self._unlinked.add(peer)
            self.version += 1
            self._scheduler.later(PROBE_EVERY, lambda: self._start_probe(peer) if peer in self._unlinked else None)

    def compare(self, peer: str, digest: int) -> None:
        if digest != self.digest:
            self._env.network.send((peer,), View(dict(self._view), True))

    def tick(self) -> None:
        now = self._scheduler.now
        stalled, self._last_tick = now - self._last_tick, now
        if stalled > PROBE_EVERY:
            # This process was not running, so the silence says nothing about the others.
            self._slow_down()
            self._heard_at = dict.fromkeys(self._view, now)
            self._suspected_at = {name: at + stalled for name, at in self._suspected_at.items()}
        patience = SUSPICION + 2 * self._slowness
        if died := [name for name, at in self._suspected_at.items() if now - at >= patience and name not in self._dead]:
            self._dead.update(died)
            self._env.report(f"dead: {', '.join(died)}")
            self._changed()
        self.just_probed = None
        if now >= self._next_probe:
            self._next_probe = max(self._next_probe + PROBE_EVERY, now)
            if not self._to_probe:
                self._to_probe = self._env.peers
                self._env.random.shuffle(self._to_probe)
            if self._to_probe:
                self.just_probed = self._to_probe.pop()
                self._start_probe(self.just_probed)
            if self._successor:
                self._start_probe(self._successor)

    def _announce(self) -> None:
        own = self._env.name
        self._env.network.send(self._env.peers, View({own: self._view[own]}, True))

    def _start_probe(self, peer: str) -> None:
        if peer in self._view and peer not in self._probing:
            self._probing.add(peer)
            self._scheduler.spawn(self._probe(peer)).then(lambda _: self._probing.remove(peer))

    async def _probe(self, peer: str) -> None:
        scheduler, network = self._scheduler, self._env.network
        started, rumour, stretch = scheduler.now, self._view[peer], 1 + self._slowness / 2
        deadline = started + PROBE_TIMEOUT * stretch
        direct = network.ask(peer, Ping(self.digest), PROBE_TIMEOUT * stretch)
        if rumour.gravity != ALIVE:
            return  # the ping alone makes it refute, if it is back
        await scheduler.first([direct], DIRECT_TIMEOUT * stretch)
        if direct.succeeded:
            self._slowness = max(0, self._slowness - 1)
            return
        candidates = [name for name in self.alive if name != peer and name not in self._unlinked]
        indirect: list[Promise[bool]] = [
            network.ask(helper, PingFor(peer), deadline - scheduler.now)
            for helper in self._env.random.sample(candidates, min(HELPERS, len(candidates)))
        ]
        await scheduler.sleep(deadline - scheduler.now)
        if any(each.succeeded and each.value for each in indirect) or self._heard_at.get(peer, started) > started:
            return
        if len(indirect) > 1 and not any(each.succeeded for each in indirect):
            self._slow_down()  # not even a "no" came back, so the fault may be ours
        if self._view.get(peer) == rumour:
            self._suspect(peer)

    async def _ping_for(self, target: str) -> bool:
        if target not in self._view:
            return False
        ping = self._env.network.ask(target, Ping(self.digest), DIRECT_TIMEOUT)
        await self._scheduler.first([ping], DIRECT_TIMEOUT)
        return ping.succeeded

    def _suspect(self, peer: str) -> None:
        rumour = {peer: self._view[peer]._replace(gravity=SUSPECT)}
        self._learn(rumour)
        self._env.network.send((peer,), View(rumour, True))
        # Servers fail whole, and probing in turn would take long to find that out.
        mates = [name for name in self.alive if self._env.server_of(name) == self._env.server_of(peer)]
        for mate in self._env.random.sample(mates, min(HELPERS, len(mates))):
            self._start_probe(mate)

    def _slow_down(self) -> None:
        self._slowness = min(MOST_SLOWNESS, self._slowness + 1)

    def _on_view(self, peer: str, view: View) -> None:
        own, rumours, wants_reply = self._env.name, view.rumours, view.wants_reply
        self._learn(rumours)
        news = {name: mine for name, theirs in rumours.items() if (mine := self._view.get(name, theirs)) > theirs}
        if wants_reply and own not in rumours:
            news[own] = self._view[own]
        # A refutation is always worth sending.
        if news and (wants_reply or own in news):
            self._env.network.send((peer,), View(news, False))

    def _learn(self, rumours: Mapping[str, Rumour]) -> None:
        changed = False
        for name, (incarnation, gravity) in rumours.items():
            if name not in self._view or (incarnation, gravity) <= self._view[name]:
                continue
            changed = True
            if name == self._env.name:
                self._view[name] = Rumour(incarnation + 1, self._view[name].gravity)
                continue
            if name in self._dead and gravity == ALIVE:
                self._env.report(f"alive again: {name}")
            self._view[name] = Rumour(incarnation, gravity)
            if gravity != SUSPECT:
                self._dead.discard(name)
                self._suspected_at.pop(name, None)
            elif name not in self._dead:
                self._suspected_at[name] = self._scheduler.now
        if changed:
            self._changed()

    def _changed(self) -> None:
        self.version += 1
        self.digest = zlib.crc32(pack(sorted(self._view.items())))
        own = self._env.name
        self.alive = [name for name, rumour in self._view.items() if rumour.gravity == ALIVE and name != own]
        self.rank = sum(name < own for name in self.alive)
        self._successor = min(self.alive, key=lambda name: (name < own, name), default=None)
        if self._server_is_lost:
            self._disturbed_until = self._scheduler.now + _DISTURBANCE_LINGERS
        missing = {name for name in self._suspected_at if self._view[name] != _NEVER_SEEN} | self._dead
        self._server_is_lost = bool(missing) and any(
            all(member.name in missing for member in members) for members in self._env.config.by_server.values()
        )
