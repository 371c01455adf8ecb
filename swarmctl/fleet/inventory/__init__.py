"""The inventory: the one file in which a user describes a swarm. A mistake in it is refused with its line."""

import os
from pathlib import Path

from swarmctl.fleet.inventory.records import Agents, Inventory, Mesh, QuorumChoice, Server, SshAddress
from swarmctl.model.errors import InvalidInput

__all__ = [
    "BUILT_IN",
    "DEFAULT_FILE",
    "Agents",
    "Inventory",
    "Mesh",
    "QuorumChoice",
    "Server",
    "SshAddress",
    "load_inventory",
]

DEFAULT_FILE = Path("swarm.yaml")
BUILT_IN = Inventory("default", tuple(Server(f"local-{number}") for number in (1, 2, 3)), Agents.numbered(None))


def load_inventory(path: str | os.PathLike[str] | None = None) -> Inventory:
    """The given file, else $SWARMCTL_INVENTORY, else ./swarm.yaml, else the built-in local swarm."""
    path = path or os.environ.get("SWARMCTL_INVENTORY")
    if not path and not os.path.lexists(DEFAULT_FILE):
        # Falling back in silence would run the command against the wrong swarm.
        if Path("swarm.yml").exists():
            raise InvalidInput("There is a swarm.yml here, but swarmctl looks for swarm.yaml. Rename it, or pass -i.")
        return BUILT_IN

    from swarmctl.fleet.inventory.reader import read_inventory

    return read_inventory(Path(os.path.expanduser(path or DEFAULT_FILE)))
