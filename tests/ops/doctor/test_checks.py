from swarmctl.ops.doctor.checks import GIB, ClockComparison, check_clocks, check_disk


def states(**readings):
    return {check.server: check for check in check_clocks(readings)}


def test_the_odd_clock_is_blamed_whatever_the_operators_says():
    checks = states(a=ClockComparison(3600, 0.01), b=ClockComparison(3600.2, 0.01), c=ClockComparison(3595, 0.01))
    assert [check.state for check in checks.values()] == ["ok", "ok", "failed"]
    assert "5.0 s behind" in checks["c"].detail and "set-ntp" in checks["c"].cure


def test_a_slow_link_is_not_taken_for_skew():
    assert states(a=ClockComparison(0, 0.01), b=ClockComparison(1.5, 0.9))["b"].state == "ok"


def test_a_filling_disk_warns_before_it_fails():
    assert [check_disk("a", free, "/data").state for free in (10 * GIB, GIB, GIB // 10)] == ["ok", "warning", "failed"]
