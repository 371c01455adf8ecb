"""From bare servers to a swarm and back, with what goes wrong on the way."""

import json
import os
import subprocess

import pytest

from tests.lab.desk import SWARMCTL, Operator
from tests.lab.hosts import NO_IPV6, run, wait_for

pytestmark = pytest.mark.lab

TRACES = """
find /etc /opt /var/lib /run /sys/class/net -name '*swarmctl*' -o -name '*sw-lab*'
grep swarmctl /etc/passwd /etc/group || :
"""


def assert_no_trace(lab):
    # The helper removes its lock file a moment after the command has ended.
    wait_for(lambda: not any(host.sh(TRACES) for host in lab.hosts.values()), "the servers to be bare", seconds=30)


@pytest.fixture
def swarmctl(lab):
    return Operator(lab)


def test_an_unknown_host_key_is_shown_and_not_trusted_unasked(lab):
    swarmctl = Operator(lab, "newcomer")
    fingerprint = lab.hosts["node-1"].sh("ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key").split()[1]
    refusal = swarmctl("up", status=None)
    assert refusal.returncode and fingerprint in refusal.stderr and "--accept-host-keys" in refusal.stderr
    assert not (swarmctl.folder / "state/known_hosts").exists()
    assert_no_trace(lab)


@pytest.mark.parametrize(("answer", "questions", "status"), [("y", 3, 0), ("n", 1, 3)])
def test_at_a_terminal_the_user_is_asked_about_each_key(lab, answer, questions, status):
    swarmctl, (keyboard, terminal) = Operator(lab, f"says-{answer}"), os.openpty()
    with open(keyboard, "wb", buffering=0) as typing, open(terminal, "rb") as stdin:
        typing.write(f"{answer}\n".encode() * 3)
        command = lab.as_operator(*SWARMCTL, "doctor", **swarmctl.variables)
        done = subprocess.run(command, cwd=swarmctl.folder, stdin=stdin, capture_output=True, text=True, timeout=120)
    assert (done.stderr.count("[y/N]"), done.returncode) == (questions, status)
    assert (swarmctl.folder / "state/known_hosts").exists() == (answer == "y")


def test_a_changed_host_key_is_refused_despite_the_flag(lab):
    swarmctl = Operator(lab, "deceived")
    swarmctl("doctor", "--accept-host-keys")
    pins, one, two = swarmctl.folder / "state/known_hosts", lab.hosts["node-1"], lab.hosts["node-2"]
    pins.write_text(pins.read_text().replace(one.host_key, two.host_key))
    refusal = swarmctl("up", "--accept-host-keys", status=1).stderr
    assert f"node-1: The host key of {one.address} has changed" in refusal
    assert_no_trace(lab)


def test_a_dry_run_shows_diffs_and_touches_nothing(lab, swarmctl):
    plan = swarmctl("up", "--dry-run", "--accept-host-keys").stdout
    assert "wireguard-tools" in plan and "+Address = 10.77.0.2/24" in plan and "+User=swarmctl-lab" in plan
    assert_no_trace(lab)
    assert not lab.hosts["node-1"].sh("command -v wg || :")


def test_each_unreachable_server_is_named_with_its_cause(lab, swarmctl):
    swarmctl.edit(servers={"a": "stranger@node-1", "b": "node-2:2222", "c": "node-3"})
    refusal = swarmctl("up", "--accept-host-keys", status=1).stderr
    assert "a: SSH refused the login of stranger@" in refusal
    assert "b: SSH to root@198.18.0.12 port 2222 failed: connection refused" in refusal
    assert set(swarmctl.failed_checks()) == {("ssh", "a"), ("ssh", "b")}
    assert_no_trace(lab)


def test_a_jump_host_and_an_agent_work_as_they_do_for_ssh(lab, swarmctl):
    socket, config = lab.folder / "agent", swarmctl.folder / "ssh_config"
    config.write_text(
        f"Host hidden  # only node-1 may reach it\n  HostName {lab.hosts['node-2'].address}\n  ProxyJump node-1\n"
        f"Host *\n  User root\n  IdentityFile /nonexistent\n  IdentityAgent {socket}\n  UserKnownHostsFile none\n"
        f"  GlobalKnownHostsFile none\n  Include {lab.ssh}/aliases\n"
    )
    swarmctl.edit(servers={"a": "hidden"})
    with swarmctl.spawn("ssh-agent", "-D", "-a", socket) as agent:
        try:
            wait_for(socket.exists, "the agent")
            swarmctl.run("ssh-add", lab.ssh / "id", SSH_AUTH_SOCK=socket)
            with lab.hosts["node-2"].dropping(f"iifname eth0 ip saddr != {lab.hosts['node-1'].address}"):
                assert swarmctl.json("doctor", "--accept-host-keys", SWARMCTL_SSH_CONFIG=config)["healthy"]
        finally:
            agent.terminate()


