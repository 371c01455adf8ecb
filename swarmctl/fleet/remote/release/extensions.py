"""Libraries for a server: this machine's own if they fit, or else wheels that do."""

from __future__ import annotations

import asyncio
import os
import sys
import tempfile
import time
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import TYPE_CHECKING

from swarmctl.fleet.hosts.code import library_folder
from swarmctl.fleet.machine.facts import Platform
from swarmctl.model.errors import SwarmError

if TYPE_CHECKING:
    from importlib.metadata import Distribution

DOWNLOAD_SECONDS = 120
RETRY_SECONDS = 120
"""A download that failed is not tried again sooner, so that `up` stays quick without a package index."""
OLDEST_GLIBC_MINOR = 17
_NEEDED = {"apsw": ("__init__{}",), "sqlite_vec": (".py", ".so")}
"""How the files that we use end, where `{}` is the suffix of an extension. The rest of apsw is tools and tests."""


async def python_files(library: str, platform: Platform) -> dict[str, Path]:
    """By their path within a release."""
    from importlib.metadata import distribution

    installed = distribution(library)
    if _runs_on(installed, platform):
        return _installed_files(library, (".py",))
    if files := _files(await _downloaded(_requirement(installed, platform), platform) / library, (".py",)):
        return files
    raise SwarmError(
        f"A server has Python {platform.python}, but this machine's {library} {installed.version} needs "
        f"{installed.metadata['Requires-Python']}, and pip could not get an older one. Run `swarmctl up` where pip "
        f"reaches a package index, or install an older {library} beside swarmctl."
    )


async def compiled_files(library: str, platform: Platform) -> dict[str, Path]:
    """The library, built for that platform; nothing if that can't be had."""
    from importlib.metadata import PackageNotFoundError, distribution

    try:
        installed = distribution(library)
    except PackageNotFoundError:
        return {}
    # One that was compiled on this machine may need this machine's newer glibc.
    portable = "manylinux" in (installed.read_text("WHEEL") or "") or _own_glibc_minor() <= platform.glibc_minor
    suffixes = _NEEDED.get(library, (".py", "{}"))
    suffixes = tuple(suffix.format(platform.extension_suffix) for suffix in suffixes)
    if platform.extension_suffix == EXTENSION_SUFFIXES[0] and portable:
        files = _installed_files(library, suffixes)
        if _is_compiled(files):
            return files
    files = _files(await _downloaded(_requirement(installed, platform), platform) / library, suffixes)
    return files if _is_compiled(files) else {}


def _runs_on(installed: Distribution, platform: Platform) -> bool:
    from packaging.specifiers import SpecifierSet

    return all(platform.python in SpecifierSet(need) for need in installed.metadata.get_all("Requires-Python", ()))


def _requirement(installed: Distribution, platform: Platform) -> str:
    """pip takes the newest that runs on that Python."""
    return f"{installed.name}{'==' if _runs_on(installed, platform) else '<='}{installed.version}"


def _installed_files(library: str, suffixes: tuple[str, ...]) -> dict[str, Path]:
    return _files(library_folder(library), suffixes)


def _files(package: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    paths = (path for path in package.rglob("*") if path.name.endswith(suffixes))
    return {str(path.relative_to(package.parent)): path for path in paths}


def _is_compiled(files: dict[str, Path]) -> bool:
    return any(name.endswith(".so") for name in files)


def _own_glibc_minor() -> int:
    with suppress(ValueError, OSError):
        return int((os.confstr("CS_GNU_LIBC_VERSION") or "0.0").split(".")[1])
    return 0


async def _downloaded(requirement: str, platform: Platform) -> Path:
    """The folder into which the wheel is unpacked, which does not exist if pip could not get it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "swarmctl"
    # The server supplies these words, so they are not trusted to be a file's name.
    name = f"{requirement}-{platform.python}-{platform.machine}-{platform.glibc_minor}".replace("/", "_")
    folder, failure = cache / name, cache / f"{name}.failed"
    if folder.exists() or (failure.exists() and time.time() - failure.stat().st_mtime < RETRY_SECONDS):
        return folder
    with suppress(OSError):  # no cache to write to, or another command has filled it meanwhile
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as draft:
            if await _succeeds([*_pip_install(platform), f"--target={draft}/files", requirement]):
                return Path(draft, "files").rename(folder)
        failure.touch()
    return folder


def _pip_install(platform: Platform) -> list[str]:
    """It follows the user's own index settings."""
    minors = range(platform.glibc_minor, OLDEST_GLIBC_MINOR - 1, -1)
    tags = [f"manylinux_2_{minor}_{platform.machine}" for minor in minors] + [f"manylinux2014_{platform.machine}"]
    command = [sys.executable, "-m", "pip", "install", "--no-user", "--no-input", "--no-compile", "--no-deps"]
    command += ["--retries=1", "--timeout=15", "--only-binary=:all:", f"--python-version={platform.python}"]
    return command + [f"--platform={tag}" for tag in tags]


async def _succeeds(command: list[str]) -> bool:
    nowhere = asyncio.subprocess.DEVNULL
    process = await asyncio.create_subprocess_exec(*command, stdin=nowhere, stdout=nowhere, stderr=nowhere)
    try:
        return await asyncio.wait_for(process.wait(), DOWNLOAD_SECONDS) == 0
    except TimeoutError:
        return False
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
