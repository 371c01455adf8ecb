"""Real SSH over loopback, with the configuration read by the real `ssh`."""

import asyncio
import contextlib
import shutil
import socket
import subprocess
import sys

import asyncssh
import pytest

from swarmctl.fleet.remote.ssh import pool
from swarmctl.fleet.remote.ssh.config import resolve
from swarmctl.fleet.remote.ssh.connection import connect
from swarmctl.fleet.remote.ssh.host_keys import ChangedHostKey, UnknownHostKey, pin
from swarmctl.model.errors import AccessDenied, InvalidInput, Unavailable

pytestmark = [
    pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH's client"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

PIPE_TO_PORT = """
import os, select, socket, sys
peer = socket.create_connection((sys.argv[1], int(sys.argv[2])))
while True:
    source = select.select([0, peer.fileno()], [], [])[0][0]
    os.write(1 if source else peer.fileno(), os.read(source, 65536) or sys.exit())
"""


def new_key(kind="ssh-ed25519"):
    return asyncssh.generate_private_key(kind)


def public(key):
    return key.export_public_key().decode().strip()


class Jumpable(asyncssh.SSHServer):
    def connection_requested(self, host, port, *origin):
        return host == "127.0.0.1"


class Desk:
    """A user's SSH files, and a server on loopback that they may log in to."""

    def __init__(self, folder):
        self.folder, self.user_key, self.host_key = folder, new_key(), new_key()
        self.pins, self.known_hosts = folder / "pins", folder / "known hosts"
        self.user_key.write_private_key(folder / "id")
        self.user_key.write_public_key(folder / "id.pub")
        (folder / "id").chmod(0o600)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.name = f"[127.0.0.1]:{self.port}"
        self.configure("")

    def configure(self, settings):
        (self.folder / "config").write_text(
            f"{settings}\nHost *\n  HostName 127.0.0.1  # a comment\n  Port {self.port}\n  IdentityAgent none\n"
            f"  IdentityFile {self.folder}/missing\n  IdentityFile %d/id\n  GlobalKnownHostsFile none\n"
            f'  UserKnownHostsFile "{self.known_hosts}" {self.folder}/missing\n'
        )

    def know_the_host(self):
        self.known_hosts.write_text(f"{self.name} {public(self.host_key)}\n")

    def log_in(self, destination="me@box", host_keys=None):
        async def attempt():
            allowed = asyncssh.import_authorized_keys(public(self.user_key))
            options = {"server_host_keys": host_keys or [self.host_key], "authorized_client_keys": allowed}
            async with (
                asyncssh.listen("127.0.0.1", self.port, server_factory=Jumpable, reuse_address=True, **options),
                await connect(await resolve(destination), self.pins) as connection,
            ):
                return connection.get_extra_info("username")

        return asyncio.run(attempt())


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.setenv("SWARMCTL_SSH_CONFIG", str(tmp_path / "config"))
    monkeypatch.setenv("HOME", str(tmp_path))
    return Desk(tmp_path)


def test_an_unknown_key_is_refused_until_it_is_pinned(desk):
    with pytest.raises(UnknownHostKey) as unknown:
        desk.log_in()
    assert desk.host_key.get_fingerprint() in str(unknown.value)
    pin(unknown.value, desk.pins)
    assert desk.log_in() == "me"


@pytest.mark.parametrize("kind", ["ecdsa-sha2-nistp256", "ssh-rsa"])
def test_other_kinds_of_key_can_be_pinned(desk, kind):
    desk.host_key = new_key(kind)
    with pytest.raises(UnknownHostKey) as unknown:
        desk.log_in()
    pin(unknown.value, desk.pins)
    assert desk.log_in() == "me"


@pytest.mark.parametrize("kind", ["ssh-ed25519", "ecdsa-sha2-nistp256"])
@pytest.mark.parametrize("file", ["pins", "known_hosts"])
def test_a_changed_key_is_never_taken_for_an_unknown_one(desk, kind, file):
    getattr(desk, file).write_text(f"{desk.name} {public(desk.host_key)}\n")
    with pytest.raises(ChangedHostKey, match=f"ssh-keygen -f '{getattr(desk, file)}' -R"):
        desk.log_in(host_keys=[new_key(kind)])


def test_the_users_own_file_outranks_a_pin(desk):
    desk.pins.write_text(f"{desk.name} {public(old := new_key())}\n")
    desk.know_the_host()
    assert desk.log_in() == "me"
    with pytest.raises(ChangedHostKey):
        desk.log_in(host_keys=[old])


def test_hashed_names_and_junk_lines_are_read_as_ssh_reads_them(desk):
    desk.know_the_host()
    subprocess.run(["ssh-keygen", "-H", "-f", desk.known_hosts], check=True, capture_output=True)
    desk.known_hosts.write_text("junk\n@nonsense here\n" + desk.known_hosts.read_text())
    assert desk.log_in() == "me"


def test_a_revoked_key_is_refused_even_if_pinned(desk):
    desk.pins.write_text(f"{desk.name} {public(desk.host_key)}\n")
    desk.known_hosts.write_text(f"@revoked * {public(desk.host_key)}\n")
    with pytest.raises(AccessDenied, match="revoked"):
        desk.log_in()


def test_a_host_certificate_is_trusted_through_its_authority(desk):
    authority = new_key()
    desk.known_hosts.write_text(f"@cert-authority * {public(authority)}\n")
    certificate = authority.generate_host_certificate(desk.host_key, "box", principals=["127.0.0.1"])
    assert desk.log_in(host_keys=[(desk.host_key, certificate)]) == "me"
    with pytest.raises(UnknownHostKey):
        desk.log_in()  # a host without one can still be pinned


def test_a_host_key_alias_names_the_key(desk):
    desk.configure("HostKeyAlias other")
    desk.known_hosts.write_text(f"other {public(desk.host_key)}\n")
    assert desk.log_in() == "me"


def test_include_and_a_chain_of_jumps(desk):
    desk.know_the_host()
    (desk.folder / "more").write_text(f"Host box\n  User included\n  ProxyJump a@one,b@two:{desk.port}\n")
    desk.configure(f"Include {desk.folder}/more")
    assert desk.log_in("box") == "included"
    desk.configure("Host box\n  ProxyJump one:1")
    with pytest.raises(Unavailable, match="port 1 failed: connection refused"):
        desk.log_in()


def test_a_circle_of_jumps_is_an_error(desk):
    desk.configure("Host box\n  ProxyJump one\nHost one\n  ProxyJump box")
    with pytest.raises(InvalidInput, match="circle"):
        desk.log_in()


def test_a_proxy_command(desk):
    desk.know_the_host()
    (desk.folder / "pipe.py").write_text(PIPE_TO_PORT)
    desk.configure(f"ProxyCommand {sys.executable} {desk.folder}/pipe.py %h %p")
    assert desk.log_in() == "me"
    desk.configure("ProxyCommand false")
    with pytest.raises(Unavailable):
        desk.log_in()


@contextlib.contextmanager
def agent_holding(key_file, socket_path):
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket_path], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            subprocess.run(["ssh-add", "-q", key_file], env={"SSH_AUTH_SOCK": str(socket_path)}, check=True)
            yield
        finally:
            agent.terminate()


