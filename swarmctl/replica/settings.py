"""The files in a server's configuration folder, which its replicas and agents read."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.model.swarm.removal import REMOVED_FILE, Removal, removals_in


@frozen
class Settings:
    config: SwarmConfig
    secrets: tuple[str, ...] = field(repr=False)
    """The first is used to dial, and all are accepted, so that a secret can be rotated."""
    cut: frozenset[str]
    """The servers that a drill has cut off from the rest."""
    held: bool = False
    """An upgrade may yet be undone, so replicas must write nothing that the old stores lack."""
    removed: Mapping[str, Removal] = field(default_factory=dict)
    """By the address of each server that was removed while unreachable."""


def read_settings(folder: Path) -> Settings:
    try:
        config = SwarmConfig.from_json((folder / "config.json").read_text("utf-8"))
        secrets = tuple((folder / "secret").read_text("utf-8").split())
        try:
            cut = frozenset(json.loads((folder / "cut.json").read_text("utf-8")))
        except FileNotFoundError:
            cut = frozenset()
        removals = removals_in(path.read_text("utf-8")) if (path := folder / REMOVED_FILE).exists() else []
    except OSError as error:
        raise InvalidInput(f"{error.filename} can't be read: {error.strerror}. Run `swarmctl up`.") from None
    except (json.JSONDecodeError, UnicodeError, TypeError):
        raise InvalidInput(f"A file in {folder} is damaged. Run `swarmctl up`.") from None
    if not secrets:
        raise InvalidInput(f"{folder / 'secret'} is empty. Run `swarmctl up`.")
    return Settings(config, secrets, cut, (folder / "hold").exists(), {each.host: each for each in removals})
