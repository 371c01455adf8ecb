"""All that the fleet knows of earlier releases. The rest of it calls these, and otherwise knows only today's ways.

A store is migrated by its own replica, and `plan/switch.py` makes that safe whatever the versions. Nothing here lets
an old release run: it only takes over what one has left. The helper imports this too, so it needs only the standard
library.

0.1 ran every agent as the replicas' own user, under one supervisor, and named no formats in its releases.
"""

import json
import os
from pathlib import Path

UNNAMED_FORMATS = (1, 1)
"""Those of frames and of stores, in a release whose name has none."""
_UNCONFINED = "unconfined"


def agents_could_read_the_secret(launch_text: str | None) -> bool:
    """Whether a launch file is 0.1's, with one command for all agents. If so, `up` replaces the swarm's secret."""
    try:
        return "command" in json.loads(launch_text or "")
    except (ValueError, TypeError):
        return False


def set_aside_unconfined_files(agents_folder: Path) -> None:
    """Make the agents' folder root's. 0.1's agents could write anywhere in it, so what they left is kept, and not used.

    Its owner changes last, so a call that is cut short is finished by the next.
    """
    if agents_folder.stat().st_uid == 0:
        return
    if (kept := agents_folder / _UNCONFINED).is_symlink() or not kept.is_dir():
        kept.unlink(missing_ok=True)
        kept.mkdir()
    for name in set(os.listdir(agents_folder)) - {_UNCONFINED}:
        (agents_folder / name).rename(kept / name)
    agents_folder.chmod(0o700)
    os.chown(agents_folder, 0, 0)