def test_the_configured_key_is_offered_first_however_many_the_agent_holds(lab, swarmctl):
    socket, config = lab.folder / "crowded-agent", swarmctl.folder / "crowded_config"
    config.write_text(f"IdentityAgent {socket}\nInclude {lab.ssh}/config\n")
    others = [lab.folder / f"key-{number}" for number in range(7)]
    for key in others:
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    swarmctl.edit(servers={"a": "node-3"})
    with swarmctl.spawn("ssh-agent", "-D", "-a", socket) as agent:
        try:
            wait_for(socket.exists, "the agent")
            swarmctl.run("ssh-add", *others, lab.ssh / "id", SSH_AUTH_SOCK=socket)
            assert swarmctl.json("doctor", "--accept-host-keys", SWARMCTL_SSH_CONFIG=config)["healthy"]
        finally:
            agent.terminate()


def test_sudo_may_want_a_password_or_refuse(lab, swarmctl):
    lab.hosts["node-1"].sh(
        "useradd -m -G sudo -s /bin/bash careful; echo 'careful:pass word$' | chpasswd; useradd -m -p '*' guest\n"
        "sed -i '1i echo Welcome back' /home/careful/.bashrc"
    )
    swarmctl.edit(servers={"a": "careful@node-1"})
    assert "SWARMCTL_SUDO_PASSWORD" in swarmctl.failed_checks()["sudo", "a"]["cure"]
    assert "refused the password" in swarmctl.failed_checks(SWARMCTL_SUDO_PASSWORD="wrong")["sudo", "a"]["detail"]
    assert "pass word" not in swarmctl("doctor", SWARMCTL_SUDO_PASSWORD="pass word$").stdout
    lab.hosts["node-1"].sh("cat > /etc/sudoers.d/guest", input="Defaults:guest !authenticate\nguest ALL=/bin/true\n")
    swarmctl.edit(servers={"a": "guest@node-1"})
    assert "could not run a command as root" in swarmctl.failed_checks()["sudo", "a"]["detail"]


def test_one_machine_under_two_names_is_refused(lab, swarmctl):
    swarmctl.edit(servers={"a": "node-1", "b": lab.hosts["node-1"].address, "c": "node-3"})
    assert "b: It is the same machine as a." in swarmctl("up", "--accept-host-keys", status=1).stderr


def test_doctor_finds_a_closed_udp_port_before_the_first_up(lab, swarmctl):
    with lab.hosts["node-3"].dropping("udp dport 51820"):
        failed = swarmctl.failed_checks()
    assert set(failed) == {("udp-port", "node-3")} and "51820/udp" in failed["udp-port", "node-3"]["cure"]


def test_doctor_accepts_endpoints_of_both_kinds(lab, swarmctl):
    """node-1 has no IPv6. WireGuard needs only one of two servers to reach the other."""
    dual = {name: lab.hosts[name] for name in ("node-2", "node-3")}
    for name, host in dual.items():
        enable = f"echo 0 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6; ip a add fd00::{name[-1]}/64 dev eth0 nodad"
        run("ip", "netns", "exec", host.netns, "sh", "-ec", enable)
    try:
        swarmctl.edit(servers=swarmctl.inventory["servers"] | {"node-2": {"ssh": "node-2", "endpoint": "fd00::2"}})
        checks = swarmctl.json("doctor", "--accept-host-keys")["checks"]
        assert [check["state"] for check in checks if check["name"] == "udp-port"] == ["ok"] * 3
    finally:
        for host in dual.values():
            run("ip", "netns", "exec", host.netns, "sh", "-c", NO_IPV6)


def test_of_two_ups_at_once_one_is_refused_and_an_interrupted_one_finishes_when_run_again(lab, swarmctl):
    swarmctl("doctor", "--accept-host-keys")
    lab.hosts["node-3"].remove_python()
    host = lab.hosts["node-1"]
    busy = 'import fcntl, time; fcntl.lockf(file := open("/var/lib/dpkg/lock-frontend", "w"), 2); time.sleep(600)'
    host.sh(f"systemd-run --unit updating python3 -c '{busy}'")
    wait_for(lambda: host.sh("lslocks | grep lock-frontend || :"), "apt's lock to be taken")
    with swarmctl.spawn(*SWARMCTL, "up") as first:
        try:
            wait_for(lambda: host.sh("pgrep apt-get || :"), "packages")
            assert "has been changing this swarm" in swarmctl("up", status=1).stderr
        finally:
            first.kill()
    host.sh("systemctl stop updating")
    assert swarmctl.up()
    assert swarmctl.json("status")["healthy"] and swarmctl.up() == []


