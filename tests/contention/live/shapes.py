"""Twelve hot keys as people first write them, what each becomes under the printed advice, and what must stay true.

`before` and `after` are one agent's step. `after` gets `do`, which executes a piece of the report's code as printed.
"""

import random
import threading
import time
from collections import Counter

from swarmctl.model.errors import OutOfBounds


class Shape:
    keys = ()
    advice = ()

    def __init__(self):
        self.key = self.keys[0]
        self.done = []
        self.chance = random.Random(1)

    def switch(self, swarm):
        """What the advice says to do between the old code and the new."""

    def after(self, swarm, do):
        self.before(swarm)


class Tally(Shape):
    keys, advice = ["tally"], ["counter"]

    def before(self, swarm):
        swarm.update(self.key, lambda n: n + 1, default=0)
        self.done.append(1)

    def check(self, swarm, do):
        assert (swarm.get(self.key).kind, swarm.get(self.key).value) == ("counter", len(self.done))


def affordable(left, costs):
    for cost in costs:
        if (left := left - cost) < 0.0:
            raise LookupError
    return left


class Budget(Shape):
    """Before the advice its guard never fires: one against a float, in a loop, in a helper."""

    keys, advice = ["budget"], ["adjust"]
    START, refused = 1_000_000, 0

    def before(self, swarm):
        swarm.update(self.key, lambda left: affordable(left, [3, 4]), default=self.START)
        swarm.update(self.key, lambda left: left + 2)
        self.done.append(5)

    def after(self, swarm, do):
        try:
            do("take", amount=50_000, floor=0, start=self.START)
        except OutOfBounds:
            self.refused += 1
            return
        self.done.append(50_000)
        do("add", amount=10_000, start=self.START)
        self.done.append(-10_000)

    def check(self, swarm, do):
        assert self.refused and 0 <= swarm.get(self.key).value == self.START - sum(self.done)


class Ids(Shape):
    keys, advice = ["next-id"], ["adjust"]

    def before(self, swarm):
        self.done.append(swarm.update(self.key, lambda n: n + 1, default=0).value)

    def after(self, swarm, do):
        self.done.append(do("add", amount=1, start=0)["number"])

    def check(self, swarm, do):
        assert sorted(self.done) == list(range(1, len(self.done) + 1))


class Maximum(Shape):
    keys, advice = ["best"], ["skip"]

    def before(self, swarm):
        score = self.chance.randrange(1000)
        swarm.update(self.key, lambda best: max(best, score), default=0)
        self.done.append(score)

    def after(self, swarm, do):
        score = self.chance.randrange(20 * len(self.done))
        do("write", change=lambda best: max(best, score), start=0)
        self.done.append(score)

    def check(self, swarm, do):
        assert swarm.get(self.key).value == max(self.done)


class Window(Shape):
    keys, advice = ["calls"], ["rate-limit"]
    LIMIT, SECONDS = 4, 1.0

    def before(self, swarm):
        asked, allowed = time.time(), False

        def admit(times):
            nonlocal allowed
            recent = [at for at in times if at > time.time() - self.SECONDS]
            allowed = len(recent) < self.LIMIT
            return [*recent, time.time()] if allowed else recent

        swarm.update(self.key, admit, default=[])
        self.done += [(asked, time.time())] * allowed

    def switch(self, swarm):
        time.sleep(max(0, max(swarm.get(self.key, fresh=True).value) + self.SECONDS - time.time()))

    def after(self, swarm, do):
        asked = time.time()
        if do("write", limit=self.LIMIT, seconds=self.SECONDS)["allowed"]:
            self.done.append((asked, time.time()))

    def check(self, swarm, do):
        for start, _ in self.done:
            assert sum(start <= asked and got < start + self.SECONDS for asked, got in self.done) <= self.LIMIT


class Holders(Shape):
    keys, advice = ["holders"], ["semaphore"]
    LIMIT = 2

    def __init__(self):
        super().__init__()
        self.places = threading.Semaphore(self.LIMIT)

    def work(self):
        self.done.append(had_room := self.places.acquire(blocking=False))
        time.sleep(0.01)  # the work
        if had_room:
            self.places.release()

    def before(self, swarm):
        me = swarm.agent
        if me in swarm.update(self.key, lambda held: [*held, me] if len(held) < self.LIMIT else held, default=[]).value:
            self.work()
            swarm.update(self.key, lambda held: [each for each in held if each != me])

    def after(self, swarm, do):
        do("write", limit=self.LIMIT, work=self.work)

    def check(self, swarm, do):
        assert all(self.done)


