"""Each agent's user, private folder and unit."""

import grp
import json
import os
import pwd
from collections.abc import Collection, Sequence
from pathlib import Path

from swarmctl.fleet.remote.helper import services
from swarmctl.fleet.remote.helper.calls import AgentUnit
from swarmctl.fleet.remote.helper.layout import UNITS, Layout, replica_of
from swarmctl.fleet.remote.helper.system import flush, names_in, read, remove, run, write

_DEVICE_GROUPS = ("video", "render")
"""They own the GPUs."""
_PARTS = ("work", "home", "tmp")
_UNCONFINED = "unconfined"


def apply(layout: Layout, units: Sequence[AgentUnit]) -> None:
    """Run just these. One whose fingerprint is new starts only once its forerunner is gone."""
    wanted, folders = {unit.agent: unit for unit in units}, layout.folders
    renewed = [name for name, unit in wanted.items() if _fingerprint(layout, name) != unit.fingerprint]
    leaving = [name for name in _installed(layout) if name not in wanted]
    _stop(layout, [*renewed, *leaving])
    for name in leaving:
        _uninstall(layout, name)
    _establish(layout, list(wanted))
    folders.specs.mkdir(0o700, exist_ok=True)
    for name, unit in wanted.items():
        if read(folders.specs / name) != unit.spec:
            write(folders.specs / name, unit.spec.encode(), (0, 0, 0o600))
    stale = [unit for unit in units if read(UNITS / layout.agent_unit(unit.agent)) != unit.text]
    for unit in stale:
        write(UNITS / layout.agent_unit(unit.agent), unit.text.encode())
    # Always, since an earlier call may have been cut short just here.
    run("systemctl", "daemon-reload")
    for name in wanted:
        if not (link := services.AT_BOOT / layout.agent_unit(name)).is_symlink():
            link.symlink_to(UNITS / link.name)
    flush(services.AT_BOOT)
    if starting := [layout.agent_unit(name) for name in wanted if not _has_finished(layout, name)]:
        run("systemctl", "start", "--no-block", *starting)


def amiss(layout: Layout, units: Sequence[AgentUnit]) -> list[str]:
    loaded = services.show(layout.agent_unit("*"))

    def is_well(unit: AgentUnit) -> bool:
        name, file = unit.agent, layout.agent_unit(unit.agent)
        is_held = loaded.get(file, {}).get("ActiveState") in ("active", "activating", "deactivating")
        return (
            read(UNITS / file) == unit.text
            and read(layout.folders.specs / name) == unit.spec
            and services.is_enabled(file)
            and _has_folder(layout, name)
            and (is_held or _has_finished(layout, name))
        )

    return [unit.agent for unit in units if not is_well(unit)]


def report(layout: Layout) -> str | None:
    """If the watcher that wrote it still runs."""
    is_current = os.path.exists(f"/proc/{_field(layout.folders.report, 'supervisor_pid')}")
    return read(layout.folders.report) if is_current else None


def stop(layout: Layout) -> None:
    _stop(layout, _installed(layout))
    services.stop([layout.agents_unit])
    layout.folders.report.unlink(missing_ok=True)


def prepare_setup(layout: Layout, name: str) -> None:
    _stop(layout, [name])
    _delete(layout.folders.private_folders / name)
    _establish(layout, [name])


def remove_all_but(layout: Layout, keep: Collection[str]) -> None:
    """The folder goes before the user, whose number the next one may get."""
    prefix = layout.agent_user("")
    users = [user.pw_name.removeprefix(prefix) for user in pwd.getpwall() if user.pw_name.startswith(prefix)]
    leaving = {*_installed(layout), *users, *names_in(layout.folders.private_folders)}.difference(keep)
    _stop(layout, sorted(leaving))
    for name in leaving:
        _uninstall(layout, name)
        _delete(layout.folders.private_folders / name)
        if name in users:
            run("userdel", "--force", layout.agent_user(name))


def _stop(layout: Layout, names: Sequence[str]) -> None:
    for name in names:
        if (history := layout.folders.histories / name).is_dir():
            (history / "stopping").touch()
    if names:
        services.stop([layout.agent_unit(name) for name in names])
    for name in names:
        remove(layout.folders.histories / name)


def _uninstall(layout: Layout, name: str) -> None:
    (layout.folders.specs / name).unlink(missing_ok=True)
    (UNITS / layout.agent_unit(name)).unlink(missing_ok=True)


def _installed(layout: Layout) -> list[str]:
    units = (path.name for folder in (UNITS, services.AT_BOOT) for path in folder.glob(layout.agent_unit("?*")))
    return sorted({*map(replica_of, units), *names_in(layout.folders.specs)})


def _establish(layout: Layout, names: Sequence[str]) -> None:
    _take_over(layout.folders.agents)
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


def _take_over(folder: Path) -> None:
    """Agents that once shared the replicas' user could write anywhere in it. What they left is kept, and not used."""
    folder.mkdir(0o700, exist_ok=True)
    if folder.stat().st_uid != 0:
        if (kept := folder / _UNCONFINED).is_symlink() or not kept.is_dir():
            kept.unlink(missing_ok=True)
            kept.mkdir()
        for name in set(os.listdir(folder)) - {_UNCONFINED}:
            (folder / name).rename(kept / name)
        folder.chmod(0o700)
        os.chown(folder, 0, 0)


def _has_folder(layout: Layout, name: str) -> bool:
    try:
        owner = pwd.getpwnam(layout.agent_user(name)).pw_uid
        return all((layout.folders.private_folders / name / part).stat().st_uid == owner for part in _PARTS)
    except (KeyError, FileNotFoundError):
        return False


def _delete(folder: Path) -> None:
    """An agent may have nested folders deeper than Python can recurse."""
    run("rm", "-rf", "--one-file-system", str(folder))


def _fingerprint(layout: Layout, name: str) -> object:
    return _field(layout.folders.specs / name, "fingerprint")


def _has_finished(layout: Layout, name: str) -> bool:
    return _field(layout.folders.histories / name / "past", "state") == "finished"


def _field(path: Path, name: str) -> object:
    try:
        return json.loads(read(path) or "")[name]
    except (ValueError, KeyError, TypeError):
        return None
