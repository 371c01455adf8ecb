"""The README's inventory, agent and commands work as they are printed, and the manual's links lead somewhere."""

import html
import re
import shlex
from pathlib import Path

import pytest

from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, flags=re.DOTALL)


def test_its_swarm_runs_its_agent(cli, tmp_path):
    (tmp_path / "swarm.yaml").write_text(blocks("yaml")[0].replace("count: 6", "count: 3"))
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent/worker.py").write_text(blocks("python")[0].replace("30_000", "40"))
    up, watch, report, shard, inspect, down = [
        shlex.split(line, comments=True)[1:] for line in blocks("sh")[1].splitlines()
    ]

    cli(*up)
    wait_for(
        lambda: {agent["state"] for agent in cli("status", "--json", status=None).json["agents"]} == {"finished"},
        "the agents to finish",
        timeout=120,
    )
    cli("sync")
    assert "1521" in cli(*watch, "--limit", 40).stdout
    assert "done" in [found["key"] for found in cli(*report, "--json").json["busiest"]]
    cli(*shard, "--yes")
    inspected = cli(*inspect, "--json").json
    assert (inspected["kind"], inspected["value"]) == ("counter", 40)
    cli(*down, "--yes")


def test_its_picture_shows_the_parts_that_the_demo_has():
    picture = html.unescape((ROOT / "docs/demo.svg").read_text()).replace("\xa0", " ")
    demo = (ROOT / "swarmctl/cli/commands/demo.py").read_text()
    headings = re.findall(r">(\d\. [A-Z][^<]+)", picture)
    assert headings and all(f'"{heading}"' in demo for heading in headings), "Run `make picture`."


def test_it_lists_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(re.findall(r"\]\((docs/[\w.-]+)\)", README))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path