@pytest.mark.parametrize("only", ["yes", "no"])
def test_a_key_with_a_passphrase_works_through_the_agent(desk, monkeypatch, tmp_path_factory, only):
    desk.know_the_host()
    desk.configure(f"IdentityAgent SSH_AUTH_SOCK\nIdentitiesOnly {only}")
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket_path := tmp_path_factory.mktemp("a") / "s"))
    with agent_holding(desk.folder / "id", socket_path):
        subprocess.run(["ssh-keygen", "-qp", "-a1", "-N", "secret words", "-f", desk.folder / "id"], check=True)
        assert desk.log_in() == "me"
    with pytest.raises(AccessDenied, match="ssh-add"):
        desk.log_in()


def test_a_server_that_fails_is_not_dialled_again_at_once(desk, monkeypatch):
    """As a playbook's retries would, until a firewall that limits SSH shut the operator out."""
    monkeypatch.setattr(pool, "REST_SECONDS", [600])
    calls = []

    def hang_up(reader, writer):
        calls.append(writer.close())

    async def retry():
        connections, target = pool.ConnectionPool(desk.pins), await resolve("box")
        async with await asyncio.start_server(hang_up, "127.0.0.1", desk.port):
            for _ in range(10):
                with pytest.raises(Unavailable):
                    await connections.connection(target, lambda: None)

    asyncio.run(retry())
    assert len(calls) == 1


def test_a_mistake_in_the_configuration_is_reported_in_sshs_words(desk):
    desk.configure("HostNmae box")
    with pytest.raises(InvalidInput, match=r"line 1.*hostnmae"):
        desk.log_in()
