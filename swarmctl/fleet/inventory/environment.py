"""The agents' environment: `env` mappings and the `env_file`. No message here repeats a value."""

import io
import re
from pathlib import Path

from swarmctl.fleet.inventory.document import Field
from swarmctl.fleet.inventory.text_file import read_text_file
from swarmctl.model.errors import InvalidInput

RESERVED = ("SWARMCTL_AGENT", "SWARMCTL_CONFIG", "SWARMCTL_SERVER", "SWARMCTL_TOKEN", "SWARMCTL_URL")
MAX_VALUE_BYTES = 100_000
"""Linux refuses to start a program that has a variable over 128 KiB."""


def variable_problem(name: str, value: str) -> str | None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        return "a variable's name is made of letters, digits and underscores, and starts with no digit."
    if name in RESERVED:
        return f"swarmctl sets {name} itself. Remove it."
    if len(value.encode()) > MAX_VALUE_BYTES:
        return f"{name} is over {MAX_VALUE_BYTES:,} bytes. Put it in a file in agents.source."
    return None


def read_variables(section: Field | None) -> dict[str, str]:
    variables = {}
    for name, field in (section.entries() if section else {}).items():
        variables[name] = field.text()
        if problem := variable_problem(name, variables[name]):
            raise field.refuse(problem)
    return variables


def read_env_file(path: Path) -> dict[str, str]:
    """As a shell would read it, except that `$` is only text, since keys and passwords hold it."""
    from dotenv.parser import parse_stream

    variables: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(read_text_file(path, "env_file"))):
        name, value, original = binding.key, binding.value, binding.original
        if name is None and not binding.error:
            continue
        if name is None or value is None:
            problem: str | None = "this is not NAME=value. Put a value that spans lines in quotes, and close them."
        elif not (problem := variable_problem(name, value)):
            variables[name] = value
            continue
        blank_lines = original.string[: -len(original.string.lstrip()) or None].count("\n")
        raise InvalidInput(f"{path}, line {original.line + blank_lines}: {problem}")
    return variables
