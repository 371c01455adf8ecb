"""One swarm is grown, shrunk, moved, upgraded and backed up, while agents write and a ledger is kept."""

import pytest

from tests.lab.desk import Operator
from tests.lab.load import Load, content
from tests.support.released import edited_swarmctl
from tests.support.sizes import AGENTS

pytestmark = [pytest.mark.lab, pytest.mark.sized]

STAYING = ["agent-1", "agent-2", "agent-3"]
AT_FIRST, AT_LAST = AGENTS * 3 // 5, AGENTS * 2 // 5


@pytest.fixture(scope="module")
def swarmctl(lab):
    operator = Operator(lab, agents={"count": AT_FIRST})
    operator.up()
    return operator


def placement(swarmctl):
    return {name: replica["server"] for name, replica in swarmctl.replicas().items()}


def versions(swarmctl):
    return {replica["version"] for replica in swarmctl.replicas().values()}


def test_it_grows_and_shrinks(swarmctl):
    first = placement(swarmctl)
    with Load(swarmctl, "scaling", [*STAYING, f"agent-{AT_FIRST}"]) as load:
        swarmctl.edit(agents={"count": AGENTS})
        swarmctl.up()
        grown = placement(swarmctl)
        assert len(grown) == AGENTS and first.items() <= grown.items()
        swarmctl("incr", "by-a-newcomer", "7", "--agent", f"agent-{AGENTS}")
        load.wait_for_writes()

        swarmctl.edit(agents={"count": AT_LAST})
        swarmctl.up("--yes")
        load.wait_for_writes(STAYING)
    shrunk = placement(swarmctl)
    assert len(shrunk) == AT_LAST and shrunk.items() <= first.items()
    load.assert_kept(f"agent-{AT_LAST}")
    assert swarmctl.json("get", "by-a-newcomer")["value"] == 7


def test_a_server_is_replaced(lab, swarmctl):
    before = placement(swarmctl)
    lab.add_hosts(4)
    with Load(swarmctl, "replacement", STAYING) as load:
        swarmctl.edit(servers={name: name for name in ("node-1", "node-2", "node-4")})
        swarmctl("run", "replace-server", "--yes", "--accept-host-keys")
        assert lab.hosts["node-4"].logins() <= 2  # one for all the steps, and one by the writers
        load.wait_for_writes([agent for agent in STAYING if before[agent] != "node-3"])
    assert placement(swarmctl) == {name: server.replace("node-3", "node-4") for name, server in before.items()}
    assert not lab.hosts["node-3"].sh("ls /etc/wireguard; ls /var/lib | grep swarmctl || :")
    load.assert_kept("agent-3")
    assert swarmctl.up() == []


def test_a_new_version_rolls_out_and_a_broken_one_rolls_back(lab, swarmctl, tmp_path):
    [old] = versions(swarmctl)
    newer = edited_swarmctl(tmp_path / "newer", "model/release.py", f'"{old}"', f'"{old}.post1"')
    broken = edited_swarmctl(
        tmp_path / "broken", "replica/__main__.py", "\nimport ", '\nraise SystemExit("a bug")\nimport '
    )
    with Load(swarmctl, "upgrade", STAYING) as load:
        swarmctl.up(**newer)
        assert versions(swarmctl) == {f"{old}.post1"}
        load.wait_for_writes()

        before = swarmctl.replicas()
        assert "a bug" in swarmctl("up", "--yes", status=1, **broken).stderr
        load.wait_for_writes()
    swarmctl.wait_until_healthy()
    after = swarmctl.replicas()
    assert {replica["version"] for replica in after.values()} == {f"{old}.post1"}
    assert {replica["server"] for name, replica in after.items() if replica["pid"] != before[name]["pid"]} == {"node-1"}
    load.assert_kept(f"agent-{AT_LAST}")
    assert swarmctl.up(**newer) == []


def test_a_backup_restores_into_a_local_swarm_with_the_same_content(lab, swarmctl):
    live, quiet = swarmctl.folder / "live.backup", swarmctl.folder / "quiet.backup"
    with Load(swarmctl, "backup", STAYING) as load:
        before_the_backup = {entry["key"] for entry in load.entries() if entry["committed"]}
        swarmctl("backup", live)
        load.wait_for_writes()
    load.assert_kept("agent-1")
    swarmctl("backup", quiet)

    local = Operator(lab, "local", name="copy", servers={"a": "local", "b": "local"}, agents={"count": 2})
    restored = []
    for backup in (live, quiet):
        try:
            local.up()
            local("restore", backup)
            restored.append(content(local, "agent-2"))
        finally:
            local("down", "--purge", "--yes")
    assert before_the_backup <= restored[0].keys()
    assert restored[1] == content(swarmctl, "agent-1")
