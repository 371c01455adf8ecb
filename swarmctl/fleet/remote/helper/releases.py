"""Versions of the code: a folder each, and a link to the one that the next start will use."""

import io
import os
import shutil
import subprocess

from swarmctl.fleet.machine.calls import CallFailed
from swarmctl.fleet.remote.helper.layout import RUN_MODULE, Layout
from swarmctl.fleet.remote.helper.system import flush, names_in, run


def install(layout: Layout, release: str, archive: bytes) -> None:
    """A new release appears whole. One that is already there gains the files that it lacks."""
    import compileall
    import zipfile
    from importlib.util import cache_from_source

    folder, draft = layout.releases / release, layout.releases / ".new"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(draft)
        # Replicas can't write here, and would otherwise compile everything at each start.
        for source in list(draft.rglob("*.py")):
            if not os.path.exists(cache_from_source(str(source))):
                compileall.compile_file(source, ddir=str(folder / source.parent.relative_to(draft)), quiet=2)
        run("sync", "--file-system", str(draft))
        if not folder.exists():
            draft.rename(folder)
        for path in sorted(draft.rglob("*")):
            if path.exists() and not (target := folder / path.relative_to(draft)).exists():
                path.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    flush(layout.releases)


def activate(layout: Layout, release: str) -> None:
    if release not in names_in(layout.releases):
        raise CallFailed(f"Release {release} is not installed. Run `swarmctl up`.")
    draft = layout.code / ".current"
    draft.unlink(missing_ok=True)
    draft.symlink_to(f"{layout.releases.name}/{release}")
    draft.replace(layout.current)
    flush(layout.code)


def prune(layout: Layout, keep: frozenset[str]) -> None:
    for release in set(names_in(layout.releases)) - {*keep, layout.current.resolve().name}:
        # Renamed first, so that half a release is never taken for a whole one.
        shutil.rmtree(layout.releases / ".old", ignore_errors=True)
        shutil.rmtree((layout.releases / release).rename(layout.releases / ".old"))


def loads(layout: Layout, module: str) -> bool:
    """Whether the active release can import it."""
    command = [*RUN_MODULE[:-1], "-B", "-c", f"import {module}"]
    return subprocess.run(command, cwd=layout.current, input=b"", capture_output=True).returncode == 0
