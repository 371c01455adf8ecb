"""Starting a helper as root over an SSH connection."""

import asyncio
import contextlib
import io
import marshal
import os
import re
import shlex
import struct
import sys
import zipfile
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

import asyncssh

from swarmctl.fleet.hosts.code import PACKAGE
from swarmctl.fleet.hosts.host import NoPython
from swarmctl.fleet.remote.helper.layout import PYTHON
from swarmctl.fleet.remote.ssh.connection import Greeted
from swarmctl.model.errors import AccessDenied, SwarmError, Unavailable

PASSWORD_VARIABLE = "SWARMCTL_SUDO_PASSWORD"
OLDEST_PYTHON = (3, 10)
START_SECONDS, INSTALL_SECONDS = 30, 600
_CALLED_PACKAGES = ("fleet/machine", "fleet/remote/helper")
"""Any function in these can be called. What they import goes with them."""

# Split by quotes in the commands, so that a shell or sudo that repeats a command does not seem to have run it.
_GREETING, _PROMPT = b"helper-python ", b"helper-password"
_AS_ROOT = '[ "$(id -u)" = 0 ] || set -- sudo -S -p helper-"password" "$@"; exec "$@"'
_INSTALL_PYTHON = (
    "export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1; { apt-get -qq update; "
    "apt-get -qq -o DPkg::Lock::Timeout=300 install --yes --no-remove --no-install-recommends python3; } <&- >&2; "
)
_IF_PYTHON = f'[ -x {PYTHON} ] || {{ echo helper-"python" 0.0; exit; }}; exec {PYTHON} -I -S -X utf8 -c "$@"'
LOADER = (
    'import gc, os, sys; gc.set_threshold(50_000); print("helper-" "python %d.%d" % sys.version_info[:2], flush=True); '
    'given = sys.stdin.buffer; code = os.memfd_create("helper"); os.write(code, given.read(int(given.readline()))); '
    'sys.path.append("/proc/self/fd/%d" % code); '
    "from swarmctl.fleet.remote.helper.serving import serve; serve(sys.argv[1])"
)
_COMPILE_ONCE = """\
import functools, zipimport
if hasattr(zipimport, "_get_module_code"):
    zipimport._get_module_code = functools.cache(zipimport._get_module_code)
"""
"""The helper's first module. zipimport compiles each of the others to name its file, and would again to run it."""
_UNCHECKED_PYC = MAGIC_NUMBER + struct.pack("<I8x", 1)
"""The header that PEP 552 gives to bytecode which is not compared with its source."""


class OldPython(SwarmError):
    """Unlike a missing one, `up` can't mend this."""


class NoRoot(AccessDenied):
    """SSH let us in, and sudo did not."""


class SshPipe:
    """A helper's `Pipe`. Closing it ends the helper, and leaves the connection open."""

    def __init__(self, process: asyncssh.SSHClientProcess[bytes]) -> None:
        self._process = process

    async def read(self, size: int) -> bytes:
        with contextlib.suppress(asyncio.IncompleteReadError, asyncssh.Error, OSError):
            return await self._process.stdout.readexactly(size)
        said = ""
        with contextlib.suppress(asyncssh.Error, OSError):
            said = _last_words(await asyncio.wait_for(self._process.stderr.read(), 1))
        raise EOFError(said)

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `read` is about to say so
            self._process.stdin.write(data)

    def close(self) -> None:
        self._process.close()


