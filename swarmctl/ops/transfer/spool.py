"""An import file, checked to its last line and kept on disk, so that a bad line stops it before any key is written."""

import gzip
import io
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

from swarmctl.model import limits
from swarmctl.model.encoding.json_values import from_json
from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.text import encoding_of
from swarmctl.model.errors import InvalidInput, LimitExceeded
from swarmctl.ops.sync import Step
from swarmctl.ops.transfer.lines import LONGEST_LINE
from swarmctl.ops.transfer.pieces import Piece, pieces_of
from swarmctl.ops.transfer.task_lines import piece_of_task

Chunk = dict[str, list[Piece]]

_MOST_PROBLEMS = 20
_KEYS_AT_ONCE = 3000
"""They fit in one span, and are so many that a store does not journal them."""

_as_piece: Callable[[object], Piece] = partial(tuple.__new__, Piece)


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._open: Chunk = {}
        self._open_size = 0
        self._closed: list[tuple[int, int, int]] = []
        """For each chunk in the file, how many keys it has, where it starts and its length."""
        self.line_numbers: dict[str, int] = {}
        self.tasks: dict[str, dict[bytes, Piece]] = {}
        """By queue and slot. These are held in memory."""

    def add(self, number: int, text: str) -> None:
        if type(line := from_json(text)) is dict and "queue" in line and "key" not in line:
            queue, piece = piece_of_task(line, number)
            if self.tasks.setdefault(queue, {}).setdefault(piece.slot_id, piece) is not piece:
                raise InvalidInput(f"The task {line['id'][:80]!r} is on an earlier line too. Keep one of them.")
            return
        key, pieces = pieces_of(line)
        if (first := self.line_numbers.setdefault(key, number)) != number:
            raise InvalidInput(f"The key {key[:80]!r} is on line {first:,} too. Keep one of them.")
        self._open[key] = pieces
        self._open_size += len(text)
        if len(self._open) >= _KEYS_AT_ONCE or self._open_size >= limits.MIB:
            self._close_chunk()

    def chunks(self) -> Iterator[Chunk]:
        return (read() for _, read in self.unread_chunks())

    def unread_chunks(self) -> Iterator[tuple[list[str], Callable[[], Chunk]]]:
        """The keys of each, and what reads it."""
        self._close_chunk()
        keys = iter(self.line_numbers)
        for count, start, length in self._closed:
            yield list(islice(keys, count)), partial(self._read, start, length)

    def _close_chunk(self) -> None:
        if self._open:
            start = self._file.seek(0, io.SEEK_END)
            self._closed.append((len(self._open), start, self._file.write(pack(self._open))))
            self._open, self._open_size = {}, 0

    def _read(self, start: int, length: int) -> Chunk:
        self._file.seek(start)
        return {key: list(map(_as_piece, pieces)) for key, pieces in unpack(self._file.read(length)).items()}


@contextmanager
def spooled(path: Path, step: Step) -> Iterator[Spool]:
    name = name_of(path)
    with tempfile.TemporaryFile() as file:
        spool, problems = Spool(file), []
        for number, text in lines_of(path):
            if number == 1 and (text.startswith("[") or text == "{"):
                recipe = "jq -c '.[]'" if text.startswith("[") else "jq -c ."
                raise InvalidInput(f"{name} is JSON, but not one object a line. Pass it through `{recipe}`.")
            try:
                spool.add(number, text)
            except InvalidInput as error:
                problems.append(f"  line {number:,}: {error}")
                if len(problems) >= _MOST_PROBLEMS:
                    problems.append("  The lines after that were not checked.")
                    break
            if not number % 1000:
                step(f"Checking ({number:,} lines)")
        if problems:
            lead = f"Nothing was imported. Mend {name}, which must hold one JSON object a line:"
            raise InvalidInput("\n".join([lead, *problems]))
        yield spool


def name_of(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank."""
    name = name_of(path)
    try:
        with ExitStack() as stack:
            plain = stack.enter_context(open(0 if str(path) == "-" else path, "rb"))
            raw = stack.enter_context(gzip.GzipFile(fileobj=plain)) if plain.peek(2).startswith(b"\x1f\x8b") else plain
            if (head := raw.peek(16)).startswith(b"swarmctl backup "):
                raise InvalidInput(f"{name} is a backup. Use `swarmctl restore`.")
            file = io.TextIOWrapper(raw, encoding_of(head), errors="surrogateescape")
            for number, text in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
                if len(text) > LONGEST_LINE:
                    raise LimitExceeded(f"Line {number:,} of {name} is over the limit of {LONGEST_LINE:,} characters.")
                if not text.isascii():
                    _check_is_utf8(text, number, name)
                if text := text.removeprefix("\ufeff").strip():  # joined files may have a mark at the start of each
                    yield number, text
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InvalidInput(f"Can't read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _check_is_utf8(text: str, number: int, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"Line {number:,} of {name} is not UTF-8 text. Save the file as UTF-8.") from None
