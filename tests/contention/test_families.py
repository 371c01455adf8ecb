import pytest

from swarmctl.contention.families import find_families
from swarmctl.contention.findings import Family, Figures


@pytest.mark.parametrize(
    ("keys", "patterns"),
    [
        (["task/1/status", "task/22/status", "task/1/owner", "task/2/owner"], ["task/*/owner", "task/*/status"]),
        (["status/agent-1", "status/agent-12"], ["status/agent-*"]),
        (["job:3f2a-77c1:lock", "job:ab-09de:lock", "job:c4:lock"], ["job:*:lock"]),
        ([f"user/{name}/cart" for name in ("ann", "bo", "cy", "di", "ed")], ["user/*/cart"]),
        (["config/model", "config/leases", "tasks/done"], []),
        (["a/done", "b/done", "c/done", "d/done", "e/done"], []),
        (["17", "18"], []),
    ],
)
def test_keys_that_differ_only_by_an_identifier_are_a_family(keys, patterns):
    assert [family.pattern for family in find_families(dict.fromkeys(keys, Figures(1, 1)))] == patterns


def test_a_family_adds_up_its_members():
    figures = {"t/1": Figures(10, 1, 2), "t/2": Figures(20, 3, 4), "other": Figures(99, 99, 99)}
    assert find_families(figures) == [Family("t/*", keys=2, writes=30, conflicts=4, retries=6, waits=0, worst="t/2")]
