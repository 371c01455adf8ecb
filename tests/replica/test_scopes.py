"""A real replica, shared by a worker that has a scope and a planner that has none."""

import asyncio
import json
from dataclasses import replace
from http.client import HTTPConnection

import pytest

from swarmctl import AccessDenied, Swarm
from swarmctl.api.plan import ask
from swarmctl.client.admin import ReplicaAdmin
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.keys.write import Ticket, Write
from swarmctl.model.swarm.config import Quorum
from swarmctl.model.swarm.scopes import Scope
from swarmctl.protocol.wire.handshake import http_token
from swarmctl.protocol.wire.queries import ListKeys, ReadKey
from swarmctl.protocol.wire.requests import MakeWrite, Request
from swarmctl.replica.scopes import ScopeGuard, states_its_keys
from swarmctl.replica.settings import read_settings
from tests.support.replicas import Replicas

SCOPE = Scope(read=("results/*", "tasks/*"), write=("results/*", "drop/*"))


class Shared(Replicas):
    names = ("a",)

    def __init__(self, folder):
        super().__init__(folder)
        config = read_settings(folder).config
        member = replace(config.members[0], agents=("a1", "planner-1", "worker-1"))
        config = replace(config, members=(member,), quorum=Quorum(1), scopes={"worker": SCOPE})
        (folder / "config.json").write_text(config.to_json())

    def as_operator(self, question):
        async def ask():
            async with ReplicaAdmin(self.endpoint("a1")) as admin:
                return await question(admin)

        return asyncio.run(ask())

    def refusals(self):
        return self.as_operator(lambda admin: admin.status()).refusals

    def post(self, op, **arguments):
        endpoint = self.endpoint("worker-1")
        connection = HTTPConnection(endpoint.host, endpoint.port, timeout=30)
        token = http_token(endpoint.secret, "worker-1")
        connection.request("POST", f"/v1/{op}", json.dumps(arguments), {"Authorization": f"Bearer {token}"})
        with connection.getresponse() as response:
            answer = response.status, json.load(response)
        connection.close()
        return answer


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    with Shared(tmp_path_factory.mktemp("scopes")) as running:
        planner = running.connect("planner-1")
        with planner.batch() as batch:
            for key in ("plan", "tasks/1", "tasks/2", "results/0", *(f"secret/{number}" for number in range(2500))):
                batch.put(key, 1)
        yield running


@pytest.fixture(scope="module")
def worker(replica):
    return replica.connect("worker-1")


def test_every_request_that_an_agent_can_make_says_which_keys_it_touches():
    kinds = {kind for kind in Request._family.values() if kind.__module__.startswith("swarmctl.")}
    sent = {kind for kind in kinds if "__dataclass_fields__" in vars(kind) and kind.open_to != "the operator"}
    undeclared = {kind.__name__ for kind in sent if not states_its_keys(kind)}
    assert undeclared == {"Query"}, "Give the new request a `touches` method."


def test_a_request_or_a_write_that_has_not_said_so_is_refused(monkeypatch):
    monkeypatch.setattr(Request, "_family", dict(Request._family))

    @frozen
    class ReadKeyAndNeighbours(ReadKey):
        pass

    delete_prefix = MakeWrite(Ticket(b"", 1), Write("delete_prefix", "results/"))
    for request in (ReadKeyAndNeighbours(None, "tasks/1"), delete_prefix):
        with pytest.raises(AccessDenied, match="not open to it"):
            ScopeGuard().check("worker-1", SCOPE, request)


def in_a_batch(swarm):
    with swarm.batch() as batch:
        batch.put("results/with-the-plan", 1)
        batch.put("plan", 2)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda swarm: swarm.put("tasks/1", 2),
        lambda swarm: swarm.put("plan", 2, own=True),
        lambda swarm: swarm.incr("resultsX"),
        lambda swarm: swarm.append("plan/results/1", 2),
        lambda swarm: swarm.delete("plan"),
        lambda swarm: swarm.delete_prefix("tasks/"),
        lambda swarm: swarm.put("drop/2", 1, if_absent=True),
        lambda swarm: swarm.get("plan", fresh=True),
        lambda swarm: swarm.shard("plan", "counter"),
        lambda swarm: swarm.update("tasks/1", lambda value: 2, merge=max),
        lambda swarm: swarm.update("drop/1", lambda value: 2, default=0, merge=max),
        lambda swarm: swarm.claim("tasks/1", ttl=5),
        lambda swarm: swarm.get("plan"),
        lambda swarm: swarm.get("drop/1"),
        lambda swarm: swarm.entries("events"),
        lambda swarm: swarm.summary("events"),
        in_a_batch,
    ],
)
def test_what_is_outside_the_scope_is_refused_and_counted(replica, worker, attempt):
    before = replica.refusals().get("worker-1", 0)
    with pytest.raises(AccessDenied, match="worker-1 may not"):
        attempt(worker)
    assert replica.refusals() == {"a1": 0, "planner-1": 0, "worker-1": before + 1}
    planner = replica.connect("planner-1")
    assert [planner.get(key).value for key in ("plan", "tasks/1", "results/with-the-plan")] == [1, 1, None]


