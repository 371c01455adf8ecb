"""Each agent's user, private folder and systemd unit.

An agent's spec file holds its secrets, and is written only while its unit is stopped or its fingerprint is unchanged.
So the fingerprint in that file is always that of the process, and a call that was cut short is finished by the next.
"""

import copy
import grp
import os
import pwd
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from swarmctl.fleet import migrations
from swarmctl.fleet.machine.calls import CallFailed
from swarmctl.fleet.remote.helper import services
from swarmctl.fleet.remote.helper.agent_units import build_links, render_agent_units
from swarmctl.fleet.remote.helper.layout import UNITS, Layout, replica_of
from swarmctl.fleet.remote.helper.system import flush, names_in, read, remove, run, write
from swarmctl.fleet.supervisor.confined.history import AgentHistory
from swarmctl.fleet.supervisor.launch import AgentLaunch, BuildRequest, Launch
from swarmctl.fleet.supervisor.process_spec import ProcessSpec
from swarmctl.model.swarm.groups import group_of
from swarmctl.replica.server_files import LAUNCH_FILE

_DEVICE_GROUPS = ("video", "render")
"""They own the GPUs."""
_PARTS = ("work", "home", "tmp")


def start(layout: Layout) -> None:
    """One whose fingerprint is new starts only once its forerunner is gone."""
    if (launch := _launch(layout)) is None:
        raise CallFailed(f"Its {LAUNCH_FILE} is missing or damaged. Run `swarmctl up`.")
    wanted, specs = launch.agents, layout.folders.specs
    renewed = [name for name, agent in wanted.items() if _fingerprint(layout, name) != agent.fingerprint]
    leaving = [name for name in _installed(layout) if name not in wanted]
    _stop(layout, [*renewed, *leaving])
    for name in leaving:
        _uninstall(layout, name)
    migrations.set_aside_unconfined_files(layout.folders.agents)
    migrations.forget_supervisor(layout.folders.supervisor_lock)
    establish(layout, list(wanted))
    specs.mkdir(0o700, exist_ok=True)
    for name, text in render_agent_units(layout, launch).items():
        _link_build(layout, wanted[name])
        if read(specs / name) != (spec := wanted[name].spec.to_json()):
            write(specs / name, spec.encode(), (0, 0, 0o600))
        if read(UNITS / layout.agent_unit(name)) != text:
            write(UNITS / layout.agent_unit(name), text.encode())
    services.reload_if_changed([layout.agent_unit(name) for name in wanted])
    resume(layout)


def resume(layout: Layout) -> None:
    names = names_in(layout.folders.specs)
    for name in names:
        if not (link := services.AT_BOOT / layout.agent_unit(name)).is_symlink():
            link.symlink_to(UNITS / link.name)
    flush(services.AT_BOOT)
    if starting := [layout.agent_unit(name) for name in names if not _has_finished(layout, name)]:
        run("systemctl", "start", "--no-block", *starting)
    services.start([layout.agents_unit])


def drifted(layout: Layout) -> list[str]:
    if (launch := _launch(layout)) is None:
        return []
    loaded = services.show(layout.agent_unit("*"))

    def is_well(name: str, text: str) -> bool:
        unit = layout.agent_unit(name)
        is_active = loaded.get(unit, {}).get("ActiveState") in ("active", "activating", "deactivating")
        return (
            read(UNITS / unit) == text
            and read(layout.folders.specs / name) == launch.agents[name].spec.to_json()
            and services.is_enabled(unit)
            and _has_folder(layout, name)
            and _links(layout, name) == build_links(layout, launch.agents[name])
            and (is_active or _has_finished(layout, name))
        )

    return [name for name, text in render_agent_units(layout, launch).items() if not is_well(name, text)]


def stop(layout: Layout, seconds: float) -> None:
    """Each unit has its own agent's drain and grace."""
    _stop(layout, _installed(layout))
    services.stop([layout.agents_unit])
    layout.folders.report.unlink(missing_ok=True)


def staged(layout: Layout) -> Layout:
    """The layout in which to build."""
    if (staging := migrations.staging_folder(layout.folders.agents)) is None:
        return layout
    moved = copy.copy(layout)
    moved.folders = replace(layout.folders, data=staging)
    return moved


def open_workshop(layout: Layout) -> None:
    staged(layout).folders.agents.mkdir(0o700, parents=True, exist_ok=True)


