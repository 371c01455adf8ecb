"""Taking a backup to the operator's machine."""

from contextlib import suppress
from pathlib import Path
from typing import IO

from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.errors import StorageFailed, Unavailable
from swarmctl.ops.backup.checking import BackupReport
from swarmctl.ops.new_file import new_file
from swarmctl.ops.sync import Pivot, Step, filled_pivot
from swarmctl.replica.backup.copying import write_backup


async def back_up(swarm: SwarmAccess, path: Path, overwrite: bool, step: Step) -> BackupReport:
    with new_file(path, overwrite=overwrite) as draft:
        pivot = await filled_pivot(swarm, step, deep=True)
        # A replica whose disk fills opens its store anew, which spoils a copy just when one is most wanted.
        with suppress(Unavailable, StorageFailed):
            return await _copy(swarm, pivot, draft, path, step)
        draft.seek(0)
        draft.truncate()
        try:
            return await _copy(swarm, await filled_pivot(swarm, step, deep=True), draft, path, step)
        except Unavailable as error:
            raise Unavailable(f"No backup was written. Run it again.\n  {error}") from None


async def _copy(swarm: SwarmAccess, pivot: Pivot, draft: IO[bytes], path: Path, step: Step) -> BackupReport:
    admin, away = pivot.admin, list(pivot.causes)
    manifest = await write_backup(draft, str(path), swarm.config, admin.name, admin.call_patiently, away, step)
    return BackupReport.of(path, manifest, pivot.causes)
