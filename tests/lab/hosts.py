"""The lab itself: a switch, an operator, and hosts that can be booted, rebooted, cut off and destroyed."""

import contextlib
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from tests.lab.image import DEBIAN_12, DEBIAN_13, base_image, operator_cache
from tests.support import waiting
from tests.support.forks import LOADING, Forks

TOOLS = ("mmdebstrap", "systemd-nspawn", "ip", "nft", "tcpdump", "ssh", "ssh-keygen", "unshare", "nsenter")
UNDERLAY = "198.18.0"  # set aside for test networks by RFC 2544
OPERATOR_ADDRESS = f"{UNDERLAY}.2"
REPOSITORY = Path(__file__).parents[2]
NO_IPV6 = "for f in /proc/sys/net/ipv6/conf/*/disable_ipv6; do [ ! -e $f ] || echo 1 > $f; done"
NOT_THE_OPERATORS = ("SSH_AUTH_SOCK", "SWARMCTL_INVENTORY")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SETTINGS = {
    "ssh/sshd_config.d": "AuthorizedKeysFile /etc/ssh/authorized/keys\n",
    # These save CPU, which all hosts share: a login starts no service manager anew, and wireguard-go does not spin.
    "systemd/logind.conf.d": "[Login]\nUserStopDelaySec=infinity\n",
    "systemd/system/wg-quick@.service.d": "[Service]\nEnvironment=GOMAXPROCS=1\n",
}
LOADING_SSH = """
import swarmctl.fleet.remote.site, swarmctl.ops.doctor.server_checks
from swarmctl.fleet.remote.connection.helper_start import helper_code
helper_code(compiled=True), helper_code(compiled=False)
"""


def why_no_lab():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the lab needs root on Linux"
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        return f"the lab needs {', '.join(missing)}; .ci/run names the Debian packages"
    return None


def wait_for(condition, what, seconds=90):
    return waiting.wait_for(condition, what, seconds)


def run(*command, check=True, input="", timeout=300, **options):
    done = subprocess.run(
        [str(part) for part in command], input=input, capture_output=True, text=True, timeout=timeout, **options
    )
    assert not (check and done.returncode), f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


