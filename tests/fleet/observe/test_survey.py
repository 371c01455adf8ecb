"""Guards against an inventory that points at the wrong machines. Most of these servers are only their files."""

import asyncio
import signal
from dataclasses import replace

import pytest

from swarmctl.fleet.access.sites import open_site
from swarmctl.fleet.inventory import Agents, Inventory, Server, SshAddress
from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.observe import dead_servers
from swarmctl.fleet.observe.deployment import read_deployment, roster_text
from swarmctl.fleet.observe.survey import check_replaced_servers, take_survey
from swarmctl.model.errors import AccessDenied, InvalidInput, SwarmError, Unavailable
from swarmctl.model.swarm.config import Quorum, SwarmConfig
from swarmctl.ops.lifecycle.down import servers_to_stop
from tests.fleet.plan.imaginary import Servers, inventory

CONFIG = SwarmConfig("id", "test", 1, (), Quorum(1))


def servers(pairs):
    """From "a=one b=two"."""
    return tuple(Server(name, SshAddress(host)) for name, host in (pair.split("=") for pair in pairs.split()))


def member(name, roster, number=1):
    config = replace(CONFIG, number=number).to_json()
    return {"server": name, "servers.json": roster_text(servers(roster)), "config.json": config, "secret": "s"}


class Machines:
    def __init__(self, **files):
        self.files, self.asked = files, []

    def host(self, server):
        return Machine(self, server.ssh.host)

    def known_servers(self, roster):
        return roster.values()

    def survey(self, listed, abandon=()):
        async def checked():
            survey = await take_survey(self, inventory, lock=False, abandon=abandon)
            await check_replaced_servers(self, survey, abandon)
            return survey

        inventory = Inventory("test", servers(listed), Agents.numbered(1))
        return inventory, asyncio.run(checked())


class Machine:
    def __init__(self, machines, address):
        self._machines, self._address = machines, address

    async def read_files(self):
        self._machines.asked.append(self._address)
        if self._address not in self._machines.files:
            raise Unavailable("No route.")
        return self._machines.files[self._address]

    async def observe(self, lock):
        return Facts(files=await self.read_files())


@pytest.fixture
def machines():
    return Machines(one=member("a", "a=one b=two"), two=member("b", "a=one b=two"), bare={})


def test_each_server_is_asked_once_and_one_taken_out_is_found_unless_abandoned(machines):
    machines.survey("a=one b=two")
    assert machines.asked == ["one", "two"]
    assert list(machines.survey("a=one")[1].servers) == ["a", "b"]
    machines.asked.clear()
    assert list(machines.survey("a=one", abandon=["b"])[1].failures) == ["b"]
    assert machines.asked == ["one"]


@pytest.mark.parametrize("listed", ["a=one renamed=two", "a=two b=one"])
def test_a_machine_under_another_name_is_refused(machines, listed):
    with pytest.raises(InvalidInput, match="belongs to the swarm as b"):
        machines.survey(listed)


def test_a_name_passes_to_a_new_machine_only_if_the_old_one_is_gone(machines):
    with pytest.raises(InvalidInput, match="still answers at two"):
        machines.survey("a=one b=bare")
    del machines.files["two"]
    assert machines.survey("a=one b=bare")[1].failures == {}


def test_a_purge_never_spreads_to_servers_that_the_inventory_leaves_out(machines):
    assert servers_to_stop(*machines.survey("b=two"), purge=False) == ["a", "b"]
    with pytest.raises(InvalidInput, match="also runs on a"):
        servers_to_stop(*machines.survey("b=two"), purge=True)
    machines.files["one"] = member("a", "a=one", number=2)
    assert servers_to_stop(*machines.survey("b=two"), purge=True) == ["b"]


def test_a_replaced_machine_that_comes_back_does_not_pass_for_its_successor(machines):
    machines.files |= {"one": member("a", "a=one b=new", number=2), "new": member("b", "a=one b=new", number=2)}
    with pytest.raises(InvalidInput, match="the swarm's b still answers at new"):
        machines.survey("a=one b=two")
    for purge in (False, True):
        assert servers_to_stop(*machines.survey("b=two", abandon=["b"]), purge) == ["b"]
    machines.files["alias"] = machines.files["new"]
    assert machines.survey("a=one b=alias")[1].replaced == {}


def test_a_replacement_needs_a_yes_and_raises_the_number():
    wanted, imaginary = inventory("a b"), Servers()
    imaginary.up(wanted)
    imaginary.write("a", {"servers.json": roster_text([Server("a"), *servers("b=old")])})
    imaginary.facts["b"] = Facts()
    plan = imaginary.plan(wanted)
    assert [change.action for change in plan.changes if change.destructive] == ["replace"]
    assert plan.expected.config.number > imaginary.config.number


def test_a_server_is_not_taken_for_dead_while_its_replicas_are_heard_or_it_refuses_our_login(swarm, monkeypatch):
    def check(failure, *lost, abandon=()):
        async def checked():
            async with open_site(swarm.inventory) as site:
                survey = await take_survey(site, swarm.inventory, lock=False)
                reached = {name: server for name, server in survey.servers.items() if name not in lost}
                survey = replace(survey, servers=reached, failures=dict.fromkeys(lost, failure))
                await dead_servers.check_dead(site, survey, abandon)

        asyncio.run(checked())

    with monkeypatch.context() as patch, pytest.raises(InvalidInput, match="still hear"):
        patch.setattr(dead_servers, "SILENCE_SECONDS", 0)
        check(Unavailable("No route."), "s3")
    check(Unavailable("No route."), "s3", abandon=["s3"])
    swarm.kill("agent-3", signal=signal.SIGTERM)
    check(Unavailable("No route."), "s3")
    with pytest.raises(InvalidInput, match="does not seem to be dead"):
        check(AccessDenied("Wrong key."), "s3")
    with pytest.raises(InvalidInput, match="start again empty"):
        check(Unavailable("No route."), "s1", "s2", "s3")


def test_two_swarms_of_one_name_are_not_merged():
    other = {"config.json": replace(CONFIG, swarm_id="other").to_json()}
    with pytest.raises(SwarmError, match="different swarms"):
        read_deployment({"a": member("a", "a=one"), "b": other})


@pytest.mark.parametrize(
    ("held", "agreed"),
    [
        (["old new", "old", "old"], ("old", "new")),
        (["new old", "old new", "old new"], ("new", "old")),
        (["new", "new old", "new old"], ("new", "old")),
        (["garbage", "", "old", "old"], ("old",)),
    ],
)
def test_the_secret_to_dial_with_during_a_rotation_or_after_damage(held, agreed):
    files = {f"s{index}": {**member("a", "a=one"), "secret": text} for index, text in enumerate(held)}
    assert read_deployment(files).secrets == agreed
