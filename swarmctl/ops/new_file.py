"""Writing a file that appears whole or not at all, and that only its owner can read."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from swarmctl.model.errors import InvalidInput, SwarmError
from swarmctl.replica.fsync import full_fsync


@contextmanager
def new_file(path: Path, *, overwrite: bool) -> Iterator[IO[bytes]]:
    """Yields a draft beside `path`, open for reading too, which takes its place if the block ends well."""
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{path} is a {'folder' if path.is_dir() else 'device or pipe'}. Name a file.")
    if path.exists() and not overwrite:
        raise InvalidInput(f"{path} exists already. Choose another name, or pass --overwrite.")
    target = path.resolve()
    try:
        descriptor, draft = tempfile.mkstemp(prefix=".swarmctl-", suffix=".partial", dir=target.parent)
    except OSError as error:
        raise InvalidInput(f"Can't write in {path.parent}: {error.strerror}.") from None
    try:
        with open(descriptor, "w+b") as file:
            yield file
            file.flush()
            full_fsync(descriptor)
        os.replace(draft, target)
        _sync_folder(target.parent)
    except OSError as error:
        raise SwarmError(f"Can't write {path}: {error.strerror}. Make room, or choose another folder.") from None
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some network file systems can't
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            full_fsync(descriptor)
        finally:
            os.close(descriptor)
