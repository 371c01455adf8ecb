"""Agents and the operator. They run the real operations, and the real code that resends, on simulated connections."""

from swarmctl.api import queues, sync
from swarmctl.api.delivery import Delivery
from swarmctl.api.leases import HeldLease, Places
from swarmctl.api.operations import Operations
from swarmctl.api.plan import Apply, Call, Emit, Finished, Pause, Planning, advance, ask
from swarmctl.api.rates import RateLimiter
from swarmctl.api.receipts import Written
from swarmctl.api.transactions import OpenTransaction
from swarmctl.api.writes import Writes
from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.errors import SwarmError, Unavailable
from swarmctl.protocol.wire.frames import Failure
from swarmctl.protocol.wire.requests import Reply, writes_in

TIMEOUT = 15.0


class Receipt(Written, Planning):
    pass


class Lease(HeldLease, Planning):
    pass


class Taken(queues.HeldTask, Planning):
    pass


class Queue(queues.TaskQueue, Planning):
    _receipt = Receipt

    def _task(self, plans, *parts):
        task, oracle = Taken(plans, *parts), plans._client.cluster.oracle
        if oracle:
            oracle.queues.taken(plans._client, task)
        return task


class Semaphore(Places, Planning):
    def _lease(self, plans, *parts):
        lease, oracle = Lease(plans, *parts), plans._client.cluster.oracle
        if oracle:
            oracle.semaphores.granted(plans._client, lease, self.size)
        return lease


class Transaction(OpenTransaction, Planning):
    pass


class RateLimit(RateLimiter, Planning):
    pass


class Plans(Operations, Writes, Planning):
    """The client's methods, each returning its plan."""

    _receipt = Receipt
    _transaction = Transaction
    _write = Operations._writing

    def __init__(self, client):
        super().__init__(client.agent, TIMEOUT)
        self._client = client
        self._random_bytes = client.cluster.random.randbytes

    def queue(self, name):
        return Queue(self, name)

    def semaphore(self, name, size):
        return Semaphore(self, name, size)

    def transaction(self, op_id=None):
        return Transaction(self, Receipt, None, op_id)

    def rate_limit(self, name, limit, per):
        return RateLimit(self, name, limit, per)

    def _calling(self, function, argument):
        """A transaction's function is a plan too."""
        return function(argument)

    def _now(self):
        return self._client.cluster.now * self._client.rate

    def _lease(self, _, key, tenure):
        lease, oracle = Lease(self, key, tenure), self._client.cluster.oracle
        if oracle:
            oracle.consensus.granted(self._client, lease)
        return lease


class Client:
    """`client.get(key)` runs the cluster until the read is done. `client.spawn(client.plans.get(key))` starts it."""

    def __init__(self, cluster, home, agent):
        self.cluster, self.home, self.agent = cluster, home, agent
        self.plans = Plans(self)
        self.rate = 1.0
        self.lineage = None
        """If set, every write is sent as a resend to this store."""
        self.last_intent = None

    def __getattr__(self, name):
        return lambda *arguments, **options: self.run(getattr(self.plans, name)(*arguments, **options))

    def spawn(self, plan):
        return Task(self, plan)

    def run(self, plan):
        return self.spawn(plan).finish()

    def ask(self, replica, request):
        return self.run(self.asking(replica, request))

    def asking(self, replica, request):
        self.home = replica
        return (yield from ask(request))

    def sync(self):
        self.run(self.syncing(list(self.cluster.replicas)))

    def syncing(self, names):
        """Raises unless it converged."""
        plan, pulled = sync.sync(self.cluster.config, frozenset(), names, dry_run=False), None
        while type(pulls := advance(plan, pulled, None)) is not Finished:
            tasks = {name: self.cluster.operator() for name in pulls}
            tasks = {name: client.spawn(client.asking(*pulls[name])) for name, client in tasks.items()}
            while not all(task.done for task in tasks.values()):
                yield Pause(0.01)
            failures = {name: str(task.error) for name, task in tasks.items() if task.error}
            pulled = sync.PullTotals({name: task.result for name, task in tasks.items() if not task.error}, failures)
        if any(side.failures for side in pulls.result):
            raise Unavailable("It did not converge.")


