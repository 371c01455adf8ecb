"""The end of a log file, and then what is added to it, across rotations."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO

_BLOCK = 65536


class Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._unended = b""

    def last(self, count: int) -> list[str]:
        """Call this first. It reaches back into the rotated file if the current one is short."""
        self._file = _open(self._path)
        *lines, self._unended = _end_of(self._file, count).split(b"\n") if self._file else [b""]
        if len(lines) < count and (older := _open(Path(f"{self._path}.1"))):
            with older:
                lines = _end_of(older, count).split(b"\n")[:-1] + lines
        return _decoded(lines[-count:] if count else [])

    def new(self) -> list[str]:
        try:
            current = self._path.stat()
        except OSError:
            current = None
        text = self._unended + (self._file.read() if self._file else b"")
        if current and not self._is_open(current):
            self.close()
            self._file = _open(self._path)
            text += self._file.read() if self._file else b""
        *lines, self._unended = text.split(b"\n")
        return _decoded(lines)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _is_open(self, current: os.stat_result) -> bool:
        if self._file is None:
            return False
        opened = os.fstat(self._file.fileno())
        return os.path.samestat(opened, current) and opened.st_size >= self._file.tell()


def _open(path: Path) -> BinaryIO | None:
    try:
        return path.open("rb")
    except FileNotFoundError:
        return None


def _end_of(file: BinaryIO, lines: int) -> bytes:
    """More than `lines` lines, unless that is all of it. Leaves the file at its end."""
    end = start = file.seek(0, os.SEEK_END)
    blocks: list[bytes] = []
    while start and lines >= 0:
        size = min(start, _BLOCK)
        start = file.seek(start - size)
        blocks.append(file.read(size))
        lines -= blocks[-1].count(b"\n")
    file.seek(end)
    return b"".join(reversed(blocks))


def _decoded(lines: list[bytes]) -> list[str]:
    return [line.decode(errors="replace") for line in lines]
