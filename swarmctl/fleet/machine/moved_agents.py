"""What agents leave on a server when they move to another. It may be gigabytes, so it is not carried along."""

import time

from swarmctl.fleet.machine.machine import Machine


def set_aside(machine: Machine, agents: frozenset[str]) -> None:
    """The folders of these agents, which have stopped here, if they hold anything but links to the source."""
    for folder in list(machine.folders.private_folders.glob("*")):
        own = (path for part in ("work", "home") for path in folder.glob(f"{part}/*") if not path.is_symlink())
        if folder.name in agents and any(own):
            machine.folders.moved.mkdir(0o700, exist_ok=True)
            folder.rename(machine.folders.moved / f"{folder.name}.{time.strftime('%Y-%m-%d-%H%M%S', time.gmtime())}")
