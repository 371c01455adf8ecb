"""Where a replica listens: on its port, and for its own machine on a Unix socket, which is quicker."""

from __future__ import annotations

import logging
import os
import socket
from pathlib import Path

from swarmctl.model.errors import Unavailable
from swarmctl.model.swarm.config import Member

BACKLOG = 1024

_logger = logging.getLogger(__name__)


def listen_on_port(member: Member) -> socket.socket:
    family = socket.AF_INET6 if ":" in member.host else socket.AF_INET
    try:
        return socket.create_server((member.host, member.port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise Unavailable(
            f"{member.name} can't listen on {member.address}: {os.strerror(error.errno or 0)}. "
            "Stop what holds the port, or check that the mesh is up, and run `swarmctl up`."
        ) from None


def listen_on_file(path: Path) -> socket.socket | None:
    """Anyone may connect, as to the port. It is a file, so that no agent can take its name while we restart."""
    try:
        path.unlink(missing_ok=True)
        sock = socket.create_server(str(path), family=socket.AF_UNIX, backlog=BACKLOG)
        path.chmod(0o666)
    except OSError as error:  # a path of over 100 bytes is too long for a socket
        _logger.info("clients will use the port, since %s can't be a socket: %s", path, error)
        return None
    return sock
