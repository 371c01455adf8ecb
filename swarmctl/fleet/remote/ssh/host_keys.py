"""Which key a host must show: the one in the user's known_hosts files, or else the one that swarmctl pinned."""

import asyncio
import fcntl
import os
from contextlib import suppress
from dataclasses import field
from pathlib import Path

import asyncssh

from swarmctl.fleet.remote.ssh.config import SshTarget, openssh
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import AccessDenied


@frozen
class KnownKeys:
    source: Path | None = None
    """The file that vouches for the host; None if the host is unknown."""
    keys: list[asyncssh.SSHKey] = field(default_factory=list)
    authorities: list[asyncssh.SSHKey] = field(default_factory=list)
    revoked: list[asyncssh.SSHKey] = field(default_factory=list)


class UnknownHostKey(AccessDenied):
    def __init__(self, key_name: str, key: asyncssh.SSHKey) -> None:
        self.key_name, self.key = key_name, key
        self.description = f"{key_name} {key.get_algorithm()} {key.get_fingerprint()}"
        super().__init__(
            f"Its host key is not known here ({self.description}). "
            "Run `swarmctl doctor` or `swarmctl up` to pin it; in a script, add --accept-host-keys."
        )


class ChangedHostKey(AccessDenied):
    def __init__(self, target: SshTarget, key: asyncssh.SSHKey | None, source: Path | None) -> None:
        shown = f" (now {key.get_algorithm()} {key.get_fingerprint()})" if key else ""
        super().__init__(
            f"The host key of {target.key_name} has changed{shown}, so this may be an impostor. If you rebuilt the "
            f"server, forget its old key: ssh-keygen -f '{source}' -R '{target.key_name}'"
        )


async def known_keys(target: SshTarget, pins: Path) -> KnownKeys:
    """ssh-keygen does the matching, so hashed names, wildcards and junk lines are treated as ssh treats them."""
    files = [path for path in (*target.known_hosts_files, pins) if os.path.isfile(path)]
    searches = await asyncio.gather(*(openssh("ssh-keygen", "-F", target.key_name, "-f", str(path)) for path in files))
    source = None
    found: dict[str, list[asyncssh.SSHKey]] = {"": [], "@cert-authority": [], "@revoked": []}
    for path, (_, lines, _) in zip(files, searches, strict=True):
        if path == pins and source:
            break
        for words in (line.split() for line in lines.splitlines() if line.strip() and not line.startswith("#")):
            marker = words.pop(0) if words[0].startswith("@") else ""
            with suppress(asyncssh.KeyImportError, KeyError):
                found[marker].append(asyncssh.import_public_key(" ".join(words[1:3])))
                source = source or (None if marker else path)
    return KnownKeys(source, found[""], found["@cert-authority"], found["@revoked"])


def pin(unknown: UnknownHostKey, pins: Path) -> None:
    from paramiko import HostKeys, PKey

    pins.parent.mkdir(parents=True, exist_ok=True)
    with open(pins.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        keys = HostKeys(str(pins) if pins.exists() else None)
        algorithm = unknown.key.get_algorithm()
        keys.add(unknown.key_name, algorithm, PKey.from_type_string(algorithm, unknown.key.public_data))
        keys.save(str(draft := pins.with_suffix(".new")))
        draft.replace(pins)
