from swarmctl.cli.views.contention_text import answer
from swarmctl.contention.findings import ContentionReport
from swarmctl.contention.live.replica_cost import ReplicaUsage, replica_cost

MIB, FREE = 1024**2, 100 * 1024**3


def lines_for(usages):
    report = ContentionReport("test", None, 0, [], 0, [], [], None, 0.0, [], replica_cost=replica_cost(usages, 12))
    return dict(answer(report))


def swarm(each, disk_bytes, cores):
    """Three servers. The first replica of each is its decider, and twice as busy."""
    return [ReplicaUsage(server, disk_bytes, FREE, cores * (1 + (n == 0))) for server in "abc" for n in range(each)]


def test_the_report_says_what_the_copies_take_and_what_sharing_would_save():
    line = lines_for(swarm(10, 100 * MIB, 0.1))["Replicas"]
    assert "The 30 take 2.9 GiB of disk, and have averaged 3.30 of 12 cores" in line
    assert "would keep 3, and save 2.6 GiB and up to 2.70 cores" in line


def test_either_disk_or_cpu_is_reason_enough_and_cheap_copies_get_no_word():
    assert lines_for(swarm(10, MIB, 0.1)) and lines_for(swarm(10, 100 * MIB, 0.001))
    assert lines_for(swarm(10, MIB, 0.001)) == lines_for(swarm(1, 10_000 * MIB, 2)) == {}
