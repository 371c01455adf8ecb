"""An agent's view of its replica's HTTP side."""

import http.client
import json

from swarmctl.protocol.wire.handshake import http_token


class Api:
    def __init__(self, swarm, agent="agent-1", bearer=None):
        endpoint = swarm.endpoint(agent)
        self.address = (endpoint.host, endpoint.port)
        self.token = http_token(endpoint.secret, bearer or agent)
        self.environment = {"SWARMCTL_URL": f"http://{endpoint.host}:{endpoint.port}", "SWARMCTL_TOKEN": self.token}
        self.connection = http.client.HTTPConnection(*self.address, timeout=60)

    def request(self, method, path, body=None):
        self.connection.request(method, path, body, {"Authorization": f"Bearer {self.token}"})
        return self.connection.getresponse()

    def __call__(self, op, /, status=200, **arguments):
        """`status` is the one to insist on, or a tuple of them. A pending write passes for 200 once it commits."""
        response = self.request("POST", f"/v1/{op}", json.dumps(arguments))
        body = json.load(response)
        if (status, response.status) == (200, 202) and op != "wait" and "receipt" in body:
            return body | self("wait", key=body["key"], receipt=body["receipt"], timeout=30)
        assert response.status in (status if isinstance(status, tuple) else (status,)), (response.status, body)
        return body

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.connection.close()
