"""How a server that was removed while unreachable learns so when it comes back.

The others keep a notice for its address, and give whoever calls from there nothing else. The notice is signed at the
removal, so it outlasts a new secret, and names the configuration, so it is void once the server has been added again.
"""

from __future__ import annotations

import hmac
import json
from collections.abc import Iterable
from dataclasses import asdict

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import decode_as

REMOVED_FILE = "removed.json"
"""In the configuration folder of the servers that stay."""
REMOVED_MARK = "_removed"
"""In the data folder of a server that has learnt it. No agent runs beside it."""


@frozen
class Removal:
    server: str
    host: str
    number: int
    """That of the last configuration in which it was."""
    signature: str

    @classmethod
    def signed(cls, server: str, host: str, number: int, secret: str) -> Removal:
        signature = hmac.digest(secret.encode(), json.dumps(["removed", server, number]).encode(), "sha256")
        return cls(server, host, number, signature.hex())

    def binds(self, server: str, number: int, secrets: Iterable[str]) -> bool:
        """Whether a server with this name, configuration and secrets is to believe it."""
        expected = (self.signed(server, self.host, self.number, secret).signature for secret in secrets)
        return number <= self.number and any(hmac.compare_digest(e.encode(), self.signature.encode()) for e in expected)


def removals_text(removals: Iterable[Removal]) -> str | None:
    entries = [asdict(removal) for removal in sorted(removals, key=lambda removal: removal.server)]
    return json.dumps(entries, indent=1) + "\n" if entries else None


def removals_in(text: str) -> list[Removal]:
    try:
        return decode_as(list[Removal], json.loads(text))
    except ValueError:
        return []
