import pytest

from swarmctl.fleet.supervisor.confined.disk_guard import DiskSpace, Usage, culprit

MIB = 1 << 20


@pytest.mark.parametrize(
    ("free", "usages", "chosen"),
    [
        (2000, {"holds-a-model": (1, 15_000), "runaway": (900, 900)}, "runaway"),
        (2000, {"slow-leak": (1, 15_000), "busy": (20, 200)}, "slow-leak"),
        (2000, {"finished": (0, 15_000), "small": (20, 20)}, None),
        (30, {"finished": (0, 15_000), "small": (20, 20)}, "small"),
        (0, {"tiny": (0.1, 0.1)}, None),
    ],
)
def test_only_an_agent_that_is_filling_the_disk_is_chosen(free, usages, chosen):
    usages = {name: Usage(*(int(size * MIB) for size in sizes)) for name, sizes in usages.items()}
    assert culprit(usages, DiskSpace(free * MIB, 2048 * MIB, 0)) == chosen
