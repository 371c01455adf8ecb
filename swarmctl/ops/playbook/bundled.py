"""The playbooks that come with swarmctl."""

from pathlib import Path

import swarmctl
from swarmctl.fleet.inventory.document import read_document
from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput

FOLDER = Path(swarmctl.__file__).with_name("playbooks").resolve()


@frozen
class Bundled:
    name: str
    description: str
    path: Path


def bundled_playbooks() -> list[Bundled]:
    return [
        Bundled(name, read_document(path, "playbook").entries()["description"].text(), path)
        for name, path in _paths().items()
    ]


def find_playbook(name_or_path: str) -> Path:
    """A bundled name always means the bundled playbook, whatever lies in the current folder."""
    paths, typed = _paths(), Path(name_or_path)
    if name_or_path in paths:
        return paths[name_or_path]
    if "/" in name_or_path or typed.exists():
        return typed
    raise InvalidInput(f"There is no file or bundled playbook {name_or_path!r}. {suggest(typed.stem, paths)}")


def _paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.yaml"))}
