"""Reading a backup through, to know that it is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput
from swarmctl.ops.sync import Step
from swarmctl.replica.backup.archive import ArchiveReader, Manifest, check_archive


@frozen
class BackupReport:
    file: Path
    swarm: str
    time: float
    point_in_time: bool
    """False only in a file from before 0.3 that writes outran. It still holds all from before it began."""
    slots: int
    size_bytes: int
    unreachable: list[str]
    """Replicas that were away when it was taken."""
    causes: dict[str, str]

    @classmethod
    def of(cls, file: Path, manifest: Manifest, causes: dict[str, str]) -> "BackupReport":
        cut, swarm = manifest.cut, manifest.origin.swarm
        return cls(
            file, swarm, cut.time, cut.point_in_time, manifest.slots, manifest.size_bytes, [*cut.unreachable], causes
        )


@contextmanager
def open_backup(path: Path) -> Iterator[ArchiveReader]:
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{path} is not a plain file. A backup is read twice, so it can't come from a pipe.")
    try:
        file = path.open("rb")
    except OSError as error:
        raise InvalidInput(f"Can't read {path}: {error.strerror}.") from None
    with file:
        yield ArchiveReader(file, str(path))


async def verify_backup(path: Path, step: Step) -> BackupReport:
    with open_backup(path) as reader:
        return BackupReport.of(path, await check_archive(reader, step), {})
