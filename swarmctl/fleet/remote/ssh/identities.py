"""Which keys to offer a server, in OpenSSH's order: sshd hangs up after six, and may then shut the address out."""

import os
from contextlib import suppress
from typing import TypedDict

import asyncssh

from swarmctl.fleet.remote.ssh.config import SshTarget


class Identities(TypedDict):
    """In the words of `asyncssh.connect`, which offers the agent's identities and then the client's keys."""

    agent_path: str | None
    agent_identities: list[bytes] | None
    client_keys: list[asyncssh.SSHKeyPair] | None


class _NoKeys(list[asyncssh.SSHKeyPair]):
    """With an empty list, asyncssh would load its own default keys; with None, it would drop the agent too."""

    def __bool__(self) -> bool:
        return True


async def identities(target: SshTarget, agent: asyncssh.SSHAgentClient) -> Identities:
    """Configured keys that the agent holds, then its others, then key files. `agent` must stay open for the login."""
    files, named = _configured(target)
    held: list[asyncssh.SSHKeyPair] = []
    with suppress(OSError, ValueError):
        held += await agent.get_keys() if target.agent else ()
    first = [key.public_data for key in held if key.public_data in named]
    rest = [key for key in files if key.public_data not in first]
    if not target.identities_only:
        others = [key for key in held if key.public_data not in named]
        first, rest = (first, others + rest) if first else ([key.public_data for key in others], rest)
    return {
        "agent_path": target.agent if first else None,
        "agent_identities": first or None,
        "client_keys": rest or (_NoKeys() if first else None),
    }


def _configured(target: SshTarget) -> tuple[list[asyncssh.SSHKeyPair], set[bytes]]:
    """The keys that need no passphrase, and the public half of all. A file that can't be read is passed over."""
    certificates = [path for path in target.certificate_files if os.path.isfile(path)]
    pairs: list[asyncssh.SSHKeyPair] = []
    named: set[bytes] = set()
    for path in target.identity_files:
        with suppress(OSError, ValueError):
            pairs += asyncssh.load_keypairs([path], certlist=certificates)
        for public in (path, f"{path}.pub", f"{path}-cert.pub") if target.agent else ():
            with suppress(OSError, ValueError):
                named.update(asyncssh.public_key.load_identities([public]))
    return pairs, named | {pair.public_data for pair in pairs}
