"""A release as one archive: swarmctl's server side and its libraries, ready to run without pip."""

import asyncio
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

from swarmctl.fleet.hosts.code import LIBRARIES, server_side_files
from swarmctl.fleet.machine.facts import Platform
from swarmctl.fleet.remote.release.extensions import compiled_files, python_files

COMPILED = ("msgpack", "uvloop")
"""Replicas run without their compiled parts, only slower."""


class Bundles:
    """Builds each archive once, however many servers want it."""

    def __init__(self) -> None:
        self._archives: dict[Platform, bytes] = {}
        self._building = asyncio.Lock()

    async def archive(self, platform: Platform) -> bytes:
        async with self._building:
            if platform not in self._archives:
                self._archives[platform] = await asyncio.to_thread(_zipped, await release_files(platform))
        return self._archives[platform]

    async def has_extension(self, platform: Platform) -> bool:
        async with self._building:
            return bool(await compiled_files("msgpack", platform))


async def release_files(platform: Platform) -> dict[str, Path]:
    files = server_side_files()
    for library in LIBRARIES:
        files.update(await python_files(library, platform))
    for compiled in await asyncio.gather(*(compiled_files(library, platform) for library in COMPILED)):
        files.update(compiled)
    return files


def _zipped(files: Mapping[str, Path]) -> bytes:
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
        for name, path in sorted(files.items()):
            bundle.writestr(name, path.read_bytes())
    return archive.getvalue()
