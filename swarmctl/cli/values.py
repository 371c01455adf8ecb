"""How a value, or a quorum, is typed on the command line."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from swarmctl.model.encoding.json_values import unmarked
from swarmctl.model.encoding.text import encoding_of, unspelt
from swarmctl.model.errors import InvalidInput, LimitExceeded
from swarmctl.model.limits import VALUE_BYTES
from swarmctl.model.swarm.config import QuorumSize

ValueArgument = Annotated[
    str | None, typer.Argument(metavar="[VALUE]", help="JSON, or else a plain word or sentence, kept as a string.")
]
FileOption = Annotated[
    Path | None, typer.Option("--file", metavar="FILE", help="Read the value from this file; - is standard input.")
]
StringOption = Annotated[bool, typer.Option("--string", help="Keep the value as a string, even if it looks like JSON.")]
BytesOption = Annotated[bool, typer.Option("--bytes", help="Keep the value as raw bytes.")]

# JSON spends more bytes on a value than the store does: on indentation, and six on an escaped character.
_MAX_FILE_BYTES = 8 * VALUE_BYTES


def read_value(typed: str | None, file: Path | None, as_string: bool, as_bytes: bool) -> object:
    if as_string and as_bytes:
        raise InvalidInput("Give --string or --bytes, not both.")
    if typed is not None and file is None:
        content = typed.encode(errors="surrogateescape")
    elif file is not None and typed is None:
        content = _read(file)
    else:
        raise InvalidInput("Give the value once: either after the key, or with --file.")
    if as_bytes:
        return content
    try:
        text = content.decode(encoding_of(content))
    except UnicodeDecodeError:
        raise InvalidInput(
            "The value is not UTF-8 text. Save it as UTF-8, or store it as it is with --bytes."
        ) from None
    return text if as_string else _parse(text, named_json=file is not None and file.suffix.lower() == ".json")


def piped_keys() -> list[str]:
    """As `keys` prints them."""
    content = sys.stdin.buffer.read()
    lines = content.decode(encoding_of(content), errors="surrogateescape").replace("\r\n", "\n").split("\n")
    return [unspelt(line) for line in lines if line]


def quorum(typed: str | None) -> QuorumSize | None:
    """The swarm checks it, since only the swarm knows its size."""
    return int(typed) if typed and typed.isdecimal() and len(typed) < 10 else typed


def _parse(text: str, named_json: bool) -> object:
    try:
        return json.loads(text, object_pairs_hook=unmarked)
    except InvalidInput:
        raise
    except RecursionError:
        raise LimitExceeded("The value is nested too deeply. Flatten it, or store it with --string.") from None
    except json.JSONDecodeError as error:
        if named_json:
            raise InvalidInput(f"The file is not JSON ({error}). Mend it, or store it as text with --string.") from None
        if text.lstrip().startswith(("{", "[", '"')):
            # Most likely JSON that the shell has mangled. Stored as a string, it would break its readers much later.
            raise InvalidInput(
                f"The value starts like JSON, but is not ({error}). "
                """Quote it for the shell, as in '{"a": 1}', or store it as text with --string."""
            ) from None
        return text
    except ValueError:
        raise InvalidInput("The value holds an integer past 64 bits. Store it with --string.") from None


def _read(file: Path) -> bytes:
    try:
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {file}: {error.strerror}.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise LimitExceeded(f"{file} is too large: a value holds {VALUE_BYTES:,} bytes. Store its path instead.")
    return content
