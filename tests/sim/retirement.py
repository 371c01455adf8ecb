"""Judges what a replica says in place of retired actors, against all that its store holds at that instant."""

from functools import partial

import msgpack

from swarmctl.model.encoding.packing import pack
from swarmctl.model.keys.read import fold
from swarmctl.model.slots import kinds
from swarmctl.model.slots.retirement import is_generation
from swarmctl.model.slots.slot import age_order, as_of
from swarmctl.protocol.keyspace import log_base
from swarmctl.protocol.wire.queries import ReadEntries, ReadKey, ReadKeys, ReadLastEntries, ScanKeys, SlotPage
from tests.sim.ledger import Violation, visible

_COUNTER = kinds.TAGS["counter"]


def _is_sum(slot_id):
    return slot_id[:2] == kinds.SHARD + b"#"


class Retirement:
    def __init__(self, oracle):
        self._oracle, self._ledger = oracle, oracle.ledger
        self._summed = {}
        """By key and stand-in, the shards and zeros that it stood for."""
        self._passed = {}
        """By key and cursor, the entries that its holder was given, or asked to skip."""

    def started(self, replica):
        reader = replica.node._services.reader
        reader._answer = partial(self._answering, replica, reader._answer)
        read_at_once = reader.read_at_once

        def reading_at_once(read):
            if page := read_at_once(read):
                self._check_page(replica, read.key, page)
            return page

        reader.read_at_once = reading_at_once

    def in_full(self, key, slots):
        """A read's slots, with the real ones in place of stand-ins."""
        full = {slot_id: slot for slot_id, slot in slots.items() if slot_id[:1] != kinds.GENERATION}
        for slot_id in filter(_is_sum, slots):
            full |= self._summed[key, pack(full.pop(slot_id))]
        return full

    def _answering(self, replica, answer, query):
        result = answer(query)
        match query:
            case ReadKey(bookmark=None):
                self._check_page(replica, query.key, result)
            case ReadKeys():
                for key, page in zip(query.keys, result, strict=False):
                    self._check_page(replica, key, _unpacked(page))
            case ScanKeys():
                for key, page in result.keys.items():
                    self._check_page(replica, key, _unpacked(page))
            case ReadEntries() | ReadLastEntries(through=None) if query.key not in self._oracle.damaged:
                self._check_entries(replica, query, result)
        return result

    def _check_page(self, replica, key, page):
        sent, held = dict(page.slots), visible(replica, key)
        left_out = {i: slot for i, slot in held.items() if i[:1] in _COUNTER and i not in sent}
        for slot_id in filter(_is_sum, sent):
            self._oracle.checks["summed"] += 1
            self._summed[key, pack(sent[slot_id])] = left_out
        if page.bookmark is None:
            said, true = fold(key, sent), fold(key, {i: as_of(slot, replica.store.now) for i, slot in held.items()})
            if repr((said.siblings, said.other_kinds)) != repr((true.siblings, true.other_kinds)):
                raise Violation(19, f"{replica.name} gives {said}, and holds {true}")

    def _check_entries(self, replica, query, page):
        key, held = query.key, visible(replica, query.key)
        hidden = self._ledger.hidden_in(self._ledger.known_in(held.values()))
        entries = [slot.versions[0] for i, slot in held.items() if i[:1] == kinds.ENTRY]
        entries = sorted([each for each in entries if each[:2] not in hidden], key=age_order)
        passed = self._passed.get((key, pack(sorted(query.after.items()))), {})
        if of_base := [each for each in page.entries if each.actor == log_base.ACTOR]:
            whole = fold(key, held).value
            if any(each.value != pack(whole[each.counter - 1]) for each in of_base):
                raise Violation(19, f"{replica.name} answers {query} with {page}, and the log is {whole}")
            if type(query) is ReadEntries:
                return
            page = page._replace(entries=page.entries[: -len(of_base)])
        new = [each for each in entries if not each.is_covered_by(passed)]
        due = [each for each in new if each.time >= (query.since or 0)]
        is_last = type(query) is ReadLastEntries
        # A cursor also passes what was gone from the replica that gave it.
        owed = [
            each
            for each in (due[::-1] if is_last else due)
            if each in page.entries or not self._oracle.may_be_gone(self._ledger.by_dot[each[:2]], replica)
        ]
        if page.entries != owed[: len(page.entries)] or (len(owed) > len(page.entries) and not page.more):
            raise Violation(19, f"{replica.name} answers {query} with {page}, and the cursor is owed {owed}")
        skipped = new if is_last else [each for each in new if each not in due or each in page.entries]
        self._oracle.checks["abridged"] += any(map(is_generation, page.passed))
        self._passed[key, pack(sorted(page.passed.items()))] = passed | dict(sorted(each[:2] for each in skipped))

    def hidden_besides(self, written, seen):
        """A context that names a generation also covers what its read left out, as deleted or pruned."""
        ledger, context, actor = self._ledger, written.intent.write.context, kinds.name_of(written.slot_id)
        if not (context and any(map(is_generation, [*context.tallies, *context.tails]))):
            return set()
        self._oracle.checks["spelt out"] += 1
        through, earlier = msgpack.unpackb(written.version.value)[0], ledger.by_slot[written.key, written.slot_id]
        if written.slot_id[:1] == kinds.ZERO:
            dots = {each.dot for each in ledger.by_slot[written.key, kinds.named(kinds.SHARD, actor)]}
            gone = max([msgpack.unpackb(each.version.value)[0] for each in earlier], default=0)
        else:
            dots = {each.dot for each in ledger.entries[written.key, actor]}
            gone = max([max(msgpack.unpackb(each.version.value)[:2]) for each in earlier], default=0)
        besides = {dot for dot in dots if dot[1] <= through} - seen
        if unseen := [dot for dot in besides if dot[1] > gone and written.key not in self._oracle.damaged]:
            raise Violation(2, f"{written.intent} deletes {unseen}, which its context had not seen")
        return besides


def _unpacked(page):
    return SlotPage.decoded(page) if type(page) is bytes else page
