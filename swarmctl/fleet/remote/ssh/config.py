"""How the user's own `ssh` would reach a host. OpenSSH reads its configuration; nothing here parses it."""

import asyncio
import getpass
import hashlib
import os
import re
import socket
from pathlib import Path

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput, Unavailable

CONFIG_VARIABLE = "SWARMCTL_SSH_CONFIG"
"""Names a file to use as `ssh -F` would."""
DEFAULT_CONNECT_SECONDS = 10.0

_DESTINATION = re.compile(r"(?:ssh://)?(?:(?P<user>.+)@)?(?:\[(?P<ipv6>.+)\]|(?P<host>[^:]+))(?::(?P<port>\d+))?")


@frozen
class SshTarget:
    user: str
    hostname: str
    port: int
    key_name: str
    """What known_hosts files call it."""
    known_hosts_files: tuple[Path, ...]
    identity_files: tuple[Path, ...]
    certificate_files: tuple[Path, ...]
    identities_only: bool
    agent: str
    """The agent's socket; empty for none."""
    jumps: tuple[str, ...]
    proxy_command: str | None
    family: socket.AddressFamily
    connect_seconds: float

    def __str__(self) -> str:
        return f"{self.user}@{self.hostname}" + ("" if self.port == 22 else f" port {self.port}")


async def resolve(destination: str) -> SshTarget:
    """`destination` is [user@]host[:port], where the host may be an alias."""
    config = ["-F", path] if (path := os.environ.get(CONFIG_VARIABLE)) else []
    user, alias, port = split_destination(destination)
    overrides = [*(["-l", user] if user else []), *(["-p", port] if port else [])]
    status, output, complaint = await openssh("ssh", "-G", "-T", *config, *overrides, "--", alias)
    if status:
        raise InvalidInput(f"ssh can't work out how to reach {destination}: {' '.join(complaint.split())}")
    return _target(alias, output)


def split_destination(destination: str) -> tuple[str | None, str, str | None]:
    if parts := _DESTINATION.fullmatch(destination):
        return parts["user"], parts["ipv6"] or parts["host"], parts["port"]
    user, _, bare_ipv6 = destination.rpartition("@")
    return user or None, bare_ipv6, None


async def openssh(*command: str) -> tuple[int | None, str, str]:
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
    except FileNotFoundError:
        raise Unavailable(f"`{command[0]}` is not installed on this machine. Install OpenSSH's client.") from None
    output, complaint = await process.communicate()
    return process.returncode, os.fsdecode(output), os.fsdecode(complaint)


def _target(alias: str, dump: str) -> SshTarget:
    lists: dict[str, list[str]] = {}
    for line in dump.splitlines():
        name, _, value = line.partition(" ")
        lists.setdefault(name, []).append(value)
    settings = {name: values[0] for name, values in lists.items()}
    user, hostname, port = settings["user"], settings["hostname"], int(settings["port"])
    tokens = {"%": "%", "h": hostname, "n": alias, "p": str(port), "r": user, "k": settings.get("hostkeyalias", alias)}

    def paths(values: list[str]) -> tuple[Path, ...]:
        return tuple(Path(_expand_path(value, tokens)) for value in values if value != "none")

    agent = settings.get("identityagent", "SSH_AUTH_SOCK")
    if agent == "SSH_AUTH_SOCK" or re.fullmatch(r"\$\w+", agent):
        agent = os.environ.get(agent.removeprefix("$"), "")
    known_hosts = f"{settings.get('userknownhostsfile', '')} {settings.get('globalknownhostsfile', '')}".strip()
    proxy_command, timeout = settings.get("proxycommand"), settings.get("connecttimeout", "none")
    return SshTarget(
        user=user,
        hostname=hostname,
        port=port,
        key_name=settings.get("hostkeyalias") or (hostname if port == 22 else f"[{hostname}]:{port}"),
        known_hosts_files=paths(re.split(r" +(?=[/~%]|none\b)", known_hosts)),  # a path may hold a space
        identity_files=paths(lists.get("identityfile", [])),
        certificate_files=paths(lists.get("certificatefile", [])),
        identities_only=settings.get("identitiesonly") == "yes",
        agent="" if agent == "none" else _expand_path(agent, tokens),
        jumps=tuple(settings["proxyjump"].split(",")) if "proxyjump" in settings else (),
        proxy_command=_expand_tokens(proxy_command, tokens) if proxy_command else None,
        family={"inet": socket.AF_INET, "inet6": socket.AF_INET6}.get(settings["addressfamily"], socket.AF_UNSPEC),
        connect_seconds=float(timeout) if timeout.isdigit() and int(timeout) else DEFAULT_CONNECT_SECONDS,
    )


def _expand_path(path: str, tokens: dict[str, str]) -> str:
    if "%" in path:
        here = socket.gethostname()
        digest = hashlib.sha1(f"{here}{tokens['h']}{tokens['p']}{tokens['r']}".encode()).hexdigest()
        local = {"d": str(Path.home()), "u": getpass.getuser(), "i": str(os.getuid()), "C": digest}
        path = _expand_tokens(path, {**tokens, **local, "l": here, "L": here.partition(".")[0]})
    return os.path.expanduser(os.path.expandvars(path))


def _expand_tokens(text: str, tokens: dict[str, str]) -> str:
    """`ssh -G` prints most %-tokens as they were written."""
    return re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), text)
