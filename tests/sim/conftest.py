import math

import pytest

from tests.sim.cluster import Cluster, swarm_config
from tests.sim.oracle import Oracle


@pytest.fixture
def simulate():
    """Makes a running cluster, which the oracle watches as it does a seed's."""
    made = []

    def make(replicas, seed=0, step_limit=math.inf, **settings):
        made.append(Cluster(swarm_config(replicas, **settings), seed, Oracle(), step_limit))
        return made[-1].start()

    yield make
    for cluster in made:
        cluster.close()