async def start_helper(
    connection: asyncssh.SSHClientConnection, swarm: str, install_python: bool, greeted: Greeted
) -> SshPipe:
    script = (_INSTALL_PYTHON if install_python else "") + _IF_PYTHON
    command = shlex.join(["sh", "-c", _AS_ROOT, "-", "sh", "-c", script, "-", LOADER, swarm])
    process: asyncssh.SSHClientProcess[bytes]
    try:
        async with asyncio.timeout(INSTALL_SECONDS if install_python else START_SECONDS):
            process = await connection.create_process(command, encoding=None, request_pty=False)
            greeted()
            try:
                version, complaints = await _greeting(process, connection.get_extra_info("username"))
            except BaseException:
                process.close()
                raise
    except (TimeoutError, OSError, asyncssh.Error) as error:
        connection.abort()
        cause = str(error) or "it did not answer"
        raise Unavailable(f"SSH let us in, but a command could not be run: {cause}. Try it with ssh.") from error
    if version == (0, 0):
        cure = f"Installing it failed: {complaints}" if install_python else "`swarmctl up` installs it."
        raise NoPython(f"It has no {PYTHON}. {cure}")
    if version < OLDEST_PYTHON:
        process.close()
        raise OldPython(
            f"Its Python is {version[0]}.{version[1]}, and replicas need 3.10. Use Debian 12, Ubuntu 22.04 or later."
        )
    process.stdin.write(helper_code(compiled=version == sys.version_info[:2]))
    return SshPipe(process)


@cache
def helper_code(compiled: bool) -> bytes:
    """As `LOADER` reads it. Compiling it is a quarter of the helper's start, and needless on a Python like ours."""
    paths = [path.relative_to(PACKAGE) for path in _helper_modules()]
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as files:
        # The other packages' own files are left empty, since they import far more than the helper needs.
        for blank in {parent / "__init__.py" for path in paths for parent in path.parents}.difference(paths):
            files.writestr(f"swarmctl/{blank}", "" if blank.parent.name else _COMPILE_ONCE)
        for path in paths:
            if compiled:
                code = SourceFileLoader(path.stem, str(PACKAGE / path)).get_code(path.stem)
                files.writestr(f"swarmctl/{path}c", _UNCHECKED_PYC + marshal.dumps(code))
            else:
                files.writestr(f"swarmctl/{path}", (PACKAGE / path).read_bytes())
    return b"%d\n%s" % (archive.tell(), archive.getvalue())


def _helper_modules() -> list[Path]:
    found = [path for package in _CALLED_PACKAGES for path in sorted((PACKAGE / package).glob("[!_]*.py"))]
    for path in found:  # which grows
        for module, names in re.findall(rb"(?m)^ *from swarmctl\.(\S+) import (\([^)]*|.*)", path.read_bytes()):
            place = PACKAGE.joinpath(*module.decode().split("."))
            for name in re.findall(r"\w+", names.decode()):
                choices = (place.with_suffix(".py"), place / f"{name}.py", place / "__init__.py")
                if (source := next(filter(Path.exists, choices))) not in found:
                    found.append(source)
    return found


async def _greeting(process: asyncssh.SSHClientProcess[bytes], user: str) -> tuple[tuple[int, ...], str]:
    """The version of the server's Python, and what was said on stderr. A login script's chatter is passed over."""
    complaints = bytearray()
    password = os.environ.get(PASSWORD_VARIABLE)

    async def answer_sudo() -> None:
        answered = 0
        with contextlib.suppress(asyncssh.Error, OSError):
            while chunk := await process.stderr.read(4096):
                complaints.extend(chunk)
                if (asked := complaints.count(_PROMPT)) > answered:
                    if password is None or answered:
                        process.stdin.write_eof()
                    else:
                        process.stdin.write(os.fsencode(password) + b"\n")
                    answered = asked

    listener = asyncio.create_task(answer_sudo())
    try:
        await process.stdout.readuntil(_GREETING)
        return tuple(map(int, (await process.stdout.readline()).split(b"."))), _last_words(complaints)
    except asyncio.IncompleteReadError as ended:
        await listener
        asked, said = complaints.count(_PROMPT), _last_words(complaints or ended.partial)
    finally:
        listener.cancel()
    if asked and password is None:
        raise NoRoot(f"sudo wants the password of {user}. Put it in ${PASSWORD_VARIABLE}, or log in as root.")
    if asked > 1:
        raise NoRoot(f"sudo refused the password of {user}. Check ${PASSWORD_VARIABLE}.")
    raise NoRoot(f"{user} could not run a command as root ({said}). Log in as root, or as a user with sudo.")


def _last_words(output: bytes | bytearray) -> str:
    return " ".join(output.replace(_PROMPT, b"").decode(errors="replace").strip().splitlines()[-2:])
