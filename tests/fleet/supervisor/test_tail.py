from contextlib import closing

from swarmctl.fleet.supervisor import agent_log
from swarmctl.fleet.supervisor.tail import Tail


def test_following_misses_no_line_across_rotations(tmp_path, monkeypatch):
    monkeypatch.setattr(agent_log, "MAX_BYTES", 300)
    path, seen = tmp_path / "a.log", []
    with closing(Tail(path)) as tail:
        assert tail.last(5) == []
        for number in range(100):
            agent_log.append_lines(path, "OUT", [str(number)])
            seen += tail.new() if number % 3 == 0 else []
    assert [int(line.split()[-1]) for line in seen] == list(range(100))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 700
    with closing(Tail(path)) as tail:
        assert tail.last(10) == seen[-10:]


def test_the_end_of_a_long_file_and_half_a_line(tmp_path):
    path = tmp_path / "a.log"
    path.write_text("".join(f"{number}\n" for number in range(50_000)) + "ha")
    with closing(Tail(path)) as tail:
        assert tail.last(20_000) == [str(number) for number in range(30_000, 50_000)]
        with path.open("a") as file:
            file.write("lf\n")
        assert tail.new() == ["half"]
