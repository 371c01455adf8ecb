"""Gets the present members running, from the wanted release: at once where nothing runs, else a server at a time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from swarmctl.fleet.observe.deployment import CONFIG_FILE, HOLD_FILE, ROSTER_FILE, config_in
from swarmctl.fleet.plan.builder import PlanBuilder
from swarmctl.fleet.plan.deciders import note_outage
from swarmctl.fleet.plan.steps import Rollout, ServerActions, Undrain, Wave
from swarmctl.fleet.plan.switch import is_outdated
from swarmctl.model.swarm.removal import REMOVED_FILE
from swarmctl.replica.server_files import UNFINISHED_FILE


def plan_processes(builder: PlanBuilder, release: str, servers: Sequence[str]) -> None:
    facts = builder.survey.facts
    for server in servers:
        _note_release(builder, server, release)
    unfinished = any(UNFINISHED_FILE in found.files for found in facts.values())
    if unfinished:
        builder.note(None, "finish", "the last change", "it was cut short")

    planned = {server: _first_actions(builder, server, release, unfinished) for server in servers}
    # Going back makes sense only for servers that have something to go back to.
    back = {
        server: ServerActions(stop=actions.start, release=former, start=actions.start)
        for server, actions in planned.items()
        if actions.release and (former := facts[server].release) and not is_outdated(former, release)
    }
    first = builder.wave(planned)
    waves = [replace(first, undo=Wave(back, first.expected) if back else None)] if first.servers else []
    note_outage(builder, [name for server in servers for name in _outdated(builder, server, release)])
    for server in servers:
        if outdated := _outdated(builder, server, release):
            waves.append(_upgrade(builder, server, release, outdated))
    if waves:
        is_new = any(actions.release for wave in waves for actions in wave.servers.values())
        builder.steps.append(Rollout(f"swarmctl {release}" if is_new else "the replicas", tuple(waves)))
    if unfinished:
        builder.steps.append(Undrain(builder.expected))


def strays_on(builder: PlanBuilder, server: str) -> tuple[str, ...]:
    """Replicas that the configuration does not place here."""
    return tuple(sorted(builder.survey.facts[server].replicas.keys() - set(builder.replicas_on(server))))


def _note_release(builder: PlanBuilder, server: str, release: str) -> None:
    found = builder.survey.facts[server]
    if found.release == release and release in found.releases:
        return
    older = bool(found.release and _version(release) < _version(found.release))
    reason = f"in place of {'the newer ' * older}{found.release}" if found.release else ""
    builder.note(server, "install", f"swarmctl {release}", reason, destructive=older)


def _version(release: str) -> list[int]:
    return [int(part) for part in re.findall(r"[0-9]+", release.partition("-")[0])]


def _outdated(builder: PlanBuilder, server: str, release: str) -> dict[str, str | None]:
    """Replicas that will still run other code after the first wave, with the release of each."""
    processes, moved = builder.survey.facts[server].replicas, _unfit(builder, server, release)
    return {
        name: process.release
        for name in builder.replicas_on(server)
        if (process := processes.get(name)) and process.release != release and name not in moved
    }


def _unfit(builder: PlanBuilder, server: str, release: str) -> dict[str, str]:
    """Replicas that their peers can't talk to as they are, each with why. They restart at once."""
    found, unfit = builder.survey.facts[server], {}
    own = config_in(found.files)  # the one that they started from
    for member in builder.config.by_server.get(server, ()):
        process, address = found.replicas.get(member.name), member.address
        if own and member.name in own.by_name and own.by_name[member.name].address != address:
            reason = f"its address changes to {address}" if process else f"on {address}: its old one can't be had"
            unfit[member.name] = reason
        elif process and is_outdated(process.release, release):
            unfit[member.name] = "it has older formats"
    return unfit


def _first_actions(builder: PlanBuilder, server: str, release: str, reload: bool) -> ServerActions:
    found, moved = builder.survey.facts[server], _unfit(builder, server, release)
    serving = bool(_outdated(builder, server, release))
    start = []
    for name in builder.replicas_on(server):
        if name in moved:
            builder.note(server, "restart" if name in builder.running else "start", name, moved[name], kind="replica")
            start.append(name)
        elif name not in builder.running:
            known = config_in(found.files) or builder.survey.deployment.config
            reason = "" if name in found.replicas or not known else "its store is gone; it refills from its peers"
            builder.note(server, "start", name, reason, kind="replica")
            if not serving:
                start.append(name)
    stop = [*moved, *(name for name in strays_on(builder, server) if found.replicas[name])]
    actions = builder.actions(server, stop, start, None if serving or found.release == release else release)
    # A file that changes only because of another line of the plan gets no line of its own.
    servers_change = any(change.kind == "server" for change in builder.changes)
    expected = (HOLD_FILE, *((ROSTER_FILE, REMOVED_FILE) if servers_change else ()))
    expected += (CONFIG_FILE,) if HOLD_FILE in found.files else ()
    drifted = [name for name in actions.files if name not in expected]
    if drifted and found.files and builder.config == builder.survey.deployment.config:
        builder.note(server, "write", ", ".join(drifted), "missing or out of date")
    return replace(actions, reload=actions.reload or reload)


def _upgrade(builder: PlanBuilder, server: str, release: str, outdated: dict[str, str | None]) -> Wave:
    found, before = builder.survey.facts[server], builder.expected
    for name in outdated:
        builder.note(server, "restart", name, "new code, a server at a time", kind="replica")
    names = tuple(name for name in builder.replicas_on(server) if name in outdated or name not in builder.running)
    former = next((old for old in outdated.values() if old in found.releases), None)
    undo = Wave({server: ServerActions(stop=names, release=former, start=tuple(outdated))}, before) if former else None
    return replace(builder.wave({server: builder.actions(server, names, names, release)}, undo), trial=True)
