"""Getting a file onto the disk itself."""

import fcntl
import os
import sys
from contextlib import suppress


def full_fsync(descriptor: int) -> None:
    """All but the file's times. On macOS, a plain fsync stops at the drive's cache, which a power cut empties."""
    if sys.platform == "darwin":
        with suppress(OSError):  # network file systems have only the plain one
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        os.fsync(descriptor)
    else:
        os.fdatasync(descriptor)