def test_no_private_key_or_secret_reaches_the_operator_or_a_log(lab, swarmctl):
    swarmctl.up()
    host = lab.hosts["node-1"]
    secrets = [host.sh("wg show sw-lab private-key"), host.sh("head -1 /etc/swarmctl/lab/secret")]
    host.sh("echo '# an edit' >> /etc/wireguard/sw-lab.conf")
    commands = [("up", "--dry-run"), ("up",), ("mesh", "render"), ("inspect", "mesh"), ("doctor",), ("logs",)]
    outputs = [swarmctl(*command, "--json") for command in commands]
    assert "-# an edit" in outputs[0].stdout
    seen = "".join(done.stdout + done.stderr for done in outputs) + host.sh("journalctl -a; ps -efww")
    assert all(len(secret) > 30 and secret not in seen for secret in secrets)
    rendered = json.loads(outputs[2].stdout)["configs"]["node-1"]
    assert host.sh("grep -v PrivateKey /etc/wireguard/sw-lab.conf") == rendered.strip()
    assert host.sh("stat -c %a /etc/wireguard/sw-lab.conf /etc/swarmctl/lab/secret").split() == ["600", "640"]


def test_logs_come_from_the_journal_and_can_be_followed(lab, swarmctl):
    swarmctl.up()
    with swarmctl.spawn(*SWARMCTL, "logs", "-f", "-n", "1", "agent-1") as follower:
        try:
            past = follower.stdout.readline()
            lab.hosts["node-1"].sh("systemctl restart swarmctl-lab@agent-1")
            fresh = follower.stdout.readline()
            assert "agent-1" in past and "agent-1" in fresh and fresh != past
        finally:
            follower.terminate()
    wait_for(lambda: not lab.hosts["node-1"].sh("pgrep journalctl || :"), "the server's follower to end")


def test_a_large_value_passes_through_the_relay(lab, swarmctl):
    lab.hosts["node-1"].configure_sshd("AllowTcpForwarding no")
    swarmctl.up()
    script = (
        "import os, swarmctl\nwith swarmctl.connect(agent='agent-1', inventory='swarm.yaml') as swarm:\n"
        "    swarm.put('large', value := os.urandom(1_000_000))\n    print(swarm.get('large').value == value)"
    )
    assert swarmctl.python(script) == "True\n"


def test_down_keeps_data_and_purge_removes_only_what_is_ours(lab, swarmctl):
    host = lab.hosts["node-2"]
    swarmctl.up()
    swarmctl("put", "kept", "41")
    swarmctl("down")
    host.reboot()
    assert not host.sh("pgrep -u swarmctl-lab || :")

    wg0 = f"[Interface]\nPrivateKey = {host.sh('wg genkey')}\nListenPort = 51000\nAddress = 10.9.0.1/24\n"
    host.sh("cat > /etc/wireguard/wg0.conf; systemctl start wg-quick@wg0", input=wg0)
    host.sh("nft add table inet mine; nft add chain inet mine input")
    host.sh("cd /var/lib/swarmctl/lab; mkdir backups 'a*'; touch backups/monday 'a*/lock'; ln -s agent-2 link")
    theirs = "wg showconf wg0; ip -br address show wg0; cat /etc/wireguard/wg0.conf; nft list ruleset"
    before = host.sh(theirs)
    swarmctl.edit(mesh={"port": 51000})
    assert "node-2: UDP port 51000 is in use" in swarmctl("up", status=1).stderr
    swarmctl.edit(mesh={"port": 51820})
    swarmctl.up()
    assert swarmctl.json("get", "kept", "--agent", "agent-2")["value"] == 41

    assert "--yes" in swarmctl("down", "--purge", status=2).stderr
    swarmctl("down", "--purge", "--yes")
    assert (
        host.sh("cd /var/lib/swarmctl/lab; echo * backups/*; rm -r /var/lib/swarmctl")
        == "a* backups link backups/monday"
    )
    assert_no_trace(lab)
    assert host.sh(theirs) == before
