"""A store can't tell that it is an old copy. The witness, kept apart from it and gone at a reboot, can."""

from __future__ import annotations

import os
import struct
import subprocess
import sys
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple, Protocol

from swarmctl.protocol.runtime.storage import Provenance

_LAYOUT = struct.Struct(">16s16sQ")


class Mark(NamedTuple):
    """How far a store has got. Commits, not dots, are counted, because a lost acknowledgement matters too."""

    life: bytes
    """Drawn anew each time that the store is opened, so that two copies that both went on never look alike."""
    commits: int


class Witness(Protocol):
    def last(self) -> Mark | None:
        """None unless one was recorded since the machine booted."""

    def record(self, mark: Mark) -> None: ...


def provenance_of(stored: Mark, witnessed: Mark | None) -> Provenance:
    if not stored.life:
        return "replaced"
    if witnessed is None:
        return "rebooted"
    is_latest = witnessed.life == stored.life and witnessed.commits <= stored.commits
    return "unbroken" if is_latest else "replaced"


class WitnessFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._path = path
        self._boot = _boot_id()

    def last(self) -> Mark | None:
        stored = os.pread(self._descriptor, _LAYOUT.size, 0)
        if len(stored) < _LAYOUT.size:
            return None
        boot, life, commits = _LAYOUT.unpack(stored)
        return Mark(life, commits) if boot == self._boot else None

    def record(self, mark: Mark) -> None:
        # No fsync: only a reboot could lose it, and a reboot voids it anyway.
        try:
            os.pwrite(self._descriptor, _LAYOUT.pack(self._boot, *mark), 0)
        except OSError as error:
            error.filename = self._path
            raise

    def close(self) -> None:
        os.close(self._descriptor)


def _boot_id() -> bytes:
    try:
        if sys.platform == "darwin":
            boot = subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"])
        else:
            boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        return blake2b(boot, digest_size=16).digest()
    except (OSError, subprocess.CalledProcessError):
        return os.urandom(16)  # with no way to see a reboot, every start counts as one