def prepare_build(layout: Layout, request: BuildRequest) -> None:
    _stop(layout, [request.setup.name])
    delete_folder(staged(layout).folders.private_folders / request.setup.name)


def remove_former(layout: Layout, keep: frozenset[str]) -> None:
    remove_all_but(staged(layout), {*keep, *(f"{group_of(agent)}-0" for agent in keep)})


def remove_all_but(layout: Layout, keep: Collection[str]) -> None:
    """The folder goes before the user, whose number the next one may get."""
    prefix = layout.agent_user("")
    users = [user.pw_name.removeprefix(prefix) for user in pwd.getpwall() if user.pw_name.startswith(prefix)]
    leaving = {*_installed(layout), *users, *names_in(layout.folders.private_folders)}.difference(keep)
    _stop(layout, sorted(leaving))
    for name in leaving:
        _uninstall(layout, name)
        delete_folder(layout.folders.private_folders / name)
        if name in users:
            run("userdel", "--force", layout.agent_user(name))


def _stop(layout: Layout, names: Sequence[str]) -> None:
    for name in names:
        _history(layout, name).note_stop()
    services.stop([layout.agent_unit(name) for name in names])
    for name in names:
        remove(layout.folders.histories / name)


def _uninstall(layout: Layout, name: str) -> None:
    (layout.folders.specs / name).unlink(missing_ok=True)
    (UNITS / layout.agent_unit(name)).unlink(missing_ok=True)


def _installed(layout: Layout) -> list[str]:
    units = (path.name for folder in (UNITS, services.AT_BOOT) for path in folder.glob(layout.agent_unit("?*")))
    return sorted({*map(replica_of, units), *names_in(layout.folders.specs)})


def establish(layout: Layout, names: Sequence[str]) -> None:
    """Their users and folders."""
    layout.folders.agents.mkdir(0o700, exist_ok=True)
    lacking = [name for name in names if not _has_folder(layout, name)]
    groups = [group.gr_name for group in grp.getgrall() if group.gr_name in _DEVICE_GROUPS]
    lines = []
    for name in lacking:
        user, home = layout.agent_user(name), layout.folders.private_folders / name / "home"
        lines += [f'u {user} - "swarmctl agent of {layout.swarm}" {home}', *(f"m {user} {group}" for group in groups)]
    if lines:
        run("systemd-sysusers", "-", stdin="\n".join(lines))
    for name in lacking:
        paths = [layout.folders.private_folders / name / part for part in _PARTS]
        for path in paths:
            path.mkdir(0o700, parents=True, exist_ok=True)
        run("chown", "-hR", f"{layout.agent_user(name)}:", *map(str, paths))
    for name in names:
        for part in _PARTS:  # an agent may have locked itself out
            (layout.folders.private_folders / name / part).chmod(0o700)


def _link_build(layout: Layout, agent: AgentLaunch) -> None:
    if _links(layout, agent.name) != (wanted := build_links(layout, agent)):
        remove(folder := layout.folders.private_folders / agent.name / "builds")
        folder.mkdir(0o755)
        for name, target in wanted.items():
            (folder / name).symlink_to(target)
        flush(folder)
        flush(folder.parent)


def _links(layout: Layout, name: str) -> dict[str, str]:
    paths = (layout.folders.private_folders / name).glob("builds/*")
    return {path.name: os.readlink(path) for path in paths if path.is_symlink()}


def _has_folder(layout: Layout, name: str) -> bool:
    try:
        owner = pwd.getpwnam(layout.agent_user(name)).pw_uid
        return all((layout.folders.private_folders / name / part).stat().st_uid == owner for part in _PARTS)
    except (KeyError, FileNotFoundError):
        return False


def delete_folder(folder: Path) -> None:
    """An agent may have nested folders deeper than Python can recurse."""
    run("rm", "-rf", "--one-file-system", str(folder))


def _launch(layout: Layout) -> Launch | None:
    return Launch.from_json(read(layout.config / LAUNCH_FILE))


def _fingerprint(layout: Layout, name: str) -> str | None:
    try:
        return ProcessSpec.from_json((layout.folders.specs / name).read_bytes()).fingerprint
    except (OSError, ValueError, TypeError):
        return None


def _history(layout: Layout, name: str) -> AgentHistory:
    return AgentHistory(layout.folders.histories / name)


def _has_finished(layout: Layout, name: str) -> bool:
    return _history(layout, name).past().state == "finished"
