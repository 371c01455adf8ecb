"""One SSH connection, made as the user's own `ssh` would make it, with each failure put into words."""

import asyncio
import os
import socket
from collections.abc import Callable
from pathlib import Path

import asyncssh

from swarmctl.fleet.remote.ssh.config import SshTarget, resolve
from swarmctl.fleet.remote.ssh.host_keys import ChangedHostKey, KnownKeys, UnknownHostKey, known_keys
from swarmctl.fleet.remote.ssh.identities import identities
from swarmctl.model.errors import AccessDenied, InvalidInput, SwarmError, Unavailable

KEEPALIVE_SECONDS = 5
MOST_JUMPS = 8


Greeted = Callable[[], None]
"""Called once a server's sshd has been heard from, which shows that the server is there."""


class _Witness(asyncssh.SSHClient):
    """Notes a key that was not trusted. It never accepts one, since asyncssh asks about changed keys too."""

    def __init__(self, greeted: Greeted) -> None:
        self._greeted = greeted
        self.untrusted: asyncssh.SSHKey | None = None

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self._greeted()
        self.untrusted = key
        return False

    def begin_auth(self, username: str) -> None:
        self._greeted()


async def connect(
    target: SshTarget, pins: Path, greeted: Greeted = lambda: None, depth: int = 0
) -> asyncssh.SSHClientConnection:
    """Closing the result closes the connections to its jump hosts too."""
    if depth > MOST_JUMPS:
        raise InvalidInput(f"ProxyJump goes round in a circle at {target.hostname}. Mend your SSH configuration.")
    if not target.jumps:
        return await _connect_through(None, target, pins, greeted)
    # Only the first hop is reached by its own ProxyJump or ProxyCommand, as in OpenSSH.
    first, *rest = await asyncio.gather(*map(resolve, target.jumps))
    connection = await connect(first, pins, depth=depth + 1)
    for hop in (*rest, target):
        try:
            connection = await _connect_through(connection, hop, pins, greeted if hop is target else lambda: None)
        except BaseException:
            connection.abort()
            raise
    return connection


async def _connect_through(
    jump: asyncssh.SSHClientConnection | None, target: SshTarget, pins: Path, greeted: Greeted
) -> asyncssh.SSHClientConnection:
    known, witness = await known_keys(target, pins), _Witness(greeted)
    agent = asyncssh.SSHAgentClient(target.agent)
    proxy = target.proxy_command and not jump
    try:
        connection = await asyncssh.connect(
            target.hostname,
            target.port,
            username=target.user,
            config=None,
            tunnel=jump,
            family=target.family,
            proxy_command=["/bin/sh", "-c", f"exec {target.proxy_command}"] if proxy else None,
            client_factory=lambda: witness,
            known_hosts=(known.keys, known.authorities, known.revoked),
            server_host_key_algs=_host_key_algorithms(known),
            x509_trusted_certs=None,
            gss_host=None,
            preferred_auth="publickey",
            compression_algs=["none"],
            encryption_algs="^aes128-gcm@openssh.com,aes256-gcm@openssh.com",  # asyncssh's ChaCha20 is far slower
            connect_timeout=target.connect_seconds,
            keepalive_interval=KEEPALIVE_SECONDS,
            **await identities(target, agent),
        )
    except (OSError, TimeoutError, asyncssh.Error) as error:
        raise _explained(error, target, known, witness.untrusted) from error
    finally:
        agent.close()
    connection.set_tunnel(jump)
    return connection


def _host_key_algorithms(known: KnownKeys) -> str | tuple[()]:
    if known.source:
        return ()  # those of the known keys
    if known.authorities:
        return "default"  # a certificate if it has one; left to itself, asyncssh would take nothing else
    return "ssh-ed25519,ecdsa-sha2-nistp256,ecdsa-sha2-nistp384,ecdsa-sha2-nistp521,rsa-sha2-512,rsa-sha2-256"


def _explained(error: Exception, target: SshTarget, known: KnownKeys, shown: asyncssh.SSHKey | None) -> SwarmError:
    if shown:
        return ChangedHostKey(target, shown, known.source) if known.source else UnknownHostKey(target.key_name, shown)
    if isinstance(error, asyncssh.KeyExchangeFailed) and "host key" in error.reason and known.source:
        return ChangedHostKey(target, None, known.source)
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return AccessDenied(f"{error.reason}. Check the server, then your known_hosts files.")
    if isinstance(error, asyncssh.PermissionDenied):
        return AccessDenied(
            f"SSH refused the login of {target}. Check the user name in the inventory, and that your key is in its "
            "authorized_keys. A key with a passphrase must be in your agent: run `ssh-add`."
        )
    if isinstance(error, socket.gaierror):
        return Unavailable(f"The name {target.hostname} does not resolve. Check the inventory and ~/.ssh/config.")
    if isinstance(error, TimeoutError):
        cause = f"no answer in {target.connect_seconds:g} s"
    elif isinstance(error, OSError) and error.errno:
        cause = os.strerror(error.errno).lower()
    else:
        cause = str(error).lower()
    return Unavailable(f"SSH to {target} failed: {cause}. Check its address, and that it is up and lets you in.")
