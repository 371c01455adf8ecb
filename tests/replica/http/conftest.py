import pytest

from tests.support.http import Api


@pytest.fixture(scope="module")
def shared(make_module_swarm):
    return make_module_swarm(3, rollups=[{"log": "events", "measure": ["n"], "every": "1h"}])


@pytest.fixture
def api(shared):
    with Api(shared) as opened:
        yield opened
