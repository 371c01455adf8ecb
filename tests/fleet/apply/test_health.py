from swarmctl.fleet.apply.health import CATCHING_UP, NOT_VOTING, StallDetector

AWAY = "does not see agent-9"


def test_only_a_new_best_is_headway():
    looks = [
        ([AWAY, AWAY, AWAY], 0, True),
        ([AWAY, AWAY, AWAY], 5, False),
        ([AWAY, CATCHING_UP, CATCHING_UP], 5, True),
        ([AWAY, AWAY, AWAY], 5, False),
        ([AWAY, CATCHING_UP, CATCHING_UP], 5, False),
        ([NOT_VOTING, CATCHING_UP, CATCHING_UP], 5, True),
        ([NOT_VOTING, CATCHING_UP, CATCHING_UP], 6, True),
        ([NOT_VOTING, CATCHING_UP, CATCHING_UP], 6, False),
        ([NOT_VOTING], 2, True),
        ([NOT_VOTING], 2, False),
    ]
    stall = StallDetector()
    assert [stall.is_progressing(dict(enumerate(found)), applied) for found, applied, _ in looks] == [
        is_progressing for *_, is_progressing in looks
    ]