class NoRepeats(Shape):
    keys, advice = ["seen"], ["set"]

    def before(self, swarm):
        url = f"page-{self.chance.randrange(30)}"
        swarm.update(self.key, lambda urls: urls if url in urls else [*urls, url], default=[])
        self.done.append(url)

    def after(self, swarm, do):
        do("write", item=(url := f"page-{self.chance.randrange(60)}"))
        self.done.append(url)

    def check(self, swarm, do):
        assert sorted(do("read")["items"]) == sorted(set(self.done))


class WorkList(Shape):
    keys, advice = ["todo"], ["queue"]

    def __init__(self):
        super().__init__()
        self.given = []

    def take(self, swarm):
        taken = []

        def first(items):
            taken[:] = [items.pop(0)] if items else []
            return items

        swarm.update(self.key, first)
        self.done += taken
        return taken

    def before(self, swarm):
        item = self.chance.random()
        swarm.update(self.key, lambda items: [*items, item], default=[])
        self.given.append(item)
        if item < 0.8:
            self.take(swarm)

    def switch(self, swarm):
        while self.take(swarm):
            pass

    def after(self, swarm, do):
        do("add", item=(item := self.chance.random()))
        self.given.append(item)
        do("take", work=self.done.append)

    def check(self, swarm, do):
        while do("take", work=self.done.append)["task"] is not None:
            pass
        assert sorted(self.done) == sorted(self.given)


class Statistics(Shape):
    keys, advice = ["stats"], ["own-key"]

    def before(self, swarm):
        used = self.chance.randrange(1, 900)
        swarm.update(
            self.key,
            lambda stats: {"calls": stats["calls"] + 1, "tokens": stats["tokens"] + used},
            default={"calls": 0, "tokens": 0},
        )
        self.done.append(used)

    def after(self, swarm, do):
        do("write", amounts={"calls": 1, "tokens": (used := self.chance.randrange(900))})
        self.done.append(used)

    def check(self, swarm, do):
        totals = {name: do("read", name=name, old=old)["total"] for name, old in swarm.get(self.key).value.items()}
        assert totals == {"calls": len(self.done), "tokens": sum(self.done)}


class Status(Shape):
    keys, advice = ["status"], ["put"]

    def before(self, swarm):
        status = f"{swarm.agent} at {time.time()}"
        swarm.update(self.key, lambda _: status, default="")
        self.done.append((swarm.agent, status))

    def after(self, swarm, do):
        do("write", value=(status := f"{swarm.agent} at {time.time()}"))
        self.done.append((swarm.agent, status))

    def check(self, swarm, do):
        assert swarm.get(self.key).value in dict(self.done).values()


class Leaderboard(Shape):
    """Its function changes the list in place, which a careless look before each update would miss."""

    keys, advice = ["board"], ["skip"]

    def entered(self, entry):
        def change(board):
            board.append(entry)
            board.sort(reverse=True)
            return board[:3]

        return change

    def before(self, swarm):
        swarm.update(self.key, self.entered(entry := [self.chance.random(), swarm.agent]), default=[])
        self.done.append(entry)

    def after(self, swarm, do):
        do("write", change=self.entered(entry := [self.chance.random() * len(self.done), swarm.agent]), start=[])
        self.done.append(entry)

    def check(self, swarm, do):
        assert swarm.get(self.key).value == sorted(self.done, reverse=True)[:3]


class Transfer(Shape):
    keys, advice = ["credit", "escrow"], ["adjust", "adjust"]
    START = 10_000

    def before(self, swarm):
        source, target = self.chance.sample(self.keys, 2)

        def move(tx):
            has, gets = (read.value if (read := tx.get(key)) else self.START for key in (source, target))
            if has < 1:
                raise LookupError
            tx.put(source, has - 1)
            tx.put(target, gets + 1)

        swarm.transact(move)
        self.done.append({source: -1, target: 1})

    def after(self, swarm, do):
        moved = {"credit": -700, "escrow": 700}
        try:
            with swarm.transaction() as tx:
                for key, amount in moved.items():
                    do("write", key=key, tx=tx, amount=amount, floor=0)
        except OutOfBounds:
            return
        self.done.append(moved)

    def check(self, swarm, do):
        expected = Counter(dict.fromkeys(self.keys, self.START))
        for moved in self.done:
            expected.update(moved)
        assert {key: swarm.get(key).value for key in self.keys} == dict(expected)
        assert 0 <= expected["credit"] < 700


SHAPES = [Tally, Budget, Ids, Maximum, Window, Holders, NoRepeats, WorkList, Statistics, Status, Leaderboard, Transfer]
