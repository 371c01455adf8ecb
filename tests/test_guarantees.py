"""The tests that check each promise of docs/guarantees.md, besides the simulator's oracle."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]

CHECKED_BY = {
    "1. Committed writes survive": [
        "test_a_pending_write_survives_a_restart_and_commits_by_itself",
        "test_kill_9_under_load_loses_no_write_and_repeats_none",
        "test_a_corrupt_store_is_set_aside_and_refilled",
        "test_a_full_disk_refuses_writes_serves_reads_and_recovers_by_itself",
        "test_a_destroyed_server_takes_no_committed_write_with_it",
    ],
    "2. Nothing is dropped unseen": [
        "test_exactly_the_writes_that_no_context_saw_survive",
        "test_two_clients_taking_turns_make_two_siblings_and_not_a_hundred",
        "test_the_cap_on_siblings_refuses_a_write_and_never_a_merge",
    ],
    "3. Replicas converge": [
        "test_replicas_converge_under_a_floor_that_names_lost_entries",
        "test_sync_finds_and_mends_rows_changed_behind_the_replicas_back",
        "test_a_partition_under_load_heals_with_nothing_lost",
    ],
    "4. Quorum reads see committed writes": [
        "test_a_read_that_cannot_reach_its_quorum_raises",
        "test_a_wiped_store_does_not_count_toward_a_read_until_it_has_synced",
        "test_a_paged_read_raises_rather_than_go_on_in_an_empty_store",
        "test_a_scan_goes_on_in_a_store_that_is_refilled",
    ],
    "5. A repeated write takes effect once": [
        "test_an_increment_whose_reply_was_lost_counts_once",
        "test_an_op_id_goes_where_its_write_goes",
        "test_a_long_delete_cut_short_by_a_crash_is_finished_and_spares_what_came_after_it_began",
        "test_an_incr_whose_reply_was_lost_with_the_store_is_not_guessed_at",
    ],
    "6. No dot is issued twice": [
        "test_a_store_that_forgot_its_counter_overwrites_nothing",
        "test_a_store_that_forgot_its_writes_does_not_issue_their_dots_again",
    ],
    "7. The deleted stay deleted": [
        "test_a_deleted_key_stays_deleted_when_a_replica_returns_after_a_month",
        "test_a_committed_delete_does_not_rest_on_another_replicas_pending_one",
    ],
    "8. Rollups count each entry once": [
        "test_a_log_pruned_in_the_middle_of_a_transfer_arrives_as_its_summary",
        "test_a_floor_waits_for_the_summaries_that_it_needs",
        "test_rolling_up_in_two_goes_gives_the_same_bytes_as_in_one",
        "test_a_restarted_hub_relays_no_span_over_entries_that_were_pruned_before_it_got_them",
    ],
    "9. Sharding discards no version": [
        "test_a_late_writer_and_an_unseen_increment_both_outlast_sharding",
        "test_a_value_that_took_in_a_shard_never_arrives_without_the_deletion_of_that_shard",
    ],
    "10. Inspecting changes nothing": [
        "test_inspecting_changes_nothing",
        "test_looking_at_a_partition_changes_nothing",
        "test_a_replica_that_is_down_is_named_by_every_command",
        "test_a_replica_that_answers_probes_but_applies_nothing_is_named_stuck",
    ],
    "11. Only holders of the secret are served": [
        "test_another_secret_or_another_swarm_is_refused_in_every_role",
        "test_a_recorded_handshake_does_not_work_twice",
        "test_replicas_are_unprivileged_hardened_and_only_on_the_mesh",
        "test_the_underlay_carries_only_wireguard_and_ssh",
    ],
    "12. The inventory and SSH are enough": [
        "test_a_second_up_changes_and_restarts_nothing_even_from_another_machine",
    ],
    "13. One holder of a claim": [
        "test_only_the_majority_side_of_a_partition_gets_a_claim",
        "test_a_wiped_decider_does_not_vote_for_a_lease_that_it_forgot",
        "test_a_holder_that_is_cut_off_is_told_and_the_majority_goes_on",
    ],
    "14. Conditional writes are linearizable": [
        "test_updates_stay_distinct_while_replicas_are_killed_and_a_server_is_cut_off",
        "test_a_resend_after_a_failover_finds_its_write",
        "test_a_decider_whose_disk_was_rolled_back_stays_out",
    ],
    "15. Conditions and fresh reads see what came before": [
        "test_a_condition_sees_a_plain_write_that_only_the_other_deciders_hold",
        "test_a_fresh_read_finishes_a_write_whose_proposer_died",
        "test_the_default_w_waits_for_a_majority_of_the_deciders",
    ],
    "16. Sharding under load is exact": [
        "test_sharding_in_mid_run_ends_at_the_exact_total",
        "test_a_field_that_was_read_before_the_base_changed_is_read_again",
        "test_the_advice_followed_to_the_letter_keeps_the_invariant",
        "test_a_sharded_key_refuses_a_guard_and_gives_no_total",
        "test_an_update_that_read_the_key_before_it_was_sharded_is_held_to_the_same",
    ],
    "17. Losing a server is no emergency": [
        "test_with_one_server_dark_and_a_second_rebooted_updates_and_claims_resume",
        "test_claims_and_updates_resume_with_one_server_lost_and_another_rebooted",
        "test_a_lease_that_ran_out_is_free_after_a_restart_and_one_that_did_not_is_not",
    ],
    "18. One wrong clock does no harm": [
        "test_with_any_server_a_month_off_nothing_is_pruned_early_and_the_later_put_wins",
        "test_one_wrong_clock_deletes_nothing_early",
        "test_a_server_that_boots_cut_off_with_a_wrong_clock_hides_nothing_and_loses_nothing",
    ],
    "19. Cost follows the live data": [
        "test_tombstones_and_released_leases_go_only_once_every_replica_has_them",
        "test_a_store_from_before_the_collection_brings_nothing_back_and_keeps_its_own",
        "test_a_row_lost_to_damage_is_refilled_and_not_taken_for_a_collected_one",
        "test_a_store_of_format_1_sheds_its_tombstones",
        "test_a_counter_is_read_as_one_sum_and_a_delete_takes_just_what_it_saw",
        "test_a_retired_actors_late_increment_counts_once_and_no_context_guesses_at_it",
        "test_a_logs_context_and_cursor_name_no_retired_actor",
        "test_a_busy_slot_sheds_its_retired_actors_and_an_old_context_does_not_bring_them_back",
    ],
    "20. A task has one holder, and runs at least once": [
        "test_a_task_is_offered_again_when_its_holder_falls_silent_and_not_before",
        "test_a_put_works_in_a_partition_and_an_id_put_on_both_sides_runs_once",
        "test_a_join_runs_after_its_parts_and_their_results_last_as_long_as_it_needs_them",
        "test_a_cancelled_tasks_holder_hears_at_once_and_nobody_overlaps_it",
    ],
    "21. An agent is confined to what is its own": [
        "test_an_agent_reaches_only_what_is_its_own",
        "test_an_agent_that_fills_the_disk_is_killed_while_the_others_write_on",
        "test_what_is_outside_the_scope_is_refused_and_counted",
        "test_a_request_or_a_write_that_has_not_said_so_is_refused",
    ],
    "22. No request stalls the swarm": [
        "test_a_conditional_delete_of_a_large_key_goes_in_steps",
        "test_the_sharding_of_a_large_key_is_undone_in_steps",
        "test_the_other_requests_on_a_large_key_go_in_steps",
        "test_a_renewal_waits_for_few_of_the_steps_of_long_work",
        "test_a_large_delete_does_not_leave_the_other_deciders_far_behind",
    ],
    "23. A transaction is whole, and once": [
        "test_a_write_that_fails_takes_the_earlier_ones_back_and_spares_the_rest_of_the_batch",
        "test_a_deposed_proposer_bears_out_no_read_of_half_a_later_transaction",
        "test_a_repeat_through_another_replica_changes_nothing_and_gets_the_same_numbers",
    ],
    "24. What is written under a lease is written only while it is held": [
        "test_a_task_is_finished_with_its_results_and_only_by_its_holder",
        "test_nothing_is_written_under_a_lease_that_was_released",
    ],
    "25. No decision passes a bound": [
        "test_adjusts_that_arrive_together_share_a_proposal_and_each_has_its_own_answer",
        "test_those_who_wait_for_a_rate_are_served_in_order_and_on_time",
        "test_no_grant_passes_the_size_that_its_caller_gave",
    ],
    "26. An orderly stop costs a task nothing": [
        "test_a_restart_waits_for_the_task_in_hand_and_hands_out_no_other",
        "test_a_task_that_outlasts_the_drain_is_given_back_whatever_the_language",
        "test_a_stop_gives_back_what_is_left_although_every_replica_has_restarted",
        "test_a_crash_frees_a_task_and_a_reboot_gives_it_back_uncharged",
        "test_a_pipeline_goes_through_deploys_kills_and_a_partition",
    ],
    "27. A query sees the agent's own writes, and nothing outside its scope": [
        "test_a_query_sees_the_agents_own_writes",
        "test_a_query_agrees_with_a_scan_whatever_happens_to_the_store",
        "test_a_query_agrees_with_a_scan_as_each_way_of_going_takes_its_course",
        "test_a_query_agrees_with_a_scan_after_a_restore",
        "test_the_derived_files_can_be_lost_at_any_time",
        "test_a_query_sees_nothing_outside_its_scope",
        "test_a_score_reveals_nothing_outside_the_scope",
        "test_an_endless_query_is_stopped_and_holds_up_no_write_lease_or_query",
    ],
}


def test_each_promise_is_checked_by_tests_that_exist():
    assert re.findall(r"^## (\d+\. .*)", (ROOT / "docs/guarantees.md").read_text(), re.MULTILINE) == list(CHECKED_BY)
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert all(CHECKED_BY.values())
    assert [name for names in CHECKED_BY.values() for name in names if f"def {name}(" not in sources] == []
