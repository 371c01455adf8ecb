"""The root file systems that hosts start from, built once and cached outside the repository."""

import asyncio
import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path
from unittest import mock

from swarmctl.fleet.machine.facts import Platform
from swarmctl.fleet.remote.release.bundle import Bundles

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "swarmctl-lab"
DEBIAN_12, DEBIAN_13 = "bookworm", "trixie"
INSTALLED = "systemd systemd-sysv dbus libpam-systemd openssh-server sudo python3 iproute2 iputils-ping procps nftables"
# Ubuntu has needrestart by default. With libfaketime, a host has a wrong clock while this machine's stays right.
ALSO_INSTALLED = {DEBIAN_12: " libfaketime", DEBIAN_13: " needrestart"}
# Left in a repository inside the image, so that `up` has something to install and needs no network for it.
INSTALLABLE = (
    "wireguard-tools wireguard-go python3 python3-minimal "
    "python3-venv python3-pip-whl python3-setuptools-whl ca-certificates openssl"
)
ALSO_INSTALLABLE = {DEBIAN_12: "python3.11-venv python3-distutils python3-lib2to3", DEBIAN_13: "python3.13-venv"}
MASKED = (
    "timers.target console-getty.service getty@.service getty-static.service systemd-sysctl.service "
    "systemd-pstore.service e2scrub_reap.service"
)

CUSTOMIZE = f"""
set -e
mkdir "$1/srv/debs"
cd "$1/srv/debs"
APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get download {INSTALLABLE} $ALSO_INSTALLABLE
for deb in *.deb; do
    dpkg-deb --field "$deb"
    sum=$(sha256sum "$deb" | cut -c-64)
    printf 'Filename: ./%s\\nSize: %s\\nSHA256: %s\\n\\n' "$deb" "$(stat -c %s "$deb")" "$sum"
done > Packages
for unit in {MASKED}; do ln -sf /dev/null "$1/etc/systemd/system/$unit"; done
chroot "$1" useradd --create-home --shell /bin/bash --password '*' deploy
echo 'deploy ALL=(ALL) NOPASSWD: ALL' > "$1/etc/sudoers.d/deploy"
rm "$1"/etc/ssh/ssh_host_*
"""


def base_image(suite: str) -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    packages = INSTALLED + ALSO_INSTALLED[suite]
    hook = f"ALSO_INSTALLABLE='{ALSO_INSTALLABLE[suite]}'{CUSTOMIZE}"
    image = CACHE / hashlib.sha256(f"{suite} {packages} {hook}".encode()).hexdigest()[:12]
    with open(image.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            _build(suite, packages, hook, image)
    return image


@functools.cache
def operator_cache() -> Path:
    """With the wheels for Debian 13, as an earlier `up` would have left it: the operator has no route to an index."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(CACHE / "operator")):
        machine = platform.machine()
        asyncio.run(Bundles().archive(Platform("3.13", machine, f".cpython-313-{machine}-linux-gnu.so", 41)))
    return CACHE / "operator"


def _build(suite: str, packages: str, hook: str, image: Path) -> None:
    partial = image.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    command = ["mmdebstrap", "--quiet", "--variant=minbase", f"--include={packages}", f"--customize-hook={hook}"]
    # In a mount namespace, an interrupted build leaves no /dev or /proc mounted in the folder that we then remove.
    subprocess.run(["unshare", "--mount", *command, suite, partial, *_mirror()], check=True, stdin=subprocess.DEVNULL)
    (partial / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/srv/debs ./\n")
    partial.rename(image)


def _mirror() -> list[str]:
    """This machine's own Debian mirror; on another distribution, mmdebstrap's default."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", "Identifier: Packages"]
    return subprocess.run(query, capture_output=True, text=True).stdout.split()[:1]
