"""A full disk, in words. The helper uses this too."""

import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def full_disk(error: OSError, folders: Iterable[Path]) -> str | None:
    """None for any other error. A failed `write` names no file, so it is put down to the fullest of our folders."""
    # By its text, since shutil gathers several errors into one that has no number.
    cause = next((text for text in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)) if text in str(error)), None)
    if cause is None:
        return None
    existing = (next(path for path in (folder, *folder.parents) if path.exists()) for folder in folders)
    path = error.filename or min(existing, key=lambda path: shutil.disk_usage(path).free)
    return f"Can't write to {path}: {cause.lower()}. Free some space on that disk, then run the command again."
