"""What is told when, and by whom."""

from dataclasses import replace

from swarmctl.fleet.alerts.news import CHANGE_SECONDS, Announcer
from swarmctl.fleet.alerts.turns import TRIES_A_TURN, is_our_turn
from swarmctl.fleet.health.problems import Judgement
from swarmctl.model.keys.task_listing import Counts
from swarmctl.model.swarm.reports import AlerterReport
from tests.fleet.health.imagined import HEALTHY, agent, dark, down, server

AFTER = 20
CRASHING = agent(HEALTHY, "agent-3", state="crash-loop", last_exit="exit status 7")


class Timeline:
    def __init__(self, wall=1e9):
        self.announcer, self.now, self.wall = Announcer(), 0, wall

    def sees(self, seen, seconds=60):
        """The headlines of what it sends meanwhile."""
        self.texts = []
        for _ in range(seconds // 5):
            for bulletin in self.announcer.news(Judgement(seen), self.now, AFTER):
                self.announcer.delivered(bulletin, self.wall + self.now)
                self.texts.append(bulletin.text)
            self.now += 5
        return [text.removeprefix("[imagined] ").partition(":")[0] for text in self.texts]


def test_a_problem_is_told_once_with_its_cure_and_once_more_when_it_is_over():
    story = Timeline()
    assert story.sees(HEALTHY) == [] and story.sees(CRASHING, 600) == ["PROBLEM agent-crash-loop"]
    assert story.texts[0].endswith("agent-3 (exit status 7).\nRun `swarmctl logs agent-3`")
    assert story.sees(agent(CRASHING, "agent-3", state="crash-loop", last_exit="out of memory")) == []
    assert story.sees(agent(CRASHING, "agent-1", state="crash-loop")) == ["PROBLEM agent-crash-loop"]
    story.sees(HEALTHY, 600)
    assert story.texts == ["[imagined] OVER agent-crash-loop: agent-1, agent-3. The swarm is healthy."]
    assert story.sees(CRASHING) == ["PROBLEM agent-crash-loop"]


def test_what_comes_and_goes_within_the_wait_is_not_told():
    story = Timeline()
    for _ in range(5):
        assert story.sees(CRASHING, 15) == story.sees(HEALTHY, 5) == []
    story.sees(CRASHING)
    for _ in range(5):
        assert story.sees(HEALTHY, 15) == story.sees(CRASHING, 5) == []


def test_what_is_out_of_sight_is_not_over():
    story, dead = Timeline(), replace(CRASHING, queues=[Counts("jobs", dead=1)])
    assert story.sees(dead) == ["PROBLEM agent-crash-loop", "PROBLEM dead-tasks"]
    assert story.sees(replace(dark(HEALTHY, "s3"), queues=None)) == ["PROBLEM server-down"]
    assert story.sees(dead) == ["OVER server-down"]
    assert story.sees(server(down(dead, "agent-3"), "s3", agents=None)) == ["PROBLEM replica-down"]


def jobs(**counts):
    return replace(HEALTHY, queues=[Counts("jobs", **counts)])


def test_dead_tasks_are_over_when_status_says_so():
    story = Timeline()
    assert story.sees(jobs(dead=1)) == ["PROBLEM dead-tasks"]
    assert story.sees(jobs(dead=1, running=50)) == ["OVER dead-tasks"]
    assert story.sees(jobs(dead=51)) == ["PROBLEM dead-tasks"]


def test_old_dead_tasks_do_not_hide_new_ones():
    story, other = Timeline(), Timeline()
    assert story.sees(jobs(dead=1)) == story.sees(jobs(dead=51), 7200) == ["PROBLEM dead-tasks"]
    other.announcer.learn(story.announcer.announced, other.wall)
    assert other.sees(jobs(dead=51), 7200) == []
    assert story.sees(jobs(dead=52), 3000) == [] and story.sees(jobs(dead=53), 700) == ["PROBLEM dead-tasks"]
    assert story.sees(jobs(dead=2)) == [] and story.sees(jobs(dead=20)) == ["PROBLEM dead-tasks"]


def test_a_change_gets_time_to_finish_but_a_dark_server_does_not():
    story, changing = Timeline(), server(down(HEALTHY, "agent-2"), "s1", unfinished=True)
    assert story.sees(changing, int(CHANGE_SECONDS) - 60) == []
    assert story.sees(dark(changing, "s3"), 30) == ["PROBLEM server-down"]
    assert "PROBLEM unfinished" in story.sees(dark(changing, "s3"))


def test_another_server_takes_over_without_repeating_whatever_its_clock_says():
    first, second = Timeline(), Timeline(wall=1e9 - 3600)
    first.sees(CRASHING)
    second.announcer.learn(first.announcer.announced, second.wall)
    assert second.sees(CRASHING) == [] and second.sees(HEALTHY) == ["OVER agent-crash-loop"]
    first.announcer.learn(second.announcer.announced, first.wall)
    assert first.sees(HEALTHY) == []


def test_a_queues_name_stays_text():
    story = Timeline()
    story.sees(replace(HEALTHY, queues=[Counts("a\n[imagined] OVER \x1b", dead=1)]))
    assert story.texts[0].count("\n") == 1 and "\x1b" not in story.texts[0]


def test_one_server_has_the_turn():
    def senders(hears, **reports):
        return [own for own in hears if is_our_turn(own, {s: reports.get(s, AlerterReport()) for s in hears[own]})]

    everyone = dict.fromkeys("abc", "abc")
    assert senders(everyone) == ["a"]
    assert senders({"b": "bc", "c": "bc"}) == ["b"]
    assert senders({"a": "bc", "b": "bc", "c": "bc"}) == ["b"]  # the replicas of a are down
    assert senders({"a": "ac", "b": "bc", "c": "abc"}, c=AlerterReport(follows="a")) == ["a"]
    assert senders(everyone, a=AlerterReport(failures=TRIES_A_TURN - 1)) == ["a"]
    assert senders(everyone, a=AlerterReport(failures=TRIES_A_TURN)) == ["b"]
    assert senders({"c": ""}) == ["c"]
