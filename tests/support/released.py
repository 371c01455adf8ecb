"""The releases with older formats, as their real code, and edited versions of ours."""

import compileall
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
RELEASED = {"0.1": "87c87fa", "0.2": "5915117"}


def released_swarmctl(folder, version="0.1"):
    """The variables that make the command line, and the client, that release."""
    archive = subprocess.run(["git", "archive", RELEASED[version], "swarmctl"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {RELEASED[version]}")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder / "swarmctl", quiet=2)
    return {"PYTHONPATH": str(folder)}


def edited_swarmctl(folder, file, old, new):
    """The same, for a copy of this version with one change. It keeps the compiled files."""
    shutil.copytree(REPOSITORY / "swarmctl", folder / "swarmctl", ignore=shutil.ignore_patterns("*.pyc.*"))
    path = folder / "swarmctl" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    return {"PYTHONPATH": str(folder)}


def swarmctl_that_fails_on(replica, folder):
    """That replica ends when it has migrated its store."""
    ready = "        on_ready()\n"
    return edited_swarmctl(
        folder, "replica/process.py", ready, f"        assert self._name != {replica!r}, 'a bug'\n{ready}"
    )
