"""A log file, or stdin, as lines."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import cast

from swarmctl.model.encoding.text import encoding_of
from swarmctl.model.errors import InvalidInput, LimitExceeded

STDIN = "-"
MAX_LINE = 16 * 1024 * 1024
"""Characters."""

_COMPRESSIONS: dict[bytes, Callable[[io.BufferedReader], object]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Pipe it in: zstdcat FILE | swarmctl contention-report --from -",
    b"SQLite format 3": "a SQLite database. Export the log's table: sqlite3 -csv -header FILE 'SELECT ...'",
}


def display_name(path: str) -> str:
    return "stdin" if path == STDIN else path


def read_lines(path: str, on_damage: Callable[[str], None]) -> Iterator[str]:
    """A compressed file that is cut short gives the lines that came before."""
    name = display_name(path)
    with ExitStack() as stack:
        try:
            raw = cast(io.BufferedReader, sys.stdin.buffer) if path == STDIN else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise InvalidInput(f"Can't read {name}: {error.strerror}.") from error
        try:
            for magic, decompress in _COMPRESSIONS.items():
                if raw.peek(16).startswith(magic):
                    raw = stack.enter_context(cast(io.BufferedReader, decompress(raw)))
            for magic, what in _OTHER_FORMATS.items():
                if raw.peek(16).startswith(magic):
                    raise InvalidInput(f"{name} is {what}.")
            text = io.TextIOWrapper(raw, encoding_of(raw.peek(16)), errors="backslashreplace")
            while line := text.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    raise LimitExceeded(f"{name} has a line of over {MAX_LINE:,} characters. Give one record a line.")
                yield line
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            on_damage(str(error))
