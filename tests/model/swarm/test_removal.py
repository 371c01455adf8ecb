from swarmctl.model.swarm.removal import Removal, removals_in, removals_text


def test_a_notice_binds_only_the_server_that_was_removed_until_it_is_added_again():
    [notice] = removals_in(removals_text([Removal.signed("c", "10.77.0.3", 7, "secret")]))
    assert notice.binds("c", 7, ["newer", "secret"]) and notice.binds("c", 6, ["secret"])
    assert not notice.binds("c", 8, ["secret"])
    assert not notice.binds("b", 7, ["secret"])
    assert not notice.binds("c", 7, ["another"])