class Host:
    def __init__(self, lab, number):
        self.lab = lab
        self.name = f"node-{number}"
        self.suite = DEBIAN_13 if number == 3 else DEBIAN_12
        self.address = f"{UNDERLAY}.{10 + number}"
        self.netns = f"{lab.id}-{self.name}"
        self.folder = lab.folder / self.name
        self.cgroup = lab.cgroup / self.name
        self._supervisor = None

    def boot(self):
        """Start a bare host, with a new identity. `wait_until_up` must follow."""
        for part in ("work", "root", "upper/etc/ssh", "upper/etc/ssh/authorized"):
            (self.folder / part).mkdir(parents=True)
        etc = self.folder / "upper/etc"
        (etc / "machine-id").write_text(uuid.uuid4().hex + "\n")
        (etc / "hostname").write_text(self.name + "\n")
        (etc / "hosts").write_text(f"127.0.0.1 localhost {self.name}\n")
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", etc / "ssh/ssh_host_ed25519_key")
        shutil.copy(self.lab.ssh / "id.pub", etc / "ssh/authorized/keys")
        for folder, text in SETTINGS.items():
            (etc / folder).mkdir(parents=True)
            (etc / folder / "lab.conf").write_text(text)
        self.lab.plug_in(self.netns, self.name, self.address)
        self.cgroup.mkdir(parents=True)
        image = base_image(self.suite)
        script = [Path(__file__).with_name("boot.sh"), image, self.folder, self.name, self.netns, self.cgroup]
        with open(self.folder / "console.log", "w") as log:
            self._supervisor = subprocess.Popen(
                ["unshare", "--mount", "--propagation", "private", "sh", *script],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_up(self):
        def listening():
            assert self._supervisor is None or self._supervisor.poll() is None, (
                self.folder / "console.log"
            ).read_text()
            return self._init() and run("ip", "netns", "exec", self.netns, "ss", "-Hltn", "sport", "22").stdout

        wait_for(listening, f"sshd on {self.name}")
        wait_for(lambda: self.sh("systemctl is-active systemd-user-sessions || :") == "active", "logins")

    @property
    def host_key(self):
        return " ".join((self.folder / "upper/etc/ssh/ssh_host_ed25519_key.pub").read_text().split()[:2])

    def sh(self, script, **options):
        """Run a script as root on the host, by its console, as it were: this works when the network does not."""
        command = ["nsenter", "--all", "--target", self._init(), "sh", "-ec", script]
        return run(*command, env={"PATH": SYSTEM_PATH}, **options).stdout.strip()

    def configure_sshd(self, setting):
        self.sh("cat >> /etc/ssh/sshd_config.d/lab.conf; systemctl restart ssh", input=setting + "\n")

    def remove_python(self):
        self.sh("dpkg --remove python3 python3-minimal; test ! -e /usr/bin/python3")

    def remove_dbus(self):
        self.sh("systemctl mask --now dbus.socket dbus.service 2>&1; rm -f /run/dbus/system_bus_socket")

    def reloads(self):
        """How often systemd has read all its units again."""
        return int(self.sh("journalctl --sync; journalctl _PID=1 | grep -cE 'Reloading\\.+$' || :"))

    def reboot(self):
        # Entering a host while it shuts down hangs the reboot, so ask by signal and watch from outside.
        before = self._init()
        run("kill", "-s", "RTMIN+5", before)
        wait_for(lambda: self._init() not in (None, before), f"{self.name} to reboot")
        self.wait_until_up()

    @contextlib.contextmanager
    def dropping(self, match, verdict="drop"):
        """Drop, or reject, the arriving packets that an nftables expression matches."""
        chain = f"chain input {{ type filter hook prerouting priority -500; {match} {verdict}; }}"
        self.sh("nft -f -", input=f"table inet lab {{\n{chain}\n}}\n")
        try:
            yield
        finally:
            self.sh("nft delete table inet lab")

    @contextlib.contextmanager
    def unplugged(self):
        """Nothing gets in, or out."""
        run("ip", "-n", self.lab.switch, "link", "set", self.name, "nomaster")
        try:
            yield
        finally:
            run("ip", "-n", self.lab.switch, "link", "set", self.name, "master", "switch")

    def cut_off(self):
        """Lose the other servers. The operator still gets through."""
        return self.dropping(f"iifname eth0 ip saddr != {OPERATOR_ADDRESS}")

    def logins(self):
        """How many SSH logins it has accepted."""
        return int(self.sh("journalctl --sync; journalctl -u ssh | grep -c Accepted || :"))

    def destroy(self):
        """Pull the plug and shred the disk."""
        _remove_cgroup(self.cgroup)
        if self._supervisor:
            self._supervisor.wait()
        run("ip", "-n", self.lab.switch, "link", "delete", self.name, check=False)
        run("ip", "netns", "delete", self.netns, check=False)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _init(self):
        with contextlib.suppress(OSError):
            for pid in (self.cgroup / "host/payload/init.scope/cgroup.procs").read_text().split():
                if Path(f"/proc/{pid}/status").read_text().partition("NSpid:")[2].split("\n")[0].split()[-1] == "1":
                    return pid
        return None


class Lab:
    """Everything it makes is named after its id, so that another process can take it down."""

    def __init__(self, id):
        assert id.isalnum(), "a lab's id is letters and digits"
        self.id = f"swarmlab-{id}"
        self.folder = Path("/var/tmp") / self.id
        self.switch = f"{self.id}-switch"
        self.operator = f"{self.id}-operator"
        self.home = self.folder / "home"
        self.ssh = self.home / ".ssh"
        self.ssh_options = ["-F", self.ssh / "config", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
        """For a plain `ssh`, which must not teach swarmctl the hosts' keys."""
        self.cgroup = _cgroup_root() / self.id
        self.hosts = {}
        self._enter = ["nsenter", f"--net=/run/netns/{self.operator}"]
        self._forks = Forks(LOADING + LOADING_SSH, [*self._enter, sys.executable])

    def start(self, numbers=(1, 2, 3)):
        self.ssh.mkdir(parents=True)
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.ssh / "id")
        (self.ssh / "aliases").touch()
        (self.ssh / "config").write_text(
            f"Include {self.ssh}/aliases\n"
            f"Host *\n  User root\n  IdentityFile {self.ssh}/id\n  IdentityAgent none\n"
            f"  UserKnownHostsFile {self.ssh}/known_hosts\n  GlobalKnownHostsFile /dev/null\n"
        )
        run("ip", "netns", "add", self.switch)
        run("ip", "-n", self.switch, "link", "add", "switch", "up", "type", "bridge")
        self.plug_in(self.operator, "operator", OPERATOR_ADDRESS)
        return self.add_hosts(*numbers)

    def add_hosts(self, *numbers):
        hosts = [Host(self, number) for number in numbers]
        for host in hosts:
            self.hosts[host.name] = host
            host.boot()
        for host in hosts:
            host.wait_until_up()
        aliases = (f"Host {host.name}\n  HostName {host.address}\n" for host in self.hosts.values())
        (self.ssh / "aliases").write_text("".join(aliases))
        return hosts

    def plug_in(self, netns, port, address):
        run("ip", "netns", "add", netns)
        for namespace in (netns, self.switch):  # or IPv6 neighbour discovery would fill the captures
            run("ip", "netns", "exec", namespace, "sh", "-c", NO_IPV6)
        outside = f"link add {port} up master switch type veth peer eth0 netns {netns}\n"
        run("ip", "-n", self.switch, "-batch", "-", input=outside)
        # A replacement host gets its predecessor's MAC, or its neighbours' ARP caches would hide it for a while.
        mac = f"02:00:00:00:00:{int(address.rpartition('.')[2]):02x}"
        inside = f"link set lo up\nlink set eth0 address {mac} up\naddress add {address}/24 dev eth0\n"
        run("ip", "-n", netns, "-batch", "-", input=inside)

    def as_operator(self, *command, **variables):
        """The command line that runs a command on the operator's machine."""
        unset = [f"--unset={name}" for name in NOT_THE_OPERATORS]
        settings = [f"{name}={value}" for name, value in self._variables(variables).items()]
        return [*self._enter, "env", *unset, *settings, *map(str, command)]

    def python(self, *arguments, cwd, **variables):
        """Run Python, with `-m` or `-c`, on the operator's machine."""
        env = {name: value for name, value in os.environ.items() if name not in NOT_THE_OPERATORS}
        return self._forks.run(map(str, arguments), env=env | self._variables(variables), cwd=cwd, timeout=300)

    def _variables(self, own):
        usual = {
            "HOME": self.home,
            "SWARMCTL_HOME": self.home / "state",
            "SWARMCTL_SSH_CONFIG": self.ssh / "config",
            "XDG_CACHE_HOME": operator_cache(),
        }
        return {name: str(value) for name, value in (usual | own).items()}

    def destroy(self):
        self._forks.close()
        for host in self.hosts.values():
            host.destroy()
        _remove_cgroup(self.cgroup)
        for netns in Path("/run/netns").glob(f"{self.id}-*"):
            run("ip", "netns", "delete", netns.name)
        shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def temporary_lab(numbers=(1, 2, 3)):
    id = uuid.uuid4().hex[:8]
    lab = Lab(id)
    # Should this process be killed, the pipe closes and the lab still goes away.
    sweep = ["sh", "-c", 'read -r _ || exec "$@"', "-", sys.executable, "-m", "tests.lab", "down", id]
    sweeper = subprocess.Popen(sweep, stdin=subprocess.PIPE, cwd=REPOSITORY, start_new_session=True)
    try:
        lab.start(numbers)
        yield lab
    finally:
        lab.destroy()
        sweeper.communicate(b"done\n")


def _cgroup_root():
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    return next(Path(point) for _, point, kind, *_ in mounts if kind == "cgroup2")


def _remove_cgroup(cgroup):
    """End exactly the processes that the lab started there."""
    if cgroup.exists():
        (cgroup / "cgroup.kill").write_text("1")
        wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), f"{cgroup} to empty")
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)
