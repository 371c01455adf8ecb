"""Numbers, times, names and values, as a person reads them."""

import json
import os
import re
import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from swarmctl.model.encoding.text import UNSAFE

T = TypeVar("T")
K = TypeVar("K")
Placement = Mapping[str, Sequence[str]]
"""Server -> its replicas."""

SPELT_OUT = 3

_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,17})")


def safe(text: str) -> str:
    """One line that a terminal shows and does not obey."""
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def safe_lines(text: str) -> str:
    return "\n".join(map(safe, text.split("\n")))


def wrapped(text: str, width: int) -> str:
    """Lines break between words, and never within a `command` or a path, which can then be copied whole."""
    lines = []
    for paragraph in text.split("\n"):
        indent = line = paragraph[: len(paragraph) - len(paragraph.lstrip(" "))]
        for word in re.findall(r"(?:`[^`]*`|[^ ])+ *", paragraph):
            if line != indent and len(line) + len(word.rstrip(" ")) > width:
                lines.append(line.rstrip(" "))
                line = indent
            line += word
        lines.append(line)
    return "\n".join(lines)


def safe_json(text: str) -> str:
    """Disarmed, and still the same JSON."""
    return UNSAFE.sub(lambda found: "\n" if found[0] == "\n" else f"\\u{ord(found[0]):04x}", text)


def command(*words: str) -> str:
    """A swarmctl command that can be pasted into a shell."""
    return " ".join(["swarmctl", *map(_quoted, words)])


def _quoted(word: str) -> str:
    if not UNSAFE.search(word):
        return shlex.quote(word)
    literal = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + UNSAFE.sub(lambda found: "".join(f"\\x{byte:02x}" for byte in os.fsencode(found[0])), literal) + "'"


def brief(value: object, limit: int = 60) -> str:
    """A stored value as JSON on one line, cut short if it is long."""
    if isinstance(value, bytes):
        return f"<{size(len(value))} of bytes>"
    text = json.dumps(value, ensure_ascii=False, default=brief)
    return safe(text if len(text) <= limit else text[: limit - 1] + "…")


def count(number: int, noun: str, plural: str = "") -> str:
    """count(1200, "write") is "1,200 writes"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(items: Sequence[str], most: int) -> str:
    """The first few, and how many more there are."""
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def grouped(items: Iterable[T], by: Callable[[T], K]) -> dict[K, list[T]]:
    """So that what is true of many can be said once."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(by(item), []).append(item)
    return groups


def size(byte_count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if byte_count < 1024 or unit == "TiB":
            break
        byte_count /= 1024
    return f"{byte_count:.{1 if unit != 'B' and byte_count < 10 else 0}f} {unit}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:.{1 if seconds < 10 * length else 0}f}".removesuffix(".0") + f" {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def moment(epoch_seconds: float) -> str:
    """In UTC, like the replicas' logs."""
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(epoch_seconds))


def natural(name: str) -> tuple[str, int]:
    """A sort key that puts agent-2 before agent-10."""
    numbered = _NUMBERED.fullmatch(name)
    return (numbered[1], int(numbered[2])) if numbered else (name, -1)


def names(items: Iterable[str], placement: Placement | None = None) -> str:
    """Every name, in little room: "agent-{1..4,7}". Given the placement, "all on fsn-1" stands for many."""
    left, parts = set(items), []
    for server, residents in (placement or {}).items():
        absent = [name for name in residents if name not in left]
        if len(residents) - len(absent) > max(SPELT_OUT, 3 * len(absent)):
            parts.append(f"all on {server}" + (f" but {names(absent)}" if absent else ""))
            left -= set(residents)
    families: dict[tuple[str, bool], list[int]] = {}
    for stem, number in sorted(map(natural, left)):
        families.setdefault((stem, number >= 0), []).append(number)
    listed = []
    for (stem, numbered), numbers in families.items():
        if not numbered:
            listed.append(stem)
        elif len(numbers) <= SPELT_OUT:
            listed += [f"{stem}{number}" for number in numbers]
        else:
            listed.append(f"{stem}{{{_ranges(numbers)}}}")
    return safe("; ".join([*parts, ", ".join(listed)] if listed else parts))


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    words = [word for run in runs for word in ([f"{run[0]}..{run[-1]}"] if len(run) > 2 else map(str, run))]
    # Spaces let a long list wrap between numbers.
    return (", " if len(words) > 6 else ",").join(words)
