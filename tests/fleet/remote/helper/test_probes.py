import socket

from swarmctl.fleet.remote.helper import probes


def test_two_servers_that_probe_each_other_do_not_retry_in_step(monkeypatch):
    waits = []

    def silent_at_first(address, timeout):
        waits.append(timeout)
        if len(waits) % 2:
            raise TimeoutError
        return socket.socket()

    monkeypatch.setattr(socket, "create_connection", silent_at_first)
    for _ in range(2):
        assert probes.carries_tcp(None, "127.0.0.1", 7700, seconds=60)
    assert len(set(waits)) == len(waits) == 4
