"""Where swarmctl keeps things on the operator's machine."""

import os
from pathlib import Path


def state_home() -> Path:
    if home := os.environ.get("SWARMCTL_HOME"):
        return Path(home).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "swarmctl"


def pinned_keys() -> Path:
    return state_home() / "known_hosts"
