"""Promises 23 to 25: transactions over a few accounts, `adjust`s on the same ones, rates, and writes under a lease."""

from contextlib import suppress

from swarmctl.api.plan import Pause
from swarmctl.model.errors import OutcomeUnknown, OutOfBounds
from tests.sim.ledger import Violation

ACCOUNTS = ("exact/a", "exact/b", "exact/c")
COUNT, LOG, FENCE, RATE = "exact/count", "exact/log", "exact/fence", "exact/rate"
MOST = 3
LIMIT, PER = 3, 1.0


class _TooLittle(ArithmeticError):
    pass


class Transactions:
    def __init__(self, cluster, random):
        self._cluster, self._oracle, self._history, self._random = (
            cluster,
            cluster.oracle,
            cluster.oracle.history,
            random,
        )
        everything = (self._move, self._move, self._audit, self._adjust, self._fail_halfway, self._fence, self._rate)
        self._acts = random.choice([everything, everything, everything[:3], everything[:4], everything[-2:]])
        self._moves = 0
        self._made = set()
        self._amounts = {}

    def act(self, client):
        self._oracle.checks["transaction"] += 1
        return self._random.choice(self._acts)(client)

    def _move(self, client):
        """It also counts and logs itself, and is sometimes repeated under its `op_id`."""
        source, target = self._random.sample(ACCOUNTS, 2)
        number = self._moves = self._moves + 1
        op_id = f"move-{number}" if self._random.random() < 0.3 else None

        def move(tx):
            operation.writes = {}
            held = {source: (yield from tx.get(source)).value, target: (yield from tx.get(target)).value}
            operation.reads = held
            if held[source] == 0:
                raise _TooLittle
            operation.writes = {source: (held[source] or MOST) - 1, target: ((held[target] or 0) + 1) % (MOST + 1)}
            for key, value in operation.writes.items():
                tx.put(key, value)
            if number % 2:
                tx.incr(COUNT)
                tx.append(LOG, number)

        with self._history.noting(client) as operation, suppress(_TooLittle):
            if number % 5:
                receipt = yield from client.plans.transact(move, deadline=2, op_id=op_id)
                self._check(not receipt.repeated, 23, f"the first call with {op_id} is told that it is a repeat")
            else:
                try:
                    yield from move(tx := client.plans.transaction(op_id))
                except _TooLittle:  # outside `transact`, nobody has borne out what it read
                    operation.reads = {}
                    raise
                yield from tx.commit()
        if operation.writes:
            self._made.add(number)
            if op_id and not (yield from client.plans.transact(self._log_again, op_id=op_id)).repeated:
                self._check(False, 23, f"{op_id} takes effect a second time")

    def _log_again(self, tx):
        tx.append("exact/repeats", 0)
        yield from ()

    def _audit(self, client):
        def audit(tx):
            operation.reads = {}
            for key in ACCOUNTS:
                operation.reads[key] = (yield from tx.get(key)).value

        with self._history.noting(client) as operation:
            yield from client.plans.transact(audit, deadline=2)

    def _adjust(self, client):
        key, by = self._random.choice(ACCOUNTS), self._random.choice((-2, -1, 1, 2))

        def after(held):
            return result if 0 <= (result := (held or 0) + by) <= MOST else None

        with self._history.noting(client) as operation:
            operation.writes, operation.step = {key: None}, after
            try:
                told = (yield from client.plans.adjust(key, by, at_least=0, at_most=MOST)).value
                operation.step = lambda held: told if after(held) == told else None
            except OutOfBounds:
                operation.step, operation.only_reads = lambda held: True if after(held) is None else None, True
        self._oracle.checks["adjust"] += 1

    def _fail_halfway(self, client):
        tx = client.plans.transaction()
        tx.put(self._random.choice(ACCOUNTS), 99)
        tx.append(LOG, 0)
        tx.adjust("exact/never", -1, at_least=0)
        with suppress(OutOfBounds, OutcomeUnknown):
            yield from tx.commit()
            self._check(False, 25, "an `adjust` passes its bound")

    def _fence(self, client):
        """A holder goes on writing after its lease has run out. A later holder's token must never be overwritten."""
        if not (lease := (yield from client.plans.claim(FENCE, 0.3))):
            return

        def write(tx):
            before = (yield from tx.get(FENCE)).value or 0
            tx.put(FENCE, lease.token)
            tx.require(lease)
            return before

        for _ in range(2):
            yield Pause(self._random.uniform(0, 0.6))
            before = (yield from client.plans.transact(write, deadline=1)).value
            self._check(before <= lease.token, 24, f"token {lease.token} writes after {before}")

    def _rate(self, client):
        amount = self._random.choice((1, 1, 2))
        limiter = client.plans.rate_limit(RATE, LIMIT, PER)
        plan = limiter.acquire(amount, wait=self._random.choice((0, 0.5, 2)))
        self._amounts[len(self._oracle.intents)] = amount  # the number that its write is about to get
        yield from plan

    def check_at_the_end(self, client):
        logged = client.get(LOG, fresh=True).value or []
        counted = client.get(COUNT, fresh=True).value or 0
        owed = {number for number in self._made if number % 2}
        is_whole = counted == len(logged) == len({*logged}) and owed <= {*logged} and 0 not in logged
        self._check(is_whole, 23, f"{counted} moves are counted, {logged} are logged, and {owed} were made")
        intents = [(self._oracle.intents[number], amount) for number, amount in self._amounts.items()]
        grants = [(intent.granted_at, amount) for intent, amount in intents if intent.written]
        for time, _ in grants:
            in_span = sum(amount for at, amount in grants if time - PER * 0.98 <= at <= time)
            self._check(in_span <= LIMIT, 25, f"{in_span} were granted within {PER} s: {sorted(grants)}")
        self._oracle.checks["rate"] += len(grants)

    def _check(self, holds, promise, text):
        if not (
            holds or self._oracle.consensus.is_void or any(key.startswith("exact/") for key in self._oracle.damaged)
        ):
            raise Violation(promise, text)
