"""What is sent to a server runs there with nothing else, and gets its compiled parts wherever they can be had."""

import asyncio
import io
import os
import platform
import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import version

import pytest

from swarmctl.fleet.machine.facts import Platform
from swarmctl.fleet.remote.release.bundle import Bundles
from swarmctl.model.errors import SwarmError

HERE = Platform("{}.{}".format(*sys.version_info), platform.machine(), EXTENSION_SUFFIXES[0], 99)
ARM = Platform("3.12", "aarch64", ".cpython-312-aarch64-linux-gnu.so", 39)
IMPORT_ALL = """
import importlib, pathlib, msgpack
for path in pathlib.Path("swarmctl").rglob("[a-z]*.py"):
    if "langgraph" in path.parts:  # an agent that uses it brings the library
        compile(path.read_text(), path, "exec")
    elif "worker" not in path.parts or pathlib.Path("apsw").exists():  # a replica runs without what queries need
        importlib.import_module(".".join(path.with_suffix("").parts))
print(msgpack.Packer.__module__)
"""


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """A package index that is an empty folder, in place of the network."""
    (wheels := tmp_path / "wheels").mkdir()
    settings = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": wheels, "PIP_CONFIG_FILE": os.devnull}
    for name, value in {**settings, "XDG_CACHE_HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    return wheels


def bundle(target):
    return zipfile.ZipFile(io.BytesIO(asyncio.run(Bundles().archive(target))))


def msgpack_in_bundle(python, target, folder):
    bundle(target).extractall(folder)
    done = subprocess.run([python, "-E", "-S", "-c", IMPORT_ALL], cwd=folder, capture_output=True, text=True)
    assert not done.stderr
    return done.stdout.strip()


def describe(name, release, python=">=3"):
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\nRequires-Python: {python}\n"


def offer_wheel(index, name, release, file, tag="py3-none-any", python=">=3"):
    with zipfile.ZipFile(index / f"{name}-{release}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}/{file}", release)
        info = f"{name}-{release}.dist-info"
        wheel.writestr(f"{info}/METADATA", describe(name, release, python))
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def demanding_library(tmp_path, monkeypatch):
    """As if h11 had given up on the server's Python."""
    (info := tmp_path / "site/h11-9.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(describe("h11", "9.0", ">=3.13"))
    monkeypatch.syspath_prepend(info.parent)


def test_a_library_that_needs_a_newer_python_is_sent_in_a_version_that_fits(index, demanding_library):
    offer_wheel(index, "h11", "8.0", "__init__.py", python=">=3.10")
    offer_wheel(index, "h11", "9.0", "__init__.py", python=">=3.13")
    assert bundle(ARM).read("h11/__init__.py") == b"8.0"


def test_with_no_version_that_fits_nothing_is_sent(demanding_library):
    with pytest.raises(SwarmError, match=r"Python 3\.12, but this machine's h11 9\.0 needs >=3\.13"):
        bundle(ARM)


def test_a_server_like_this_machine_gets_its_extension_with_no_download(tmp_path):
    assert msgpack_in_bundle(sys.executable, HERE, tmp_path / "release") == "msgpack._cmsgpack"
    assert (tmp_path / "release/sqlite_vec/vec0.so").exists() and (tmp_path / "release/apsw").exists()


def test_without_a_wheel_the_bundle_still_runs_on_the_oldest_python(tmp_path, oldest_python):
    target = Platform("3.10", "x86_64", ".cpython-310-x86_64-linux-gnu.so", 35)
    assert msgpack_in_bundle(oldest_python, target, tmp_path / "release") == "msgpack.fallback"


def test_another_kind_of_server_gets_the_wheel_built_for_it(index):
    offer_wheel(
        index, "msgpack", version("msgpack"), f"_cmsgpack{ARM.extension_suffix}", "cp312-cp312-manylinux_2_28_aarch64"
    )
    files = bundle(ARM)
    assert [name for name in files.namelist() if name.endswith(".so")] == [f"msgpack/_cmsgpack{ARM.extension_suffix}"]
    assert "msgpack/fallback.py" in files.namelist()


def test_a_python_like_ours_gets_bytecode_that_it_uses_until_the_source_is_edited(tmp_path):
    def run():
        command = [sys.executable, "-E", "-S", "-B", "-v", "-c", "import h11"]
        return subprocess.run(command, cwd=tmp_path / "release", capture_output=True, text=True)

    bundle(HERE).extractall(tmp_path / "release")
    assert re.search(r"code object from .*release/h11/__pycache__/__init__\..*\.pyc", run().stderr)
    (tmp_path / "release/h11/__init__.py").write_text("print('edited')")
    assert run().stdout == "edited\n"
    assert not any(name.endswith(".pyc") for name in bundle(replace(ARM, python="3.10")).namelist())
