"""A connection to a replica that sends whatever it is told to."""

import socket
from contextlib import suppress

from swarmctl.model.limits import FRAME_BYTES, KIB
from swarmctl.protocol.wire.frames import FrameReader, frame


class Raw:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.socket = socket.create_connection((endpoint.host, endpoint.port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = FrameReader(FRAME_BYTES)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.socket.close()

    def admitted(self, agent):
        """As the operator if `agent` is None."""
        caller = self.endpoint.caller(agent)
        try:
            caller.accept(self.ask(caller.prove(self.ask(caller.hello))))
        except BaseException:
            self.socket.close()
            raise
        return self

    def ask(self, message):
        self.send(frame(message))
        return self.receive()

    def send(self, data):
        with suppress(ConnectionError):
            self.socket.sendall(data)

    def receive(self):
        """None once the replica has hung up."""
        while (message := self._reader.next()) is None:
            if not (data := self._read()):
                return None
            self._reader.feed(data)
        return message

    def last_words(self):
        """Stop sending, and return all that the replica says before it hangs up."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        return b"".join(iter(self._read, b""))

    def _read(self):
        try:
            return self.socket.recv(256 * KIB)
        except ConnectionError:
            return b""
