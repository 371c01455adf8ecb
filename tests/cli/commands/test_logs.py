from datetime import UTC, datetime, timedelta


def test_since_reaches_as_far_back_as_it_says_and_no_further(make_swarm):
    swarm = make_swarm(1, servers=1)
    [log] = swarm.server_dir("s1").glob("data/agent-1/*.log")
    now = datetime.now(UTC)
    ages = [7200] * 300 + [1800] * 2000
    lines = (f"{now - timedelta(seconds=age):%FT%T}.000Z INFO {age} s ago\n" for age in ages)
    log.write_text("".join(lines))
    found = [line["text"] for line in swarm.json("logs", "--since", "1h")["lines"]]
    assert (found.count("1800 s ago"), found.count("7200 s ago")) == (2000, 0)
    assert len(swarm.json("logs", "--since", "3h", "-n", "5")["lines"]) == 5
