"""Running a program, and reading and writing a file."""

import contextlib
import itertools
import os
import shutil
import subprocess
from pathlib import Path

from swarmctl.fleet.machine.calls import CallFailed

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

Ownership = tuple[int, int, int]
"""A user, a group and a mode."""


def run(*command: str, stdin: str = "", check: bool = True) -> str:
    """Without `check`, a failure or a missing program gives whatever was printed."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        if check:
            raise CallFailed(f"`{command[0]}` is not installed. Run `swarmctl up`.") from None
        return ""
    if check and done.returncode:
        raise CallFailed(f"`{' '.join(command)}` failed: {last_lines(done.stderr or done.stdout)}")
    return done.stdout


def last_lines(text: str, count: int = 3) -> str:
    return " ".join(line.strip() for line in text.strip().splitlines()[-count:])


def read(path: Path) -> str | None:
    """None if there is no such file. Some lie in folders that agents can write, so a link or a pipe is no file."""
    if path.is_symlink() or not path.is_file():
        return None
    with contextlib.suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, encoding="utf-8", errors="replace", newline="") as file:
            return file.read()
    return None


def write(path: Path, content: bytes, ownership: Ownership = (0, 0, 0o644)) -> None:
    """Whole or not at all, even if the power fails, and never readable by more than it should be."""
    user, group, mode = ownership
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        os.fchown(file.fileno(), user, group)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """A file or a whole folder, if it is there. A link is removed, and not followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def names_in(folder: Path) -> list[str]:
    """Leaves out drafts, whose names start with a dot."""
    return sorted(name for name in os.listdir(folder) if name[0] != ".") if folder.is_dir() else []


def bound_sockets(protocol: str) -> dict[str, int]:
    """The port of each socket that listens ("tcp") or is bound ("udp"), by the name that /proc/PID/fd gives it."""
    ports = {}
    for table in filter(os.path.exists, (f"/proc/net/{protocol}", f"/proc/net/{protocol}6")):
        with open(table, "rb", buffering=512) as lines:
            for row in map(bytes.split, itertools.islice(lines, 1, None)):
                if protocol == "tcp" and row[3] != b"0A":
                    break  # listeners come first, and the kernel is slow to list the connections
                ports[f"socket:[{int(row[9])}]"] = int(row[1].rpartition(b":")[2], 16)
    return ports
