"""Fifty workers crawl a site that grows under them. CRAWL_PAGES=5000 runs it at full size."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.examples.crawler import POISON, SLOW
from tests.support.waiting import wait_for

PAGES = int(os.environ.get("CRAWL_PAGES", "500"))
CRAWLER = Path(__file__).with_name("crawler.py")


@pytest.mark.saturating
def test_a_crawl_is_finished_through_kills_and_a_partition(make_swarm):
    swarm = make_swarm({"count": 50, "replicas": "per-server"})
    residents = {server: members[0].agents for server, members in swarm.config.by_server.items()}
    crews = [agents[half::2] for agents in residents.values() for half in (0, 1)]
    client = swarm.connect(residents["s2"][0], timeout=120)
    with ExitStack() as exits:

        def start(crew):
            command = [sys.executable, CRAWLER, str(PAGES), *crew]
            process = exits.enter_context(subprocess.Popen(command, env=os.environ | swarm.cli.env))
            exits.callback(process.kill)
            return process

        def fetch_until(share):
            wait_for(lambda: (client.get("fetches").value or 0) >= share * PAGES, f"{share:.0%}", timeout=300)

        def holder_of(page):
            """Or any agent, if the page has been fetched since."""

            def look():
                held = [each.holder for each in client.queue("crawl").tasks() if each.id == page]
                return held[0] if held else client.get(f"pages/{page}").exists and client.agent

            return wait_for(look, f"a holder of page {page}", timeout=120)

        def kill_crew_of(agent):
            [number] = [number for number, crew in enumerate(crews) if agent in crew]
            processes[number].kill()
            processes[number] = start(crews[number])

        processes = [start(crew) for crew in crews]
        client.queue("crawl").put(0, id="0", max_attempts=20)
        fetch_until(0.1)
        kill_crew_of(holder_of(SLOW[0]))
        fetch_until(0.25)
        holder = holder_of(SLOW[1])
        cut = swarm.config.by_agent[holder].server
        client = swarm.connect(next(agents[0] for server, agents in residents.items() if server != cut), timeout=120)
        swarm.cut(cut)
        wait_for(lambda: client.get(f"pages/{SLOW[1]}").exists, "the majority to take over a task", timeout=300)
        kill_crew_of(client.agent)
        swarm.cut()
        fetch_until(0.6)
        swarm.kill(residents["s3"][0])
        swarm.up()
        wait_for(lambda: not client.queue("crawl").counts().unfinished, "the crawl to end", timeout=300)
        assert [process.poll() for process in processes] == [None] * len(crews)

    swarm.cli("sync")
    [dead] = swarm.json("queue", "show", "crawl")["tasks"]
    assert (dead["id"], dead["state"], dead["attempts"]) == (POISON, "dead", 3)
    assert "poison" in dead["error"] or "stopped renewing" in dead["error"]
    pages = list(client.scan("pages/"))
    assert {int(page.key[6:]) for page in pages} == set(range(PAGES)) - {int(POISON)}
    again = sum(page.value > 1 for page in pages)
    assert all(client.get(f"pages/{page}").value > 1 for page in SLOW)
    print(f"{len(pages):,} pages, {client.get('fetches').value:,} fetches, {again} offered again")
