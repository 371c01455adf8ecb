import pytest

from swarmctl.model.swarm.config import RollupRule
from tests.support.replicas import Replicas

RULES = (
    RollupRule("kept/*", every=3600, by=("model",), measure=("tokens",)),
    RollupRule("pruned/*", every=0.2, measure=("tokens",), keep=0.001),
)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    with Replicas(tmp_path_factory.mktemp("replicas"), RULES) as running:
        yield running


@pytest.fixture
def key(request):
    """The tests of a file share their replicas."""
    return request.node.name


@pytest.fixture
def a(replicas):
    return replicas.connect("a1")


@pytest.fixture
def b(replicas):
    return replicas.connect("b1")


@pytest.fixture
def apart(replicas):
    """`with apart():` cuts a off. Afterwards the replicas have synced."""

    class Apart:
        def __enter__(self):
            replicas.sync()
            replicas.cut("a")

        def __exit__(self, *exception):
            replicas.heal()
            replicas.sync()

    return Apart