def test_what_is_inside_works(worker):
    assert worker.put("drop/1", 1).committed
    worker.update("results/0", lambda value: value + 1, merge=max)
    with worker.claim("results/0", ttl=30):
        assert worker.get("results/0").value == 2


def test_listings_and_watches_pass_over_what_it_may_not_read(replica, worker):
    assert [each.key for each in worker.keys("")] == ["results/0", "tasks/1", "tasks/2"]
    assert [read.key for read in worker.scan("")] == ["results/0", "tasks/1", "tasks/2"]
    assert [each.key for each in worker.keys("", reverse=True)] == ["tasks/2", "tasks/1", "results/0"]
    watch = worker.watch("")
    assert [next(watch).key for _ in range(3)] == ["results/0", "tasks/1", "tasks/2"]
    planner = replica.connect("planner-1")
    planner.put("secret/0", 2)
    planner.put("tasks/2", 2)
    assert next(watch).key == "tasks/2"


def test_the_end_of_a_page_names_no_hidden_key(worker):
    def pages():
        found, after = [], ""
        while after is not None:
            found.append(page := (yield from ask(ListKeys(None, "", after, 100))))
            after = page.rest
        return found

    assert "secret" not in repr(worker._run(pages()))


def test_http_is_bound_too(replica):
    assert replica.post("put", key="results/0", value=3)[0] == 200
    for op, arguments in (("put", {"key": "plan", "value": 2}), ("get", {"key": "plan"}), ("claim", {"key": "plan"})):
        status, body = replica.post(op, **arguments)
        assert (status, body["error"]) == (403, "AccessDenied")
    assert "secret" not in str(replica.post("keys")[1])


def test_the_operator_is_not_bound_by_the_name_that_it_borrows(replica):
    with Swarm("worker-1", lambda: replace(replica.endpoint("worker-1"), as_deputy=True)) as deputy:
        assert deputy.get("plan").value == 1


def test_a_replaced_secret_ends_the_connections_made_with_its_tokens(replica):
    old, path = replica.endpoint("worker-1"), replica.folder / "secret"
    with Swarm("worker-1", lambda: old, 2) as worker:
        worker.get("tasks/1")

        async def rotate(admin):
            await admin.status()
            path.write_text("another")
            await admin.reload()

        replica.as_operator(rotate)
        with pytest.raises(AccessDenied):
            worker.get("tasks/1")
    assert replica.connect("worker-1").get("tasks/1").value == 1


def test_a_queues_name_is_matched_as_a_key_is(worker):
    assert worker.queue("drop/box").put(1).committed
    assert worker.queue("tasks/open").counts().ready == 0
    worker.queue("results/own").put(1)
    worker.queue("results/own").take().done()
    for refused in (worker.queue("drop/box").take, worker.queue("drop/box").counts, worker.queue("tasks/open").take):
        with pytest.raises(AccessDenied):
            refused()
    with pytest.raises(AccessDenied):
        worker.queue("tasks/open").put(1)


def test_a_semaphore_is_bound_by_the_scope_also_over_http(replica, worker):
    with pytest.raises(AccessDenied, match="may not write 'plan'"):
        worker.semaphore("plan", 2).acquire()
    assert replica.post("acquire", semaphore="plan", size=2)[0] == 403
    status, held = replica.post("acquire", semaphore="results/pool", size=1, ttl=600)
    assert status == 200
    assert replica.post("acquire", semaphore="results/pool", size=1)[1]["error"] == "ClaimRefused"
    renewed = replica.post("renew", key=held["key"], lease=held["lease"])[1]
    assert replica.post("release", key=held["key"], lease=renewed["lease"])[0] == 200
    assert worker.semaphore("results/pool", 1).acquire().token > held["token"]


def test_waiting_for_another_queues_task_needs_the_scope_to_read_it(worker):
    queue = worker.queue("drop/jobs")
    assert queue.put(1, after=[("tasks/jobs", "a")])
    with pytest.raises(AccessDenied, match="may not read 'plan'"):
        queue.put(1, after=[("plan", "a")])
    with pytest.raises(AccessDenied, match="may not read 'plan'"), worker.transaction() as tx:
        tx.queue("drop/jobs").put(1, after=[("plan", "a")])
    only_read = worker.queue("tasks/jobs")
    for refused in (lambda: queue.get("a"), lambda: queue.wait("a", 0), lambda: only_read.cancel("a"), only_read.pause):
        with pytest.raises(AccessDenied):
            refused()
