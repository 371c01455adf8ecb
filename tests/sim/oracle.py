"""Checks the promises as a simulation runs. It raises a Violation at the first step that breaks one."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import msgpack

from swarmctl.model.encoding.packing import pack
from swarmctl.model.errors import Conflict, OutcomeUnknown, SwarmError
from swarmctl.model.keys.context import from_token
from swarmctl.model.keys.read import fold
from swarmctl.model.keys.rollup import summary_rows
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import covers
from swarmctl.protocol.wire.queries import FRESH, ReadKey, ReadKeys, ScanKeys, SlotPage
from swarmctl.protocol.wire.requests import Confirm, MakeBatch, MakeWrite, TryTransaction
from swarmctl.protocol.writes.edit import Edit
from tests.sim import meaning
from tests.sim.clocks import Clocks
from tests.sim.consensus import Consensus
from tests.sim.forgetting import Forgetting
from tests.sim.history import History
from tests.sim.ledger import Intent, Ledger, Violation, visible
from tests.sim.pipelines import Pipelines
from tests.sim.queues import Queues
from tests.sim.retirement import Retirement
from tests.sim.semaphores import Semaphores


def _size(quorum, config):
    total = len(config.members)
    return min({"majority": total // 2 + 1, "all": total}.get(quorum, quorum), total)


class Oracle:
    def __init__(self):
        self.ledger = Ledger()
        self.clocks = Clocks(self)
        self.forgetting = Forgetting(self)
        self.consensus = Consensus(self)
        self.history = History()
        self.queues = Queues(self)
        self.pipelines = Pipelines(self)
        self.semaphores = Semaphores(self)
        self.retirement = Retirement(self)
        self.ledger.hidden_besides = self.retirement.hidden_besides
        self.ledger.on_decided = self.consensus.decided
        self.ledger.on_expiry = self._expiring
        self.intents = []
        self.configs = []
        self.losses = []
        """The name and server of each store that was wiped, put back, damaged or abandoned, in order."""
        self.damaged = set()
        """Keys that had rows garbled. Progress says nothing about those."""
        self.is_changing = False
        self.checks = Counter()
        """How often each kind of check had something to judge."""
        self.by_key = defaultdict(list)
        self._by_op_id = defaultdict(list)
        self._views = {}
        self.ever_durable = defaultdict(dict)
        self._owed_by_turn = {}
        self._blind_run = []

    def watch(self, cluster):
        self.cluster = cluster
        self.configs.append(cluster.config)

    # What replicas do

    def started(self, replica):
        self.ledger.roll_back(replica)
        self.forgetting.started(replica)
        self.retirement.started(replica)
        self._note_durable(replica, replica.store.progress)
        executor = replica.node._services.executor
        for edits in (replica.node._services.edits, executor._edits):
            edits.apply = partial(self._applying, replica, edits._store, edits.apply)
        executor.run = partial(self._running, replica, executor._draft, executor.run)
        executor.refuse = partial(self._refusing, executor.refuse)
        own = replica.node._services.edits
        own.add_up = partial(self._adding_up, replica, own.add_up)
        blind = replica.node._services._plain._blind
        blind.make = partial(self._making_blind, blind.make)
        draft, batch = replica.node._consensus.proposer.draft, []
        start, issue, roll_back = draft.start, draft.issue, draft.roll_back

        def starting(*arguments):
            nonlocal batch
            batch = []
            start(*arguments)

        def issuing(key, slot_id, slot, *dot):
            self.ledger.drafting(replica, draft, key, slot_id, slot, dot, batch)
            issue(key, slot_id, slot, *dot)

        def rolling_back(savepoint):
            self.checks["rolled back"] += len(batch) > savepoint.writes
            while len(batch) > savepoint.writes:
                self.ledger.undraft(batch.pop())
            roll_back(savepoint)

        draft.start, draft.issue, draft.roll_back = starting, issuing, rolling_back

    def lost(self, replica, damaged_key=None, is_drained=False):
        self.losses.append((replica.name, replica.server))
        if not is_drained:
            self.consensus.lost(replica)
        if damaged_key is not None:
            self.damaged.add(damaged_key)

    def lost_after_sending(self, replica):
        """Its last writes may live on elsewhere, so they are not rolled back. Nobody was told that they were made."""
        self.checks["power cut"] += len(self.ledger.uncommitted.pop(replica, ()))

    def committed(self, replica):
        self.ledger.uncommitted.pop(replica, None)
        self.consensus.committed(replica)
        self.forgetting.committed(replica)
        self._note_durable(replica, replica.progress_just_written())

    def _note_durable(self, replica, progress):
        self.ledger.votes_are_on_disk(replica, progress)
        durable = self.ever_durable[replica.name, replica.server]
        for actor, counter in progress.items():
            if durable.get(actor, 0) < counter:
                durable[actor] = counter

    def advancing(self, replica, actor, after, through):
        if through <= after:
            raise Violation(3, f"{replica.name}'s progress for {actor} goes from {after} to {through}")
        if (last := self.ledger.by_dot.get((actor, through))) and last.batch and last is not last.batch[-1]:
            raise Violation(23, f"{replica.name}'s progress for {actor} stops at {through}, inside a batch")
        for counter in range(after + 1, through + 1):
            if (written := self.ledger.by_dot.get((actor, counter))) is None:
                raise Violation(6, f"{replica.name} claims to hold {actor, counter}, which was never issued")
            self.ledger.reaching_a_store(replica, written)
            self.require(replica, written, 3, "advances its progress past")

    def dropped(self, replica, slots):
        self.checks["pruned"] += len(slots)
        for slot in slots:
            self.require(replica, self.ledger.by_dot[slot.versions[0][:2]], 2, "prunes")

    def _expiring(self, tombstone, gone):
        """A value that no client deleted has outlived its ttl, or is a log's base that has outlived `keep`."""
        for version in [each for each in gone if each.value is not None]:
            key = self.ledger.by_dot[version[:2]].key
            if version.expires is not None or not self.ledger.by_slot[key, kinds.MARKER]:
                self.forgetting.expiring(tombstone, [version])
                continue
            self.checks["base pruned"] += 1
            rules = self.configs[0].rules_for(key)
            if not rules or any(rule.keep is None or not self.clocks.is_older(version, rule.keep) for rule in rules):
                raise Violation(8, f"{tombstone.writer} prunes the base of {key!r}, which is to be kept")
            for replica in [each for each in self.cluster if each.store and not self.losses]:
                self.check_counts(replica, key, owed=msgpack.unpackb(version.value))

    def check_counts(self, replica, key, owed):
        """For a log sharded from a list, whose items all differ and whose rules group them by their field `id`."""
        rows = summary_rows(replica.store.scan(key, kinds.SUMMARY, kinds.END))
        for rule in self.configs[0].rules_for(key):
            counts = Counter()
            for row in [each for each in rows if each.rule == rule.id]:
                counts[row.group["id"]] += row.count
            if twice := [item for item, count in counts.items() if count > 1]:
                raise Violation(8, f"{replica.name}'s rollup of {key!r} has counted {twice} more than once")
            if missing := [item for item in owed if not counts[item["id"]]]:
                raise Violation(8, f"{replica.name}'s rollup of {key!r} has not counted {missing}")

    def require(self, replica, written, promise, deed):
        """The replica must hold the write, or what replaced it, or what a pruned entry leaves."""
        if written.key in self.damaged or self.ledger.has(replica.store.get(written.key, written.slot_id), written.dot):
            return
        if written.dot in self.ledger.forgotten:
            return self._require_gone(replica, written)
        if not self.may_be_gone(written, replica):
            raise Violation(promise, f"{replica.name} {deed} {written.dot} of {written.key!r}, and lacks it")
        for rule in self.configs[0].rules_for(written.key):
            window = int(written.version.time // rule.window)
            summaries = replica.store.get(written.key, kinds.summary_id(rule.id, written.dot[0], window))
            if not any(msgpack.unpackb(each.value)[0] >= written.dot[1] for each in summaries.versions):
                raise Violation(8, f"{replica.name} {deed} {written.dot} of {written.key!r}, and lacks its summary")

    def _require_gone(self, replica, written):
        """A store that does without a collected write must do without all that it replaced."""
        if held := [v for v in replica.store.get(written.key, written.slot_id).live if v[:2] in written.past]:
            raise Violation(7, f"{replica.name} is past {written.dot} of {written.key!r}, and holds {held}")

    def may_be_gone(self, written, replica):
        if written.slot_id[:1] != kinds.ENTRY:
            return False
        floors = self.ledger.by_slot[written.key, kinds.named(kinds.FLOOR, written.dot[0])]
        keeps = [rule.keep for rule in self.configs[0].rules_for(written.key)]
        has_expired = keeps and None not in keeps and self.clocks.is_older(written.version, max(keeps))
        return has_expired or any(written.dot in floor.hides for floor in floors)

    def _running(self, replica, draft, run, term, job):
        intents = [self._intent_of(write) for write in job.submission.transaction.writes]
        for intent in intents:
            intent.ruled_on, intent.ruled_at = visible(replica, intent.write.key, draft), draft.now
        results = run(term, job)
        if intents and job.submission.transaction.writes[0].op == "rate" and results[0] is not None:
            intents[0].granted_at = self.cluster.now + results[0]
        return results

    def _refusing(self, refuse, job):
        """For a preview of another term. What that term's proposer made of it no longer counts."""
        for write in job.submission.transaction.writes:
            self._intent_of(write).ruled_on = None
        return refuse(job)

    def _applying(self, replica, store, apply, edit):
        write, findings = edit.write, edit.findings
        intent, is_drafted = self._intent_of(write), store is not replica.store
        if intent.is_worked_out:  # by the proposer, which turns it into a `put` on what it holds
            intent.write, intent.view = write._replace(w=intent.write.w), visible(replica, write.key, store)
        earlier = [each for each in intent.twins if each.written]
        if (
            earlier
            and not earlier[0].took_steps
            and not is_drafted
            and not (write.needs_deciders and self.consensus.is_void)
        ):
            raise Violation(5, f"{earlier[0]} takes effect a second time")
        if not (intent.took_steps and write.extent and write.extent == intent.write.extent):  # or else it is resumed
            intent.saw = visible(replica, write.key, store) if intent.view is None else intent.view
            intent.write = intent.write._replace(extent=write.extent)
        elif intent.is_committed:  # by an old copy of the store
            intent = replace(intent, written=[], is_committed=False)
        if findings and findings.members is not None:  # entries that arrived since are left as they are
            folded = {kinds.entry_id(*each[:2]) for each in findings.members.get("log", ())}
            intent.saw = {at: it for at, it in intent.saw.items() if at[:1] != kinds.ENTRY or at in folded}
        if is_drafted:
            intent.ruled_on, intent.ruled_at = visible(replica, write.key, store), store.now
        elif write.needs_deciders and write.op != "put":
            raise Violation(14, f"{intent} is made without the deciders")
        config = replica.node._env.config  # after a freeze, it serves waiting requests before it reads a new one
        intent.configs_before, intent.losses_before = self.configs.index(config), len(self.losses)
        is_sharding = write.op in ("shard", "unshard")
        before = is_sharding and visible(replica, write.key, store)
        try:
            steps = self._making(intent, apply, edit)
        except SwarmError:
            if intent.written and not is_drafted:
                raise Violation(2, f"{intent} was refused, and changed the key") from None
            raise
        if is_sharding and write.key not in self.damaged:
            self._check_same_value(intent, before, fold(write.key, visible(replica, write.key, store)), edit.findings)
        return steps and self._stepping(intent, steps)

    def _making_blind(self, make, agent, writes):
        self._blind_run = [Edit(write, agent) for write in writes]
        return make(agent, writes)

    def issuing_rows(self, replica, changes, show):
        """Each is judged as the write by itself would be."""
        for edit, (row, before) in zip(self._blind_run, changes, strict=False):
            if not {at[:1] for at in replica.slots(row.key)} <= kinds.PLAIN_REGISTER:
                raise Violation(2, f"{edit.write} is made as if its key were only a register")
            assert (row.key, row.slot.versions[0].value) == (edit.write.key, edit.write.value), "it is another's row"
            self.checks["blind"] += 1
            self._applying(replica, replica.store, lambda _, change=(row, before): show([change]), edit)

    def _adding_up(self, replica, add_up, increments):
        """They share one dot, which the ledger puts down to an intent that is their sum."""
        intents = [self._intent_of(write) for write, _ in increments]
        if any(each.written for each in intents) or len(set(intents)) < len(intents):
            raise Violation(5, f"one of {intents} takes effect a second time")
        total = replace(intents[0], write=intents[0].write._replace(value=sum(it.write.value for it in intents)))
        total.written, configs_before = [], self.configs.index(replica.node._env.config)
        for intent in intents:
            intent.written, intent.configs_before, intent.losses_before = (
                total.written,
                configs_before,
                len(self.losses),
            )
        self.checks["added up"] += len(intents) - 1
        self._making(total, add_up, increments)

    def _making(self, intent, function, *arguments):
        self.ledger.making = intent
        try:
            return function(*arguments)
        finally:
            self.ledger.making = None

    def _stepping(self, intent, steps):
        while self._making(intent, next, steps, "finished") != "finished":
            intent.took_steps = True
            yield

    def _check_same_value(self, intent, slots, after, findings):
        self.checks[intent.write.op] += 1
        before = fold(after.key, slots)
        if findings and before.kind == "map" and after.exists:  # it outlasts a delete that came while it was looking
            deleted = [at for at, it in slots.items() if not it.live and not covers(findings.through, it.clock)]
            names = {kinds.name_of(at) for at in deleted if at[:1] == kinds.FIELD} - before.value.keys()
            after = replace(after, siblings=[{name: it for name, it in after.value.items() if name not in names}])
        if before.kind == "log" and after.exists and sorted(map(repr, before.value)) == sorted(map(repr, after.value)):
            return  # an entry that arrives during a long undo comes after the others, whatever its time
        if before.exists and len(before.siblings) == 1 and after.siblings[-1:] != before.siblings:
            raise Violation(9, f"{intent} changed the value from {before.siblings} to {after.siblings}")

    # What clients ask, and are told

    def asked(self, task, request):
        client = task.client
        self.queues.asked(task, request)
        self.pipelines.asked(task, request)
        match request:
            case MakeWrite():
                return replace(request, write=self._intend(task, request.write))
            case TryTransaction(transaction=transaction):
                writes = [
                    self._intend(task, write, request.turn, transaction, number)
                    for number, write in enumerate(transaction.writes)
                ]
                return replace(request, transaction=transaction._replace(writes=writes))
            case MakeBatch():
                return replace(request, writes=[self._intend(task, write) for write in request.writes])
            case ReadKey(bookmark=None) | ReadKeys() | ScanKeys():
                home = self.cluster.replicas.get(client.home)
                for key in [request.key] if type(request) is ReadKey else getattr(request, "keys", [*self.by_key]):
                    owed = [each for each in self.by_key[key] if each.is_committed]
                    task.readings[key] = SimpleNamespace(
                        slots={},
                        progress=None,
                        began=home and home.store and home.store.now,
                        r=request.r,
                        owed=self.consensus.owed(key) if request.r == FRESH else owed,
                    )
        return request

    def _intend(self, task, write, turn=None, transaction=None, number=0):
        """A write's `seconds` feed only statistics, so here they carry its number through the replica, negated."""
        client, preview = task.client, transaction and transaction.preview
        op_id, op_key = (transaction.op_id, transaction.op_key) if transaction else (write.op_id, write.key)
        twins = self._by_op_id[client.agent, op_key, op_id, number] if op_id else []
        view = write.context and self._views.get((write.key, pack(write.context), preview), {})
        if write.is_patch:  # its context has only the fields that it changes
            view = task.readings[write.key].slots
        client.last_intent = intent = Intent(write._replace(w=(transaction or write).w), client.agent, view, twins)
        intent.preview, intent.is_worked_out = preview, write.op in ("adjust", "rate")
        twins.append(intent)
        if write.needs_deciders:  # an `update` begins with its first attempt
            intent.owed = self._owed_by_turn.setdefault((turn or intent, write.key), self.consensus.owed(write.key))
        self.by_key[write.key].append(intent)
        self.intents.append(intent)
        return write._replace(seconds=-float(len(self.intents) - 1))

    def _intent_of(self, write):
        return self.intents[int(-write.seconds)]

    def _decided_in(self, request):
        if type(request) is TryTransaction:
            return [self._intent_of(write) for write in request.transaction.writes]
        return [self._intent_of(request.write)] if type(request) is MakeWrite and request.write.needs_deciders else []

    def failed(self, task, request, error):
        for intent in self._decided_in(request):
            if isinstance(error, Conflict) and type(request) is MakeWrite and not intent.is_worked_out:
                self.consensus.answered(self.cluster.replicas.get(task.client.home), intent, is_made=False)
            elif not isinstance(error, OutcomeUnknown):
                self.consensus.refused(intent)

    def answered(self, task, request, result):
        self.queues.answered(task, request, result)
        self.pipelines.answered(task, request, result)
        match request:
            case MakeWrite():
                for intent in self._decided_in(request):
                    self.consensus.answered(self.cluster.replicas.get(task.client.home), intent, is_made=True)
                if result.results != (None,):  # a rate that was not granted
                    self._check_outcome(self._intent_of(request.write), result)
            case TryTransaction():
                self._take_attempt(task, self._decided_in(request), result)
            case MakeBatch():
                for write, outcome in zip(request.writes, result.outcomes, strict=False):
                    self._check_outcome(self._intent_of(write), outcome)
            case Confirm():
                self._check_outcome(task.client.last_intent, result)
            case ReadKey():
                self._take_page(task, request.key, *result)
            case ReadKeys():
                for key, page in zip(request.keys, result, strict=False):
                    self._take_page(task, key, *(SlotPage.decoded(page) if isinstance(page, bytes) else page))
            case ScanKeys():
                for key, found in result.keys.items():
                    page = SlotPage.decoded(found) if isinstance(found, bytes) else found
                    unwritten = SimpleNamespace(slots={}, progress=None, began=None, r=request.r, owed=[])
                    task.readings.setdefault(key, unwritten)  # when it was asked for
                    self._take_page(task, key, *page)

    def _take_attempt(self, task, intents, attempted):
        outcome, changed, keys, preview, _ = attempted
        for intent in intents:
            if outcome or (intent.write.key == changed and intent.write.conditional):
                self.consensus.answered(self.cluster.replicas.get(task.client.home), intent, bool(outcome))
            if outcome:
                self._check_outcome(intent, outcome)
            else:
                self.consensus.refused(intent)
        for key, slots in (keys or {}).items():
            reading = task.readings.setdefault(key, SimpleNamespace())  # there is none if it was guessed
            self._views[key, pack(fold(key, dict(slots)).seen()), preview] = reading.slots = dict(slots)

    def _take_page(self, task, key, slots, bookmark, progress):
        task.readings[key].slots.update(slots)
        task.readings[key].progress = task.readings[key].progress or progress
        if bookmark is None:
            self._check_read(self.cluster.replicas.get(task.client.home), key, task.readings[key])

    def _check_outcome(self, asked, outcome):
        for intent in [each for each in asked.twins if each.written and outcome.copies]:
            holders = [
                place
                for place, durable in self.ever_durable.items()
                if durable.get(intent.written[-1].dot[0], 0) >= intent.written[-1].dot[1]
            ]
            servers = {server for _, server in holders}
            w, spans_servers = self._quorum_of(intent)
            is_short = len(holders) < w or len(servers) < 1 + spans_servers
            if outcome.copies > len(holders) or not servers >= set(outcome.servers) or (outcome.committed and is_short):
                raise Violation(1, f"{intent} with w={w} is answered {outcome}, and only {holders} ever stored it")
            self.checks["committed" if outcome.committed else "pending"] += 1
            intent.is_committed |= outcome.committed
            # While the deciders change, replicas may count a majority of different ones.
            is_steady = self.configs[intent.configs_before] is self.configs[-1] and not self.is_changing
            intent.has_majority |= bool(intent.written[0].batch) or (outcome.majority and is_steady)
        if not any(each.written for each in asked.twins) and asked.write.op != "put":  # which may change nothing
            raise Violation(1, f"{asked} is answered {outcome}, and wrote nothing")

    def _quorum_of(self, intent):
        configs = self.configs[intent.configs_before :]
        w = min(_size(intent.write.w or config.quorum.write, config) for config in configs)
        return w, w > 1 and all(len(config.by_server) > 1 for config in configs)

    def is_quorum(self, replicas, intent):
        w, spans_servers = self._quorum_of(intent)
        return len(replicas) >= w and not (spans_servers and len({each.server for each in replicas}) == 1)

    def must_survive(self, intent):
        lost, (w, spans_servers) = set(self.losses[intent.losses_before :]), self._quorum_of(intent)
        is_bearable = len(lost) < w or (spans_servers and len({server for _, server in lost}) == 1)
        return intent.is_committed and is_bearable and intent.write.key not in self.damaged

    def _check_read(self, replica, key, reading):
        read = fold(key, reading.slots, reading.progress)
        slots = reading.slots = self.retirement.in_full(key, reading.slots)
        for context in (read.seen(), from_token(key, read.context)[0]):
            self._views[key, pack(context), None] = slots
        self.forgetting.read(replica, key, slots, reading.began)
        self.checks["read"] += 1
        if not self.ledger.by_slot[key, kinds.MARKER] and key not in self.damaged:
            meaning.check_read(self.ledger, read, slots)
        if reading.r == FRESH:
            self.checks["fresh read"] += len(owed := self.consensus.still_owed(reading.owed))
            return replica and self.check_shows(replica, slots, owed, 15)
        config = self.configs[-1]
        r, total = _size(reading.r or config.quorum.read, config), len(config.members)
        owed = []
        for intent in reading.owed:
            # A read of one replica trusts a refilled store, unless the swarm's own W is N.
            is_exempt = r == 1 and _size(config.quorum.write, config) < total and self.losses[intent.losses_before :]
            is_unchanged = self.configs[intent.configs_before].epoch == config.epoch
            if is_unchanged and self._quorum_of(intent)[0] + r > total and self.must_survive(intent) and not is_exempt:
                owed.append(intent)
        self.checks["quorum read"] += len(owed)
        if replica:
            self.check_shows(replica, slots, owed, 4)

    def _may_go_unshown(self, written, slots):
        """Reads leave out floors, retired actors' zeros and a collection's tombstones. Collected ones are nowhere."""
        slot, tag, ledger = slots.get(written.slot_id), written.slot_id[:1], self.ledger
        if slot is None and tag in (kinds.FLOOR, kinds.ZERO):
            return written.hides.isdisjoint(each.dot for each in meaning.showing(ledger, slots))
        if slot is None and tag == kinds.SHARD:
            zeros = ledger.by_slot[written.key, kinds.ZERO + written.slot_id[1:]]
            return any(written.dot in each.hides for each in zeros)
        if slot and any(version[:2] in written.past for version in slot.live):
            return False
        if slot is None and self._may_have_expired(written):
            return True
        return written.dot in self.ledger.forgotten or (slot is None and self.ledger.is_deleted(written))

    def _may_have_expired(self, written):
        """It, or what replaced it."""
        return any(
            written.dot in each.past and self.clocks.has_lived(each.version, each.intent.write.ttl)
            for each in self.ledger.by_slot[written.key, written.slot_id]
            if each.version.expires is not None and each.intent and each.intent.write.ttl
        )

    def check_shows(self, replica, slots, intents, promise):
        """A reader of these slots must see each of these writes or something newer, and nothing that they deleted."""
        known = self.ledger.known_in(slots.values())
        for intent in intents:
            for written in intent.written:
                if self.consensus.is_void and written.batch is not intent.written[-1].batch:
                    continue  # that decision was lost with its deciders, and the receipt is for the one made again
                if written.dot in known or self._may_go_unshown(written, slots):
                    continue
                if not self.may_be_gone(written, replica):
                    raise Violation(promise, f"a read through {replica.name} lacks {intent}, which was committed")
            if intent.write.op == "delete":
                self.checks["delete"] += 1
                shown = meaning.showing(self.ledger, slots)
                if returned := [each.dot for each in meaning.showing(self.ledger, intent.saw) if each in shown]:
                    raise Violation(7, f"{replica.name} shows {returned}, which {intent} had seen")
