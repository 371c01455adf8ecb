"""Reads a small file that a person wrote."""

from pathlib import Path

from swarmctl.model.encoding.text import encoding_of
from swarmctl.model.errors import InvalidInput, LimitExceeded

MAX_BYTES = 256 * 1024


def read_text_file(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"Can't read the {what} {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise LimitExceeded(f"The {what} {path} is over {MAX_BYTES // 1024} KiB. Is it the right file?")
    try:
        text = content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InvalidInput(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
