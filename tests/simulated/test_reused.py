"""Tests of tests/distributed, run again on the simulated accelerator. Importing one here is what selects it."""

# ruff: noqa: F401

import pytest
from distributed.test_checkpoint_faults import test_failed_export_raises_on_all_ranks_and_keeps_the_previous_one
from distributed.test_clip_grad_norm import (
    test_clip_reads_no_value_on_the_host_and_dispatches_no_dtensor,
    test_norm_and_clipped_gradients_are_the_unsharded_ones,
)
from distributed.test_divergent_ranks import (
    test_expert_used_by_one_rank_gets_its_averaged_gradient_and_an_unused_one_none,
    test_mismatch_raises_on_every_rank_and_says_where_each_is,
    test_paths_may_differ_under_any_strategy,
    test_ranks_may_differentiate_different_models_in_one_backward,
    test_ranks_on_different_paths_get_reference_gradients,
    test_unit_that_only_backward_needs_is_not_taken_from_an_older_gather,
)
from distributed.test_fully_shard import (
    test_any_dimension_can_be_sharded_also_unevenly,
    test_conversion_between_steps_is_adopted,
    test_gradients_equal_the_unsharded_ones,
    test_hybrid_mesh_replicates_and_shards,
    test_memory_goes_with_the_model,
    test_meta_model_trains_after_to_empty,
    test_mixed_precision_accumulates_in_the_reduce_dtype,
    test_options_leave_accumulated_gradients_alone,
    test_replicate_mixes_with_fully_shard,
    test_state_dict_loads_between_steps,
    test_static_schedule_follows_a_change_that_all_ranks_make,
    test_weights_larger_than_a_staging_part_are_reduced,
    test_weights_swapped_out_through_data_come_back,
)
from distributed.test_meta_start import (
    test_meta_model_gets_the_weights_that_rank_0s_seed_gives_the_unsharded_one,
    test_model_that_is_real_on_rank_0_only_reaches_all_ranks_with_every_buffer,
    test_tied_weight_starts_as_its_first_layer_would,
)
from distributed.test_recomputation import test_recomputation_sees_and_leaves_the_state_of_the_first_run
from distributed.test_save_and_load import (
    test_background_saves_hold_the_snapshot_and_land_in_order,
    test_checkpoint_loads_at_any_world_size_under_any_strategy,
    test_saving_changes_nothing_and_a_resumed_run_is_bit_identical,
)
from distributed.test_shard_call import (
    test_bf16_gradients_are_fp32_and_near_the_reference,
    test_checkpointed_activations_are_recomputed_with_the_same_names_and_gradients,
    test_each_strategy_starts_from_rank_0_and_holds_and_moves_its_share,
    test_full_state_dict_is_a_whole_copy_on_rank_0_only,
)
from distributed.test_tied_embeddings import (
    test_gradient_is_the_unsharded_one_for_any_lookup_on_any_path,
    test_rows_add_to_a_gradient_that_is_held_in_the_reduce_dtype,
)
from distributed.test_trainer import (
    test_micro_batches_are_weighted_by_their_tokens,
    test_non_finite_step_on_one_rank_changes_nothing_on_any,
    test_stepping_in_backward_gives_the_ordinary_weights_and_never_holds_all_gradients,
    test_steps_are_the_same_at_any_world_size_and_strategy,
)
from distributed.test_training_patterns import (
    test_activation_checkpointing_costs_no_extra_transfer,
    test_custom_collectives_and_hook_do_the_work,
    test_forwards_may_run_ahead_of_backwards,
    test_hooks_step_each_unit_once_as_soon_as_its_gradient_is_final,
    test_stock_clipping_and_grad_scaler,
    test_sync_can_be_off_for_any_part_of_the_tree,
    test_unshard_and_prefetch_hints_change_no_result,
    test_zero_grad_also_discards_what_is_not_reduced_yet,
)

# These sweeps take too long for `make test`. pytest imports tests/distributed under other module names, so the marks do
# not reach the tests on the CPU.
pytest.mark.soak(test_paths_may_differ_under_any_strategy)
pytest.mark.soak(test_options_leave_accumulated_gradients_alone)
pytest.mark.soak(test_sync_can_be_off_for_any_part_of_the_tree)
pytest.mark.soak(test_gradient_is_the_unsharded_one_for_any_lookup_on_any_path)
