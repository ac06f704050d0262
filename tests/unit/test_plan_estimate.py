from dataclasses import replace

import pytest

from shardwise.diagnose.plan.estimate import Setup, memory, traffic
from shardwise.diagnose.plan.footprint import Activations, Footprint, Weight
from shardwise.diagnose.plan.recommend import USABLE, recommend

# 800 parameters in the root and 1,600 in each of ten blocks.
MODEL = Footprint([Weight(8, 100, True)], [[Weight(16, 100, True)]] * 10, Activations(50, [9000] * 10, 100, 10))
BYTES = 4 * 16_800
EIGHT = Setup(world_size=8, batch_size=32, micro_batch_size=4, shard_size=4, shared=False)


@pytest.mark.parametrize(
    ("strategy", "shards"), [("full_shard", 8), ("shard_grad_op", 8), ("hybrid_shard", 4), ("no_shard", 1)]
)
def test_state_is_divided_among_the_shard_group(strategy, shards):
    held = memory(MODEL, replace(EIGHT, strategy=strategy))
    assert (held.weights, held.gradients, held.optimizer) == (BYTES / shards, BYTES / shards, 2 * BYTES / shards)


def test_uneven_rows_count_as_the_largest_shard():
    assert Weight(9, 10, True).elements(8) == 20


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 7 / 8 * (2 * BYTES + 4 * 16_000)),
        ({"strategy": "shard_grad_op"}, 7 / 8 * 2 * BYTES),
        ({"strategy": "shard_grad_op", "precision": "bf16"}, 7 / 8 * 1.5 * BYTES),
        ({"strategy": "no_shard", "micro_batch_size": 1}, 7 / 8 * 2 * BYTES),
        ({"strategy": "hybrid_shard"}, 3 / 4 * (2 * BYTES + 4 * 16_000) + BYTES / 4),
        ({"shared": True, "micro_batch_size": 2}, 2 * 7 / 8 * BYTES),
        ({"world_size": 1}, 0),
    ],
    ids=str,
)
def test_traffic_counts_each_gather_and_reduce(changes, expected):
    assert traffic(MODEL, replace(EIGHT, **changes)) == expected


def test_frozen_weights_have_no_gradient_or_optimizer_state_and_rest_in_low_precision():
    held = memory(replace(MODEL, blocks=[[Weight(16, 100, False)]] * 10), replace(EIGHT, precision="bf16"))
    assert (held.weights, held.gradients, held.optimizer) == (400 + 2 * 2000, 400, 800)


def test_less_memory_brings_concessions_in_order_and_each_recommendation_fits():
    seen = []
    for budget in range(1_000_000, 0, -2_000):
        best = recommend(lambda _: MODEL, EIGHT, budget)
        if best is not None:
            assert memory(MODEL, best).total <= USABLE * budget
            seen.append((-best.micro_batch_size, best.checkpoint_activations, best.precision == "bf16", best.offload))
    assert best is None
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == ((-4, False, False, False), (-1, True, True, True))
