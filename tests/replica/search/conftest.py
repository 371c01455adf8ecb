from dataclasses import replace

import psutil
import pytest

from swarmctl.model.swarm.config import Quorum
from swarmctl.model.swarm.scopes import Scope
from swarmctl.replica.settings import read_settings
from tests.support.replicas import Replicas


class Alone(Replicas):
    """One replica, for agents with and without a scope."""

    names = ("a",)

    def __init__(self, folder):
        super().__init__(folder)
        config = read_settings(folder).config
        member = replace(config.members[0], agents=("a1", "a2", "worker-1"))
        scopes = {"worker": Scope(read=("open/*",), write=("open/*",))}
        config = replace(config, members=(member,), quorum=Quorum(1), scopes=scopes)
        (folder / "config.json").write_text(config.to_json())
        self.derived = folder / "data/a/derived"

    def workers(self):
        return psutil.Process(self._processes["a"].pid).children()


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    with Alone(tmp_path_factory.mktemp("search")) as running:
        yield running


@pytest.fixture(scope="module")
def a(replica):
    return replica.connect("a1")


@pytest.fixture(scope="module")
def worker(replica):
    return replica.connect("worker-1")
