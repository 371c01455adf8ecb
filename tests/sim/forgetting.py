"""Judges what replicas forget: history that every member had, what that had deleted, and values whose time is up."""

import msgpack

from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import covers
from tests.sim.ledger import Violation


def _is_history(slot_id, version, slot):
    if slot_id != kinds.LEASE:
        return version.value is None
    grants = {each: msgpack.unpackb(each.value) for each in slot.versions}
    return grants[version][4] or max(grants.values())[4]  # released, or the last is


class Forgetting:
    def __init__(self, oracle):
        self._oracle, self._ledger = oracle, oracle.ledger
        self._is_purging = False
        oracle.ledger.on_expiry = self.expiring

    def started(self, replica):
        purge = replica.node._keyspace.merger.purge

        def purging(*arguments):
            self._is_purging = True
            try:
                return purge(*arguments)
            finally:
                self._is_purging = False

        replica.node._keyspace.merger.purge = purging

    def rewriting(self, replica, key, slot_id, before, after):
        oracle, ledger = self._oracle, self._ledger
        gone = [each for each in before.versions if each not in after.versions]
        if self._is_purging:
            oracle.checks["purged"] += len(gone)
            for version in gone:
                is_over = version[:2] in ledger.forgotten or ledger.is_replaced(version[:2])
                if not is_over and key not in oracle.damaged:
                    raise Violation(2, f"{replica.name} purges {version} of {key!r}, which nothing had replaced")
            return
        if kept := [each for each in gone if not _is_history(slot_id, each, before)]:
            raise Violation(2, f"{replica.name} collects {kept} of {key!r}, which is more than history")
        if not gone and not covers(replica.store.state.collected, before.clock):
            return self._shedding(replica, key, slot_id, before, after)
        if not any(self._all_had(config, before.clock) for config in oracle.configs):
            raise Violation(19, f"{replica.name} collects {before} of {key!r}, which some replica never had")
        oracle.checks["collected" if gone else "retired"] += 1
        ledger.forget(before, after)

    def _shedding(self, replica, key, slot_id, before, after):
        """An actor may leave the clock of a busy slot once every replica has had what replaced its version."""
        oracle, ledger = self._oracle, self._ledger
        writes = [each for each in ledger.by_slot[key, slot_id] if self._everyone_had(each.dot)]
        for dot in sorted(before.clock.items() - after.clock.items()):
            is_over = dot in ledger.forgotten or any(dot in each.past and dot != each.dot for each in writes)
            if not is_over and key not in oracle.damaged:
                raise Violation(19, f"{replica.name} sheds {dot} of {key!r}, which some replica may still hold")
            oracle.checks["shed"] += 1
            ledger.forgotten |= ledger.by_dot[dot].past

    def _everyone_had(self, dot):
        return any(self._all_had(config, dict([dot])) for config in self._oracle.configs)

    def committed(self, replica):
        if not covers(replica.store.progress, replica.store.state.collected):
            raise Violation(19, f"{replica.name} takes a collected point that its progress does not cover")

    def expiring(self, tombstone, gone):
        for version in [each for each in gone if each.value is not None]:
            self._oracle.checks["expired"] += 1
            self._require_expired(version, f"{tombstone.writer} deletes")

    def read(self, replica, key, slots, began):
        """`began` is the replica's swarm time when the read was sent."""
        for version in [each for slot in slots.values() for each in slot.versions]:
            if version.value is None and (stored := self._ledger.by_dot[version[:2]].version).value is not None:
                self._require_expired(stored, "a read hides")
            elif (
                version.expires is not None
                and began
                and replica
                and replica.store
                and version.expires < min(began, replica.store.now)
            ):
                raise Violation(19, f"a read of {key!r} shows {version}, which has expired")

    def _require_expired(self, version, deed):
        ttl = self._ledger.by_dot[version[:2]].intent.write.ttl
        if ttl is None or not self._oracle.clocks.has_lived(version, ttl):
            raise Violation(18, f"{deed} {version}, whose ttl of {ttl} has not run out")

    def _all_had(self, config, clock):
        """The first replica is left out: it counts what it commits in the same step."""
        return all(covers(self._oracle.ever_durable[each.name, each.server], clock) for each in config.members[1:])
