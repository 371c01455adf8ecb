"""One replica's process, disk and clocks. It drives a Node as `replica.driver` does."""

import math
import sqlite3
from collections import deque
from functools import cache
from itertools import islice
from random import Random

from swarmctl.model.encoding.packing import unpack
from swarmctl.model.slots import kinds
from swarmctl.model.slots.digests import digests_of
from swarmctl.model.slots.rows import row_of
from swarmctl.model.slots.slot import EMPTY, written
from swarmctl.protocol.node import Node
from swarmctl.protocol.wire.messages import Message
from swarmctl.protocol.wire.queries import ReadKey
from swarmctl.protocol.wire.replication import Progress
from swarmctl.protocol.wire.requests import decode_request
from swarmctl.replica.storage import checksums, schema
from swarmctl.replica.storage.store import Store
from tests.sim.meter import Meter

EPOCH = 1_800_000_000.0
CRASH_POINTS = ("before the commit", "before the witness", "while sending")


class Crash(BaseException):
    pass


class MidCommit(Exception):
    """SQLite would wait for the commit, and in one thread it never comes."""


def decoded(data):
    return Message.decoded(unpack(data))


def copy_of(disk):
    def refuse_to_wait(status, *_):
        if status != sqlite3.SQLITE_DONE:
            raise MidCommit

    copy = sqlite3.connect(":memory:", isolation_level=None)
    disk.backup(copy, progress=refuse_to_wait)
    return copy


@cache
def _blank_disk(swarm_id):
    disk = sqlite3.connect(":memory:", isolation_level=None)
    schema.prepare(disk, swarm_id)
    return disk


class _Witness:
    def __init__(self, replica):
        self._replica = replica
        self.mark = None

    def last(self):
        return self.mark

    def record(self, mark):
        replica = self._replica
        replica.commits += 1
        replica.crash_if_due("before the witness")
        self.mark = mark
        if replica.cluster.oracle:
            replica.cluster.oracle.committed(replica)


class _WatchedStore(Store):
    """Shows the oracle every change."""

    replica = None

    def put(self, key, slot_id, slot, row=None):
        if replica := self.replica:  # not while the journal is replayed
            replica.has_news = True
            replica.cluster.oracle.ledger.storing(replica, key, slot_id, self.get(key, slot_id), slot)
        assert row is None or row == row_of(key, slot_id, slot), "the row is not that of the slot"
        super().put(key, slot_id, slot, row)

    def issue(self, key, slot_id, slot, actor, counter):
        version = next(each for each in slot.versions if each[:2] == (actor, counter))
        self.replica.cluster.oracle.clocks.stamped(self.replica, version)
        super().issue(key, slot_id, slot, actor, counter)

    def advance(self, actor, counter):
        with self.replica.meter.paused():
            self.replica.cluster.oracle.advancing(self.replica, actor, self.progress.get(actor, 0), counter)
        super().advance(actor, counter)

    def drop(self, key, low, high, limit):
        work = self._queries.work
        with self.replica.meter.paused():
            doomed = dict(islice(self.scan(key, low, high), limit))
        self._queries.work = work
        dropped = super().drop(key, low, high, limit)
        self.replica.meter.touched.update((key, slot_id) for slot_id in islice(doomed, dropped))
        with self.replica.meter.paused():
            self.replica.cluster.oracle.dropped(self.replica, list(doomed.values())[:dropped])
        return dropped

    def put_newer(self, rows):
        """It caches nothing from the store, so that the rows stay packed as they do in a real one."""
        work, held = self._queries.work, {row[:2]: self._peek(*row[:2]) for row in rows}
        self._queries.work = work
        kept, left = super().put_newer(rows)
        if self.replica:
            self._show([(row, held[row[:2]]) for row, _ in kept])
        return kept, left

    def put_block(self, block):
        changes = self._changes_in(block)
        if is_kept := super().put_block(block):
            self._show(changes)
        self.replica.cluster.oracle.checks["block kept" if is_kept else "block merged"] += 1
        return is_kept

    def issue_block(self, block, ids):
        self._issuing(self._changes_in(block))
        super().issue_block(block, ids)

    def issue_rows(self, changes, actor, counter):
        self._issuing(changes)
        super().issue_rows(changes, actor, counter)

    def _write_block(self, block, ids):
        """Its columns must be what its rows, and those that they replace, would have given one by one."""
        changes = self._changes_in(block)
        rows, replaced = [row for row, _ in changes], [row_of(*row[:2], it) for row, it in changes if it.versions]
        for counter, (row, before) in enumerate(changes, block.first):
            depth = before.depth + 1 if before.versions else block.first_depth
            version = row.slot.versions[0]._replace(actor=block.actor, counter=counter, time=block.time, depth=depth)
            assert row.slot == written(before, version), "the row is not one write to the slot in its place"
        assert list(zip(block.shelves, block.histories, strict=True)) == [(row.shelf, row.history) for row in rows]
        assert list(block.replaced_counters) == [before.clock.get(block.actor, 0) for _, before in changes]
        digests = digests_of([row.clock for row in rows + replaced], [row.checksum for row in rows + replaced])
        assert {(actor, number): digest for actor, number, digest in block.digests} == digests
        super()._write_block(block, ids)

    def _changes_in(self, block):
        work, changes = self._queries.work, [(row, self._peek(*row[:2])) for row in block.rows()]
        self._queries.work = work
        return changes

    def _issuing(self, changes):
        work = self._queries.work
        assert all(before == self._peek(*row[:2]) for row, before in changes), "that is not the slot in its place"
        assert len({row.key for row, _ in changes}) == len(changes), "a key is written twice at once"
        for row, _ in changes:
            self.replica.cluster.oracle.clocks.stamped(self.replica, row.slot.versions[0])
        self.replica.cluster.oracle.issuing_rows(self.replica, changes, self._show)
        self._queries.work = work

    def _peek(self, key, slot_id):
        if row := self._unindexed.by_key.get(key, {}).get(slot_id):
            return row.slot
        return (self._queries.get(key, slot_id) or [EMPTY])[0]

    def _show(self, changes):
        for row, before in changes:
            after = row.slot
            assert row == row_of(row.key, row.slot_id, after), "the row is not that of its slot"
            self.replica.has_news = True
            self.replica.meter.touched.add(row[:2])
            self.replica.cluster.oracle.ledger.storing(self.replica, row.key, row.slot_id, before, after)

    def _rewrite(self, changes):
        for (key, slot_id, slot), _ in changes:
            self.replica.has_news = True
            self.replica.cluster.oracle.forgetting.rewriting(self.replica, key, slot_id, self.get(key, slot_id), slot)
        super()._rewrite(changes)

    def commit(self, *, is_required=False):
        self.replica.crash_if_due("before the commit")
        if not self.replica.is_due("before the fsync"):  # or else the power cut will take this commit
            super().commit(is_required=is_required)


