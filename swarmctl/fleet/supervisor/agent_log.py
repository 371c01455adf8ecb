"""One agent's log: its output and its starts and ends, in the replicas' format, in bounded space."""

from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

MAX_BYTES = 8 * 1024 * 1024
"""One older file is kept, so fifty talkative agents take 800 MiB at most."""


def append_lines(path: Path, level: str, lines: list[str]) -> None:
    stamp = datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    # A full disk costs the log, and never the agents.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", errors="replace") as file:
            file.write("".join(f"{stamp} {level} {line}\n" for line in lines))
            if file.tell() > MAX_BYTES:
                path.replace(f"{path}.1")
