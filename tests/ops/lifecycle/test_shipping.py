"""With `source: .`, what swarmctl itself wrote into the folder must not go to the agents."""

import gzip


def test_swarmctls_own_outputs_are_never_shipped_whatever_their_names(make_swarm):
    swarm = make_swarm({"count": 1, "source": ".", "command": "exec sleep 600", "probation": "100ms"}, 1, up=False)
    folder = swarm.path.parent
    own = {"worker.py": "pass", "seed.jsonl": '{"key": "a", "value": 1}\n', "page.html": "<!doctype html><title>Hi"}
    for name, text in own.items():
        (folder / name).write_text(text)
    swarm.up()
    swarm.connect().put("private/key", "value")
    swarm.connect().queue("jobs").put("private")

    swarm.cli("backup", "a")
    swarm.cli("export", "b")
    (folder / "c").write_text(swarm.cli("export", "--prefix", "jobs").stdout)
    (folder / "d").write_text(swarm.cli("contention-report", "--html", "e", "--json").stdout)
    swarm.cli("metrics", "--prometheus", "monitoring")
    (folder / "monitoring/swarmctl-token").rename(folder / "f")
    (folder / "g").write_bytes(gzip.compress((folder / "b").read_bytes()))
    with (folder / "h").open("wb") as large:  # it must not count towards the limit on the source's size
        large.write((folder / "a").read_bytes())
        large.truncate(1 << 30)

    assert swarm.up().changes == ()
    (folder / "worker.py").write_text("changed")
    notes = swarm.up().notes
    shipped = swarm.server_dir("s1").glob("data/_agents/builds/*/**/*")
    assert {path.name for path in shipped if path.is_file()} == own.keys()
    assert any("a (a backup), b (an export), c (an export) and 8 more" in note for note in notes)
