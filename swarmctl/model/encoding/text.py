"""Text as people save it, and as they type it into a shell."""

import json
import re
import shlex
from contextlib import suppress

UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters, line separators, the marks that reorder text, and what is left of bytes that were not UTF-8."""


def encoding_of(head: bytes) -> str:
    """UTF-8, unless a byte-order mark says UTF-16, as PowerShell's `>` writes. The codec drops the mark."""
    # Exactly three bytes: from two or four, it would take a NUL for UTF-16 too.
    return json.detect_encoding(head[:3].ljust(3))


def spelt(key: str) -> str:
    """A key as it is printed and typed: itself, or a JSON string if it holds what a line or a terminal can't."""
    return json.dumps(key) if UNSAFE.search(key) or unspelt(key) != key else key


def unspelt(typed: str) -> str:
    """Undoes `spelt`. Quotes around any other key are part of it."""
    if typed.startswith('"') and "\\" in typed:
        with suppress(ValueError):
            if spelt(key := json.loads(typed)) == typed:
                return str(key)
    return typed


def key_command(name: str, key: str, *options: str) -> str:
    """A swarmctl command on one key, to be pasted into a shell."""
    words = [*options, "--", key] if key.startswith("-") else [key, *options]
    return f"swarmctl {name} {shlex.join(map(spelt, words))}"
