"""Recognises the files that swarmctl writes, so that `up` never ships one with the agents' source.

They hold the swarm's data, whatever an agent's scope, or a credential. Users name them, rename them and redirect them
from standard output, so they are known by their first bytes, also under gzip. Older versions' files are still around:
add a pattern when a format changes, and keep the old one.
"""

import re
import zlib
from contextlib import suppress
from pathlib import Path

_HEAD_BYTES = 16 * 1024
"""Enough for the longest key, with every character escaped."""
_GZIP = b"\x1f\x8b"
_STRING = rb'"(?:[^"\\]|\\.)*"'
_OPENINGS = {
    "a backup": rb"swarmctl backup \d+\n",
    "an export": (
        rb'\{"key": %s, "kind": "(?:register|counter|set|map|per-agent|log)", "value": '
        rb'|\{"queue": %s, "id": %s, "(?:state|value)": ' % (_STRING, _STRING, _STRING)
    ),
    "a metrics token": rb"metrics\.[0-9a-f]{64}\s*\Z",
    "a report": (
        rb"\s*<!doctype html>\s*(?:<(?:html|meta) [^>]*>\s*)*<title>Contention in "
        rb'|\{\s*"source": %s,\s*"period": .*"contended": ' % _STRING
    ),
    "for Prometheus": (
        rb"global:\n.*credentials_file: swarmctl-token"
        rb"|groups:\n- name: swarmctl\n"
        rb"|- targets:\n  - \S+\n  labels:\n    swarm: \S+\n    server: \S+\n    replica: "
    ),
}


def kind_of_output(path: Path) -> str | None:
    """As in "a backup". None for any other file."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(_GZIP):
        with suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
    return next((kind for kind, opening in _OPENINGS.items() if re.match(opening, head, re.DOTALL)), None)
