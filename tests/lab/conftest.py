import pytest

from tests.lab.hosts import temporary_lab, why_no_lab

BUSY = ("test_agents.py", "test_day_two.py", "test_many_replicas.py")
"""These have many replicas or much load, so they take turns: two would starve each other. The rest mostly wait."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("lab"):
            item.add_marker(pytest.mark.xdist_group("busy" if item.path.name in BUSY else item.path.stem))


@pytest.fixture(scope="module")
def lab():
    """Three bare servers. The tests of one file share them, and each leaves them working."""
    if reason := why_no_lab():
        pytest.skip(reason)
    with temporary_lab() as running:
        yield running