class Replica:
    def __init__(self, cluster, member, config):
        self.cluster = cluster
        self.name, self.server, self.config = member.name, member.server, config
        self.disk = copy_of(_blank_disk(config.swarm_id))
        self.witness = _Witness(self)
        self.meter = Meter(self)
        self.store = self.node = None
        self.attempts = deque(maxlen=10_000)
        """What the contention log would get."""
        self.commits = 0
        self.boots = 1
        self.is_powered = True
        self.rate = 1.0
        """Of its clocks, against true time."""
        self.skew = 0.0
        """Of its wall clock."""
        self.lateness = 0.0
        """How long each message waits before it is handled."""
        self.crash_point = None
        """Where to die in the next step that stores something."""
        self.has_news = False
        self.booted_at = -1000 * cluster.random.random()
        self._frozen = None
        self._askers = {}
        self._due = math.inf

    @property
    def wall(self):
        return EPOCH + self.cluster.now * self.rate + self.skew

    def contents(self):
        return {key: slots for key in list(self.store.keys("")) if (slots := self.slots(key))}

    def slots(self, key):
        with self.meter.paused():
            return dict(self.store.scan(key, b"", kinds.END))

    def progress_just_written(self):
        """As the disk has it."""
        newest, *earlier = self.disk.execute("SELECT body FROM journal ORDER BY number DESC LIMIT 2")
        indexed = {} if earlier else schema.state_in(self.disk.execute(schema.STATE_ROW).fetchone()).progress
        return indexed | unpack(newest[0])[1]

    def start(self, disk_is_full=False):
        if self.node:
            return
        cluster, random = self.cluster, Random(self.cluster.random.getrandbits(64))
        self.store = (_WatchedStore if cluster.oracle else Store)(self.disk, self.witness, self.config.swarm_id, random)
        self.store.replica, self.store.error = self, "the disk is full" if disk_is_full else None
        if cluster.step_limit < math.inf:
            self.meter.attach(self.store)
        cluster.say(f"{self.name} starts, {self.store.provenance}{', on a full disk' * disk_is_full}")
        self.node = Node(
            self.name, self.config, self.store, random, self._monotonic(), self.wall, self.attempts.append, self._report
        )
        self.is_powered = True
        if cluster.oracle:
            cluster.oracle.started(self)
        self._flush()

    def kill(self, *, silently=False):
        """What it had not committed is gone. Peers see its connections close, unless it dies silently."""
        if not self.node:
            return
        self.cluster.say(f"{self.name} dies")
        self.node = self.store = self.crash_point = self._frozen = None
        self._due, self.has_news = math.inf, False
        if self.disk.in_transaction:
            self.disk.execute("ROLLBACK")
        askers, self._askers = self._askers, {}
        for asker in askers:
            self.cluster.later(0, asker.hang_up)
        for peer in () if silently else self.cluster:
            if peer is not self and (self.name, peer.name) not in self.cluster.blocked:
                self.cluster.later(self.cluster.weather.latency, peer.link_down, self.name)

    def stop(self):
        """As on SIGTERM."""
        self.crash_point = None
        if self.node and self._frozen is None:
            self.node.leave()
            self._flush()
            self.store.close()
        self.kill()

    def restart(self):
        self.kill()
        self.start()

    def power_off(self):
        self.kill(silently=True)
        self.witness.mark, self.is_powered, self.booted_at = None, False, self.cluster.now
        self.boots += 1

    def freeze(self):
        if self.node and self._frozen is None:
            self._frozen = []

    def suspend(self, seconds):
        """Its monotonic clock stands still meanwhile."""
        self.freeze()
        self.cluster.run(seconds)
        self.booted_at += seconds
        self.thaw()

    def thaw(self):
        waiting, self._frozen = self._frozen or [], None
        for action, arguments in waiting:
            self._step(action, *arguments)

    def copy_disk(self):
        """None in the middle of a commit."""
        try:
            return copy_of(self.disk)
        except MidCommit:
            return None

    def put_back(self, copy):
        self._lose_store()
        self.disk.close()
        self.disk = copy_of(copy)

    def wipe(self):
        self.put_back(_blank_disk(self.config.swarm_id))

    def damage(self, key):
        """Garble the rows of a key, and have the audit find them."""
        self.stop()
        if self.disk.execute("UPDATE slots SET body = x'00' WHERE key = ?", (key,)).rowcount:
            self._lose_store(key)
            checksums.mend(self.disk)

    def reconfigure(self, config):
        self.config = config
        self._step(Node.reconfigure, config)

    def receive(self, sender, data):
        message = decoded(data)
        if self.cluster.trace and type(message) is not Progress:
            self.cluster.say(f"  {sender} > {self.name} {message!r:.400}")
        self._step(Node.receive, sender, message)

    def link_down(self, peer):
        self._step(Node.link_down, peer)

    def request(self, asker, agent, data):
        self._askers[asker] = True
        self._step(self._take_request, asker, agent, decode_request(unpack(data)))

    def is_due(self, point):
        if point == self.crash_point == "before the fsync":
            return bool(self.cluster.oracle.ledger.uncommitted.get(self))
        return self.crash_point == point and self.has_news

    def crash_if_due(self, point):
        if self.is_due(point):
            self.cluster.say(f"{self.name} crashes {point}")
            raise Crash

    def _take_request(self, node, asker, agent, request):
        if type(request) is ReadKey and (page := node.read_at_once(request)):
            self._answer([(asker, None, page)])
        else:
            node.request(asker, agent, request)

    def _answer(self, replies):
        for asker, error, result in replies:
            del self._askers[asker]
            asker.answer(error, result)

    def _lose_power(self, early):
        """The early messages have left, and the commit that they came from never reaches the disk."""
        self.cluster.say(f"{self.name} loses power before the fsync, having sent {len(early)}")
        if early:
            self.cluster.oracle.lost_after_sending(self)
        for peers, message in early:
            self.cluster.send(self.name, peers, message)
        self.power_off()

    def _lose_store(self, damaged_key=None):
        self.kill()
        self.cluster.say(f"{self.name} loses {'its store' if damaged_key is None else repr(damaged_key)}")
        if self.cluster.oracle:
            self.cluster.oracle.lost(self, damaged_key)

    def _report(self, line):
        self.cluster.say(f"{self.name}: {line}")

    def _monotonic(self):
        return (self.cluster.now - self.booted_at) * self.rate

    def _step(self, action, *arguments):
        node, cluster = self.node, self.cluster
        if node is None:
            return
        if self._frozen is not None:
            self._frozen.append((action, arguments))
            return
        node.set_time(self._monotonic(), self.wall)
        with self.meter.step():
            if action:
                action(node, *arguments)
                if cluster.weather.batching and cluster.random.random() < cluster.weather.batching:
                    self._wake_in(0.003)
                    return
            self._flush()

    def _flush(self):
        cluster, node = self.cluster, self.node
        try:
            self._answer(node.confirmed_replies())
            early, messages, replies = node.flush()
            if self.is_due("before the fsync"):
                self._lose_power(early)
                return
            node.note_sync()
            if cluster.oracle:
                cluster.oracle.ledger.sending(self)
                cluster.oracle.clocks.observe(self)
            for peers, message in (*early, *messages):
                cluster.send(self.name, peers, message)
                self.crash_if_due("while sending")
        except Crash:
            self.kill()
            return
        self.has_news = False
        self._answer(replies)
        self._wake_in(max((node.next_due - self._monotonic()) / self.rate, 0.0) + 1e-4)

    def _wake_in(self, delay):
        if (due := self.cluster.now + delay) < self._due:
            self._due = due
            self.cluster.later(delay, self._on_timer, due)

    def _on_timer(self, due):
        if due == self._due:
            self._due = math.inf
            self._step(None)
