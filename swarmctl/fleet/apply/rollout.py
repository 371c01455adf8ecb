"""Waves of changes to replicas, and the way back."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from swarmctl.fleet.apply.health import await_health
from swarmctl.fleet.hosts.change import Progress
from swarmctl.fleet.hosts.concurrency import attempt_each, on_each
from swarmctl.fleet.hosts.host import Host
from swarmctl.fleet.hosts.replicas import Replicas
from swarmctl.fleet.machine.machine import Machine
from swarmctl.fleet.plan.steps import Rollout, Wave
from swarmctl.model.errors import AccessDenied, SwarmError, Unavailable

STARTING_SECONDS = 4.0
"""A replica that systemd has just started again has a pid, and does not listen yet."""


class RolledBack(SwarmError):
    """A change failed its health check, and has been undone."""


async def roll_out(hosts: Mapping[str, Host], rollout: Rollout, progress: Progress) -> None:
    for done, wave in enumerate(rollout.waves, 1):
        try:
            await _run_wave(hosts, wave, progress)
        except (SwarmError, OSError) as failure:
            if wave.undo is None:
                raise
            undos = [wave.undo for wave in reversed(rollout.waves[:done]) if wave.undo]
            with going_back(f"{rollout.subject} failed on {', '.join(wave.servers)}", failure):
                await _undo(hosts, undos, progress)


@contextmanager
def going_back(what_failed: str, failure: Exception) -> Iterator[None]:
    """Around a rollback. It always raises, saying how that went."""
    try:
        yield
    except (SwarmError, OSError) as second:
        raise SwarmError(
            f"The rollout of {what_failed}: {failure}\nThe rollback failed too: {second}\n"
            "Mend the cause, then run `swarmctl up`."
        ) from second
    raise RolledBack(f"The rollout of {what_failed}, and was rolled back. {failure}") from failure


async def _undo(hosts: Mapping[str, Host], undos: Sequence[Wave], progress: Progress) -> None:
    for index, undo in enumerate(undos):
        if undo not in undos[:index]:
            await _run_wave(hosts, undo, lambda server, activity: progress(server, f"rolling back: {activity}"))


async def _run_wave(hosts: Mapping[str, Host], wave: Wave, progress: Progress) -> None:
    expected, planned = wave.expected, wave.servers

    async def prepare(server: str) -> None:
        actions, host = planned[server], hosts[server]
        if actions.stop:
            progress(server, "stopping replicas")
            await host.call(Machine.stop_replicas, actions.stop)
        if actions.files:
            progress(server, "writing the configuration")
            await host.call(Machine.write_files, actions.files)
        if actions.release:
            await host.call(Machine.activate_release, actions.release)

    async def start(server: str) -> None:
        if names := [name for name in started if expected.config.by_name[name].server == server]:
            progress(server, "starting replicas")
            await hosts[server].call(Machine.start_replicas, names)

    started = [name for actions in planned.values() for name in actions.start]
    reloaded = [
        member.name
        for server, actions in planned.items()
        for member in expected.config.by_server.get(server, ())
        if actions.reload and member.name in expected.running and member.name not in started
    ]
    await on_each(planned, prepare)
    async with Replicas(hosts, expected.config, expected.secret) as replicas:
        # Before any start, so that a newcomer's peers know it when it calls.
        started += await _reload(replicas, reloaded)
        await on_each(planned, start)
        await await_health(replicas, expected, {*started, *reloaded}, started, wave.trial, progress)
    for server in planned:
        progress(server, "healthy")


async def _reload(replicas: Replicas, names: Sequence[str]) -> list[str]:
    """Returns the replicas that it stopped instead, to be started again: they run with a secret that no file has."""

    async def reload(name: str) -> None:
        deadline = time.monotonic() + STARTING_SECONDS
        while True:
            try:
                return await (await replicas.admin(name)).reload()
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.2)

    _, failures = await attempt_each(names, reload)
    for name, failure in failures.items():
        if not isinstance(failure, AccessDenied):
            raise SwarmError(f"{name} did not take its new configuration: {failure} Try `swarmctl restart {name}`.")
    await on_each(
        failures, lambda name: replicas.hosts[replicas.member(name).server].call(Machine.stop_replicas, [name])
    )
    return list(failures)
