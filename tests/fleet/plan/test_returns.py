from dataclasses import replace

from swarmctl.fleet.inventory import Server, SshAddress
from swarmctl.fleet.plan.returns import removals
from swarmctl.model.swarm.removal import REMOVED_FILE, removals_text
from tests.fleet.plan.imaginary import Servers, inventory


def test_a_dead_server_gets_notice_until_it_is_abandoned_or_listed_again():
    def notices(names, abandon=()):
        remote = tuple(Server(name, SshAddress(name)) for name in names.split())
        wanted = replace(inventory(names), servers=remote)
        return removals(wanted, servers.survey(wanted), abandon)

    servers = Servers()
    number = servers.up(inventory()).expected.config.number
    servers.dead.add("c")
    [notice] = notices("a b").values()
    assert notice.host == "host-c" and notice.binds("c", number, ["s3cret"])
    assert notices("a b", abandon=["c"]) == {}

    servers.up(inventory("a b"))
    for name in "ab":
        servers.write(name, {REMOVED_FILE: removals_text([notice])})
    assert (notices("a b"), notices("a b", abandon=["c"])) == ({"c": notice}, {})
    servers.dead.clear()
    assert notices("a b c") == {}
