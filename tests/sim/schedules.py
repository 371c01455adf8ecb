"""A schedule gets one task for each time, although the operator keeps dropping them, which forgets their ids."""

from swarmctl.api.plan import ask
from swarmctl.model.encoding.packing import unpack
from swarmctl.model.keys import tasks
from swarmctl.model.slots import kinds
from swarmctl.model.swarm.schedules import Schedule
from swarmctl.protocol.wire.queues import ChangeTasks
from tests.sim.ledger import Violation

TICKS = Schedule("s", "ticks", "1", every=2)


def drop_ticks(operator, replica):
    now, operator.home = int(operator.cluster[replica].wall), replica
    yield from ask(ChangeTasks(TICKS.queue, "drop", [TICKS.task_id(time) for time in range(now - 4, now + 2)]))


def check_ticks(cluster):
    oracle, key = cluster.oracle, tasks.key_of(TICKS.queue)
    slow, fast = oracle.clocks.excused()
    # A majority of wrong clocks is followed, and what was served under those may come round again.
    if oracle.consensus.is_void or {key, kinds.NO_KEY} & oracle.damaged or fast - slow > 3000:
        return
    for (its_key, slot_id), writes in list(oracle.ledger.by_slot.items()):
        if its_key == key:
            oracle.checks["scheduled"] += 1
            puts = [each.dot for each in writes if each.is_decided and _is_put(each.version.value)]
            if len(puts) > 1:
                raise Violation(20, f"the time {kinds.name_of(slot_id)} got a task more than once: {puts}")


def _is_put(packed):
    return packed and unpack(packed)[0] == "waiting"
