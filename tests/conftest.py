"""Fixtures for real local swarms. They import the operator's side only when used, so that the tests of the
server-side code also run where that is not installed."""

import compileall
import gc
import os
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import swarmctl
from swarmctl.testing.plugin import local_swarm as local_swarm
from tests.support.cli import Cli
from tests.support.waiting import is_running, wait_for

_COMPUTING = [Path(__file__).with_name(folder) for folder in ("api", "model", "protocol", "sim")]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(item.path.is_relative_to(folder) for folder in _COMPUTING):
            item.add_marker(pytest.mark.computing)


def pytest_collection_finish():
    """The simulator makes many objects and little garbage, and what was imported is no garbage at all."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI", "").lower() in ("true", "1"):
        report.outcome, report.longrepr = "failed", f"CI must run every test. {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True, scope="session")
def _plain_terminal():
    """Output must not depend on the terminal that runs the tests, nor on the one that xdist pretends to have."""
    for name in ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True, scope="session")
def _compiled():
    """As an installed package is. Else each new swarm, and perhaps each command, would compile it again."""
    compileall.compile_dir(swarmctl.__path__[0], quiet=2)


@pytest.fixture(autouse=True)
def swarmctl_home(tmp_path_factory, monkeypatch):
    """No test sees the user's own swarms, and none leaves one running."""
    for name in ("INVENTORY", "AGENT", "CONFIG", "URL", "TOKEN"):
        monkeypatch.delenv(f"SWARMCTL_{name}", raising=False)
    with _temporary_home(tmp_path_factory) as home:
        monkeypatch.setenv("SWARMCTL_HOME", str(home))
        yield home


@pytest.fixture
def cli(tmp_path, swarmctl_home):
    runner = Cli(tmp_path, {"SWARMCTL_HOME": str(swarmctl_home)})
    yield runner
    runner.close()


@pytest.fixture
def make_swarm(tmp_path_factory, swarmctl_home):
    with _swarm_factory(tmp_path_factory, swarmctl_home) as factory:
        yield factory


@pytest.fixture(scope="module")
def make_module_swarm(tmp_path_factory):
    with _temporary_home(tmp_path_factory) as home, _swarm_factory(tmp_path_factory, home) as factory:
        yield factory


@pytest.fixture
def swarm(make_swarm):
    return make_swarm(3)


@contextmanager
def _swarm_factory(tmp_path_factory, home):
    from tests.support.swarm import LocalSwarm

    made = []

    def make(agents=3, servers=3, up=True, name=None, **fields):
        swarm = LocalSwarm(tmp_path_factory.mktemp("project"), home, name or f"test-{len(made) + 1}")
        made.append(swarm)
        swarm.edit(servers=servers, agents=agents, **fields)
        if up:
            swarm.link_release(tmp_path_factory.getbasetemp() / "releases")
            swarm.up()
        return swarm

    yield make
    for swarm in made:
        swarm.close()


@contextmanager
def _temporary_home(tmp_path_factory):
    # Not mktemp, which lists its folder each time: most tests never make anything here.
    home = tmp_path_factory.getbasetemp() / f"home-{os.urandom(6).hex()}"
    try:
        yield home
    finally:
        if home.exists():
            _kill_all_in(home)
            shutil.rmtree(home, ignore_errors=True)


def _kill_all_in(home):
    """By the folder in their arguments or environment, since a test may have wrecked the swarm's own records."""
    marks = {"cmdline": os.fsencode(f"\0--config\0{home}/"), "environ": os.fsencode(f"SWARMCTL_CONFIG={home}/")}

    def kill_round():
        found = False
        for pid in filter(str.isdigit, os.listdir("/proc")):
            for part, mark in marks.items():
                with suppress(OSError), open(f"/proc/{pid}/{part}", "rb") as file:
                    if mark in file.read() and is_running(pid):
                        os.kill(int(pid), signal.SIGKILL)
                        found = True
        return found

    wait_for(lambda: not kill_round(), "the swarm's processes to end")
