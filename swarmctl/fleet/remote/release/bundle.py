"""A release as one archive: swarmctl's server side and its libraries, ready to run without pip."""

import asyncio
import io
import marshal
import struct
import sys
import zipfile
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, source_hash
from pathlib import Path, PurePosixPath

from swarmctl.fleet.hosts.code import LIBRARIES, server_side_files
from swarmctl.fleet.machine.facts import EXTENSIONS, Platform
from swarmctl.fleet.remote.release.extensions import compiled_files, python_files

COMPILED = ("uvloop", *EXTENSIONS)
"""Replicas run without their compiled parts: only slower, and with no queries."""
_CHECKED_PYC = MAGIC_NUMBER + struct.pack("<I", 3)
"""How PEP 552 begins bytecode that is good for as long as its source has the hash that follows."""


class Bundles:
    """Builds each archive once, however many servers want it."""

    def __init__(self) -> None:
        self._archives: dict[Platform, bytes] = {}
        self._building = asyncio.Lock()

    async def archive(self, platform: Platform) -> bytes:
        async with self._building:
            if platform not in self._archives:
                self._archives[platform] = await asyncio.to_thread(_zipped, await release_files(platform), platform)
        return self._archives[platform]

    async def obtainable(self, libraries: Sequence[str], platform: Platform) -> list[str]:
        async with self._building:
            found = await asyncio.gather(*(compiled_files(library, platform) for library in libraries))
        return [library for library, files in zip(libraries, found, strict=True) if files]


async def release_files(platform: Platform) -> dict[str, Path]:
    files = server_side_files()
    for library in LIBRARIES:
        files.update(await python_files(library, platform))
    for compiled in await asyncio.gather(*(compiled_files(library, platform) for library in COMPILED)):
        files.update(compiled)
    return files


def _zipped(files: Mapping[str, Path], platform: Platform) -> bytes:
    """For a Python like ours it has our bytecode too. Compiling that is half of what an install costs a server."""
    is_like_ours = platform.python == "{}.{}".format(*sys.version_info) and not sys.flags.optimize
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
        for name, path in sorted(files.items()):
            bundle.writestr(name, content := path.read_bytes())
            if is_like_ours and path.suffix == ".py":
                cached = PurePosixPath(name).parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
                code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
                bundle.writestr(str(cached), _CHECKED_PYC + source_hash(content) + marshal.dumps(code))
    return archive.getvalue()
