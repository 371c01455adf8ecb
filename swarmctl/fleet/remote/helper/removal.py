"""Taking a swarm off a server. Packages stay, since something else may use them by now."""

import contextlib
import os

from swarmctl.fleet import migrations
from swarmctl.fleet.machine.calls import CallFailed
from swarmctl.fleet.remote.helper import account, agents, services, volumes, wireguard
from swarmctl.fleet.remote.helper.layout import UNITS, Layout
from swarmctl.fleet.remote.helper.system import remove, run


def purge(layout: Layout, server: str, keep_moved: bool) -> None:
    owner = wireguard.owner(layout)
    if owner not in (None, server):
        raise CallFailed(f"This machine is {owner}, so nothing was removed from it. Check the inventory's addresses.")
    if volume := volumes.missing(layout):
        raise CallFailed(f"{volume} is not mounted, so the data on it can't be removed. Mount it, and try again.")
    replicas = services.replica_names(layout, services.show(layout.replica_unit("*")))
    services.stop([layout.alerts_unit])
    agents.remove_all_but(layout, ())
    services.stop([layout.agents_slice, layout.agents_unit, *map(layout.replica_unit, replicas)])
    for unit in layout.service_files:
        (UNITS / unit).unlink(missing_ok=True)
    if owner or not layout.mesh_config.exists():
        (services.AT_BOOT / layout.mesh_unit).unlink(missing_ok=True)
        wireguard.stop(layout)
        layout.mesh_config.unlink(missing_ok=True)
    run("systemctl", "daemon-reload")
    migrations.set_aside_unconfined_files(layout.folders.agents)
    # The data folder may be a disk, or a link to one, with other things on it.
    stores = (layout.data / name for name in replicas)
    for path in (
        *stores,
        layout.folders.agents,
        layout.folders.audit_log,
        layout.folders.histories,
        layout.runtime,
        layout.code,
        layout.config,
    ):
        remove(path)
    shared = (layout.data, layout.runtime, layout.code, layout.config, layout.mesh_drop_in, layout.needrestart_rule)
    remove(layout.data / "_backups")
    if not keep_moved:
        agents.delete_folder(layout.folders.moved)
    for folder in (layout.data, *(path.parent for path in shared), layout.needrestart_rule.parent.parent):
        with contextlib.suppress(OSError):
            folder.rmdir()
    if layout.data.is_dir():
        os.chown(layout.data, 0, 0)  # or it would pass to the next user with that number
    if account.faults(layout) != [layout.user]:
        run("userdel", "--force", layout.user)
