"""How an agent that `swarmctl up` launched finds its replica: by its environment, which holds its own token alone."""

from __future__ import annotations

import os
import socket
from typing import NamedTuple

from swarmctl.client.transport.endpoint import Endpoint
from swarmctl.model.errors import AccessDenied, InvalidInput
from swarmctl.model.swarm.invocations import split_token


class Launched(NamedTuple):
    agent: str
    endpoint: Endpoint
    invocation: bytes


def launched_as(wanted: str | None) -> Launched | None:
    """None in a process that is no launched agent."""
    agent, url, token = (os.environ.get(f"SWARMCTL_{name}") for name in ("AGENT", "URL", "TOKEN"))
    if not (agent and url and token):
        return None
    if (owner := token.rpartition(".")[0]) != (wanted or agent):
        raise AccessDenied(f"This is {owner}, which can't act as {wanted or agent!r}. Call `connect()` with no name.")
    host, _, port = url.removeprefix("http://").rstrip("/").rpartition(":")
    if not host or not port.isdecimal():
        raise InvalidInput("SWARMCTL_URL must be http://HOST:PORT. Leave it as swarmctl set it.")
    name, file = f"{owner}'s replica", os.environ.get("SWARMCTL_SOCKET")
    token, invocation = split_token(token)
    endpoint = Endpoint(host, int(port), "", name, token, is_token=True, socket_file=file)
    return Launched(owner, endpoint, invocation if invocation and _is_this_machine(host) else b"")


def _is_this_machine(host: str) -> bool:
    """A process that was handed the token on another one may outlive the agent, and no supervisor would know."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        return probe.connect_ex((host, 1)) == 0 and bool(probe.getsockname()[0] == host)
