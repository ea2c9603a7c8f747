//! The suite's own tests, with their ranks dealt over the processes. They hold a job to the same
//! reference as one process, and so to the same bits.

use super::launch::{EVERY_JOB, Outcome, for_each, is_wide};

/// A test, and the fewest ranks that it may have. It runs in the jobs with no more processes.
type Test = (&'static str, usize);

/// Each of these runs in one job, in turn, and under `tests/run --mpi` in all.
const QUICK: &[Test] = &[
    (
        "buffers::a_buffer_that_is_destroyed_after_wrapping_fails_the_call_on_every_rank",
        2,
    ),
    ("collectives::across_four_drivers_and_the_cpu", 5),
    ("collectives::over_host_import", 3),
    ("collectives::over_opaque_fd", 3),
    ("collectives::over_staged", 3),
    (
        "collectives::rows_and_columns_of_a_grid_share_the_parents_buffers",
        5,
    ),
    (
        "collectives::sub_groups_keep_their_ranks_order_and_run_every_collective",
        6,
    ),
    ("collectives::with_nothing_to_move", 3),
    ("keyed::a_list_may_be_empty", 2),
    (
        "keyed::a_mismatch_under_one_key_names_it_and_spares_the_others",
        2,
    ),
    (
        "keyed::a_rings_result_does_not_depend_on_what_else_is_in_flight",
        3,
    ),
    ("keyed::every_algorithm_takes_fused_calls_and_lists", 3),
    (
        "keyed::o5_keys_match_in_whatever_order_each_rank_starts_them",
        3,
    ),
    (
        "keyed::small_calls_in_flight_together_share_their_submits",
        2,
    ),
    (
        "keyed::to_the_ring_a_list_is_one_message_of_padded_tensors",
        3,
    ),
    ("matrix::cpu_ranks_run_every_algorithm_on_the_host", 8),
    (
        "matrix::the_defaults_keep_the_trees_order_at_every_message_size",
        3,
    ),
    (
        "mismatches::a_call_that_is_invalid_on_one_rank_fails_on_all",
        3,
    ),
    ("mismatches::f1_a_send_and_a_receive_that_differ", 2),
    ("mismatches::f1_collectives_that_differ", 3),
    ("mismatches::f1_lengths_that_differ", 3),
    ("mismatches::f1_lists_that_differ_only_in_their_cuts", 3),
    ("mismatches::f1_operations_that_differ", 3),
    ("mismatches::f1_parts_that_do_not_add_up_to_the_whole", 3),
    ("mismatches::f1_roots_that_differ", 3),
    ("mismatches::f1_splits_that_disagree", 3),
    ("mismatches::f1_types_that_differ", 3),
    (
        "ordering::o1_a_collective_runs_between_the_kernels_around_it",
        2,
    ),
    (
        "ordering::o2_an_unsubmitted_write_is_seen_and_a_fresh_output_is_not_zeroed_later",
        2,
    ),
    (
        "ordering::o7_work_that_a_framework_holds_back_is_flushed_first",
        2,
    ),
    (
        "ordering::shared_submit::the_commands_run_once_and_in_order_before_their_call",
        2,
    ),
    (
        "ordering::the_next_kernel_may_overwrite_an_input_at_once",
        2,
    ),
    (
        "overflow::d3_tensors_that_share_a_plan_overflow_each_by_itself",
        5,
    ),
    (
        "overflow::d3_the_host_engine_averages_any_number_of_ranks_with_every_algorithm",
        19,
    ),
    (
        "shapes::s3_neighbouring_odd_ranges_can_be_in_flight_together",
        2,
    ),
    ("shapes::s4_an_all_to_all_may_carry_one_message_alone", 3),
    ("shapes::s5_reduce_leaves_the_other_ranks_buffers_alone", 3),
    ("sharded::a_slice_is_spread_evenly_or_by_weights", 3),
    (
        "sharded::kernels::arrays_of_any_types_and_alignments_run_on_every_driver",
        4,
    ),
    (
        "sharded::range::d3_a_mean_is_finite_though_its_sum_is_not",
        3,
    ),
    (
        "sharded::range::d4_a_norm_is_right_though_its_squares_overflow_or_underflow",
        3,
    ),
    ("sharded::reductions::a_result_can_stay_on_every_rank", 2),
    (
        "sharded::reductions::an_empty_array_gives_the_identity_or_an_error",
        2,
    ),
    (
        "sharded::reductions::the_first_of_equal_extremes_wins_and_nan_beats_all",
        2,
    ),
    (
        "sharded::reductions::the_host_engine_has_every_type_and_measure",
        3,
    ),
    (
        "started::sends_pair_up_in_order_and_apart_from_collectives",
        2,
    ),
    ("sub_groups::each_sub_group_has_keys_of_its_own", 4),
    (
        "sub_groups::each_subgroup_of_the_same_members_is_a_new_one",
        4,
    ),
    (
        "sub_groups::members_make_their_groups_alone_and_in_any_order",
        4,
    ),
    (
        "sub_groups::rows_and_columns_run_on_threads_of_their_own",
        4,
    ),
    (
        "types::partial_results_pass_between_the_engines_round_a_ring",
        4,
    ),
    ("types::the_host_engine_has_every_type_and_operation", 17),
    ("wrapped::a_read_only_output_is_invalid_on_every_rank", 3),
    (
        "wrapped::an_input_and_an_output_that_are_wrapped_apart_work_in_place",
        3,
    ),
    ("wrapped::slices_are_read_and_written_where_they_lie", 3),
];

/// These run only under `tests/run --mpi`.
const SLOW: &[Test] = &[
    ("collectives::on_cpu_ranks_of_any_number", 17),
    (
        "collectives::reduce_and_reduce_scatter_follow_every_algorithm",
        3,
    ),
    (
        "keyed::calls_in_flight_together_keep_their_own_type_operation_and_output",
        2,
    ),
    (
        "keyed::odd_tensors_of_any_kind_are_right_when_fused_or_listed",
        3,
    ),
    ("limits::s8_every_collective_works_above_a_lowered_limit", 3),
    (
        "limits::wide_elements_and_separate_outputs_work_above_a_lowered_limit",
        2,
    ),
    ("matrix::host_import_with_the_device_engine", 8),
    ("matrix::host_import_with_the_host_engine", 8),
    ("matrix::one_group_mixes_four_drivers_and_the_cpu", 5),
    ("matrix::opaque_fd_with_the_device_engine", 8),
    ("matrix::opaque_fd_with_the_host_engine", 8),
    ("matrix::staged_with_the_device_engine", 8),
    ("matrix::staged_with_the_host_engine", 8),
    (
        "mismatches::ranges_may_overlap_only_where_the_collective_works_in_place",
        3,
    ),
    (
        "ordering::o4_a_thousand_calls_at_uneven_paces_stay_paired",
        3,
    ),
    ("overflow::d3_an_overflow_passes_between_the_engines", 5),
    (
        "overflow::d3_an_overflow_passes_through_a_tree_that_a_device_must_split",
        7,
    ),
    (
        "overflow::d3_an_overflow_travels_round_the_ring_on_every_path",
        4,
    ),
    (
        "properties::any_call_is_right_in_a_group_of_every_driver",
        5,
    ),
    ("properties::any_call_is_right_on_every_path", 3),
    ("properties::any_call_is_right_with_every_algorithm", 4),
    (
        "shapes::s1_every_length_is_written_to_its_end_and_no_further",
        3,
    ),
    (
        "shapes::s2_every_algorithm_handles_fewer_elements_than_ranks",
        4,
    ),
    (
        "shapes::s3_elements_that_share_a_word_with_the_range_keep_their_values",
        2,
    ),
    (
        "shapes::s6_a_message_may_exceed_one_dispatch_and_one_binding",
        2,
    ),
    (
        "shapes::s7_an_input_and_an_output_may_share_a_buffer_but_not_overlap_in_part",
        2,
    ),
    (
        "shapes::some_ranks_may_work_in_place_while_others_do_not",
        3,
    ),
    (
        "sharded::kernels::a_run_spans_buffers_bindings_and_dispatches",
        2,
    ),
    (
        "sharded::kernels::tables_are_bound_whole_at_any_alignment",
        3,
    ),
    (
        "sharded::range::d3_d4_no_sharding_changes_a_result_at_either_end_of_the_range",
        3,
    ),
    (
        "sharded::reductions::a_mean_divides_by_a_count_that_f32_cannot_hold",
        2,
    ),
    ("sharded::reductions::every_driver_gives_the_same_bits", 3),
    (
        "sharded::reductions::no_sharding_of_a_mixed_group_changes_a_result",
        5,
    ),
    (
        "sharded::reductions::shards_span_buffers_bindings_and_dispatches",
        2,
    ),
    (
        "sharded::reductions::the_device_engine_has_every_measure_of_floats",
        3,
    ),
    (
        "sharded::reductions::the_device_engine_has_every_measure_of_integers",
        3,
    ),
    (
        "sharded::reductions::the_host_engine_folds_a_long_shard_in_chunks_and_on_threads",
        2,
    ),
    (
        "sharded::reductions::the_host_takes_the_place_of_a_kernel_that_a_device_cannot_run",
        3,
    ),
    (
        "started::many_different_calls_are_in_flight_and_waited_for_in_any_order",
        3,
    ),
    ("types::bitwise_operations_on_floats_are_refused", 2),
    ("types::every_driver_computes_64_bit_types_exactly", 3),
    (
        "types::four_storage_bindings_split_the_tree_into_partial_results",
        7,
    ),
    ("types::more_ranks_than_a_kernel_has_operands", 11),
    ("types::the_device_engine_has_every_type_and_operation", 3),
    (
        "types::two_storage_bindings_leave_the_arithmetic_to_the_host",
        3,
    ),
    ("values::d3_an_average_is_finite_though_its_sum_is_not", 2),
    (
        "values::d3_huge_values_that_cancel_leave_a_tiny_one_whole",
        5,
    ),
    (
        "values::v1_an_f16_average_neither_overflows_nor_underflows",
        4,
    ),
    ("values::v2_min_and_max_propagate_nan_from_any_rank", 4),
    (
        "values::v3_an_integer_average_is_exact_and_truncates_toward_zero",
        3,
    ),
    ("values::v4_unsigned_values_compare_as_unsigned", 2),
    ("values::v5_short_sums_wrap_in_the_tail_too", 2),
    (
        "values::v6_the_order_of_a_sum_does_not_depend_on_its_length",
        4,
    ),
    ("values::v7_subnormals_are_not_flushed", 2),
    ("values::v8_a_float_average_is_the_cpus_quotient", 3),
];

#[test]
fn the_suite_passes_across_processes() {
    let all = [QUICK, if is_wide() { SLOW } else { &[] }].concat();
    let outcomes = for_each(&EVERY_JOB, |job, number| {
        let is_due = |&(turn, &(_, ranks)): &(usize, &Test)| {
            // The jobs are in order of size.
            let able = EVERY_JOB.partition_point(|job| job.0 <= ranks);
            number < able && (is_wide() || turn % able == number)
        };
        let tests = all.iter().enumerate().filter(is_due);
        let tests: Vec<_> = tests.map(|(_, test)| test.0).collect();
        (Outcome::of(job, number, &tests), tests.len())
    });
    for (outcome, tests) in outcomes {
        outcome.assert_passed(tests);
    }
}

/// Rank 0's share is one message above 4 GiB, and rank 1's is a small one that starts after it.
#[test]
#[cfg(target_pointer_width = "64")]
#[ignore = "takes 9 GiB; tests/run --large"]
fn s8_beyond_4_gib_across_processes() {
    let test = "limits::s8_beyond_4_gib_with_the_host_engine_in_place";
    for outcome in for_each(&EVERY_JOB[..1], |job, n| Outcome::of(job, n, &[test])) {
        outcome.assert_passed(1);
    }
}