class Task:
    def __init__(self, client, plan):
        self.client, self.cluster = client, client.cluster
        self.done = False
        self.result = self.error = None
        self.emitted = []
        self.readings = {}
        self._plan = plan
        self.resume(None, None)

    def finish(self):
        self.cluster.run_until(lambda: self.done, "a client", timeout=3600, every=0.002)
        if self.error:
            raise self.error
        return self.result

    def cancel(self):
        self.done = True

    def resume(self, error, result):
        while not self.done:
            try:
                step, error, result = advance(self._plan, result, error), None, None
            except SwarmError as failure:
                self.done, self.error = True, failure
                return
            match step:
                case Finished():
                    self.done, self.result = True, step.result
                case Emit():
                    self.emitted += step.items
                case Apply():
                    try:
                        result = step.function(step.argument)
                    except ArithmeticError as raised:
                        error = raised
                case Pause():
                    return self.cluster.later(step.seconds + 1e-4, self.resume, None, None)
                case Call():
                    return self.cluster.later(1e-4, _Request(self, step).send)


class _Request:
    def __init__(self, task, call):
        self.task, self.cluster, self._client = task, task.cluster, task.client
        oracle = self.cluster.oracle
        self.request = oracle.asked(task, call.request) if oracle else call.request
        self._delivery = Delivery(call._replace(request=self.request), TIMEOUT, self.cluster.now)
        if self._client.lineage and writes_in(self.request):
            self._delivery.sent_to(self._client.lineage)

    def send(self):
        cluster, client = self.cluster, self._client
        if self.task.done:
            return
        replica = cluster.replicas.get(client.home)
        if not (replica and replica.node):
            return self.broke(Unavailable("It can't be reached."))
        request = self._delivery.request()
        self._delivery.sent_to(replica.store.state.lineage)
        if cluster.trace:
            cluster.say(f"{client.agent or 'operator'} > {replica.name} {request!r:.600}")
        connection = _Connection(self)
        cluster.later(max(self._delivery.deadline - cluster.now, 0), connection.hang_up)
        if cluster.weather.hang_up and cluster.random.random() < cluster.weather.hang_up:
            cluster.later(0.002 * cluster.random.random(), connection.hang_up)
        replica.request(connection, client.agent, pack(request))

    def answered(self, reply):
        try:
            error, result = self._delivery.outcome(reply)
        except Unavailable as failure:
            return self.broke(failure)
        self._finish(error, result)

    def broke(self, failure):
        try:
            pause = self._delivery.pause_after(failure, self.cluster.now, has_ever_connected=True)
        except SwarmError as error:
            return self._finish(error, None)
        self.cluster.later(pause + 1e-3, self.send)

    def _finish(self, error, result):
        if self.cluster.trace:
            self.cluster.say(f"{self._client.agent or 'operator'} < {self.request.tag} {error or result!r}"[:600])
        if self.cluster.oracle and error:
            self.cluster.oracle.failed(self.task, self.request, error)
        elif self.cluster.oracle:
            self.cluster.oracle.answered(self.task, self.request, result)
        self.task.resume(error, result)


class _Connection:
    def __init__(self, request):
        self._request = request
        self._is_open = True

    def answer(self, error, result):
        self._request.cluster.later(5e-4, self._deliver, pack(Reply(0, error and Failure.of(error), result)))

    def hang_up(self):
        if self._is_open:
            self._is_open = False
            self._request.broke(Unavailable("It hung up."))

    def _deliver(self, reply):
        if self._is_open:
            self._is_open = False
            self._request.answered(decode_as(Reply, unpack(reply)))
