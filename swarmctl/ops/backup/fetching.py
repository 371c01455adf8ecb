"""The backups that the servers have taken by themselves. They can be listed and fetched with every replica down."""

from contextlib import aclosing
from pathlib import Path

from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.hosts.concurrency import attempt_each
from swarmctl.fleet.machine import kept_files
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput, SwarmError
from swarmctl.ops.backup.checking import BackupReport
from swarmctl.ops.new_file import new_file
from swarmctl.ops.sync import Step
from swarmctl.replica.backup.archive import ArchiveReader, check_archive


@frozen
class ServerBackup:
    name: str
    """SERVER/NUMBER."""
    server: str
    path: str
    time: float
    size_bytes: int


@frozen
class BackupList:
    backups: list[ServerBackup]
    """Oldest first."""
    scheduled: bool
    unreachable: list[str]
    causes: dict[str, str]


async def list_backups(swarm: SwarmAccess) -> BackupList:
    causes = swarm.unreachable_servers
    servers = [server for server in swarm.hosts if server not in causes]
    listed, failures = await attempt_each(servers, lambda server: swarm.hosts[server].call(kept_files.list_backups))
    causes |= {server: str(failure) for server, failure in failures.items()}
    backups = [
        ServerBackup(f"{server}/{each.number}", server, each.path, each.time, each.size_bytes)
        for server, stored in listed.items()
        for each in stored
    ]
    return BackupList(sorted(backups, key=lambda each: each.time), bool(swarm.config.backups), list(causes), causes)


async def fetch_backup(swarm: SwarmAccess, name: str | None, path: Path, overwrite: bool, step: Step) -> BackupReport:
    """The newest, of the server or of all, unless `name` is one backup's."""
    listing = await list_backups(swarm)
    if not (matching := [each for each in listing.backups if name in (None, each.name, each.server)]):
        lacking = f"The servers that answer have no backup{f' {name!r}' if name else ''}. See `swarmctl backups list`."
        raise InvalidInput("\n  ".join([lacking, *listing.causes.values()]))
    chosen = matching[-1]
    with new_file(path, overwrite=overwrite) as draft:
        async with aclosing(swarm.hosts[chosen.server].stream(kept_files.read_backup, chosen.path)) as pieces:
            async for piece in pieces:
                draft.write(piece)
                step(f"Fetching {chosen.name} ({draft.tell() / chosen.size_bytes:.0%})")
        try:
            manifest = await check_archive(ArchiveReader(draft, chosen.name), step)
        except InvalidInput as error:
            raise SwarmError(f"{error} `swarmctl backups list` has the others, for --from.") from None
    return BackupReport.of(path, manifest, listing.causes)
