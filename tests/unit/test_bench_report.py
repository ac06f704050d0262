import math
from dataclasses import replace

import pytest

from shardwise.diagnose.bench.chart import draw
from shardwise.diagnose.bench.report import summarise
from shardwise.diagnose.bench.trial import Measurement, Trial, alternate
from shardwise.diagnose.bench.workloads import WORKLOADS


def result(engine, seconds, peak_mib=None, losses=(5.0, 4.0)):
    trial = Trial("deep", WORKLOADS["deep"], engine, round=0, threads=1)
    return trial, Measurement(seconds, list(losses), peak_mib and peak_mib * 2**20, 0, [])


RESULTS = [
    result("limit", [0.1, 0.1], 50, losses=(5.0, 4.5)),
    result("fsdp2", [0.6, 0.8], 200),
    result("shardwise", [0.1, 0.2], 100),
    result("shardwise", [0.2, 0.9]),
]


def test_engines_take_turns_in_both_orders():
    assert list(alternate("abc", 2)) == [(0, "a"), (0, "b"), (0, "c"), (1, "c"), (1, "b"), (1, "a")]


def test_step_lasts_as_long_as_its_slowest_rank_and_memory_adds_up():
    ranks = [Measurement([1, 4], [2, 2], 10, 1, []), Measurement([3, 2], [4, 0], 20, 2, [])]
    assert Measurement.together(ranks) == Measurement([3, 4], [3, 1], 30, 3, [])


def test_figures_pool_the_rounds_and_compare_with_the_baselines_that_ran():
    row = summarise(RESULTS)[-1]
    assert (row.median_ms, row.speedup_over_fsdp2, row.memory_share_of_fsdp2) == pytest.approx((200, 3.5, 0.5))
    assert (row.added_ms, row.added_share_of_fsdp2, row.spread) == pytest.approx((100, 1 / 6, 1))
    assert row.speedup_over_ddp is None


@pytest.mark.parametrize(("loss", "agrees"), [(4.0001, True), (4.02, False), (math.nan, False)])
def test_other_loss_in_any_round_is_noticed(loss, agrees):
    rows = summarise([*RESULTS, result("shardwise", [0.2], losses=(5.0, loss))])
    assert [row.losses_agree for row in rows] == [True, True, agrees]


def test_losses_under_the_fake_group_are_not_compared():
    assert {row.losses_agree for row in summarise([(replace(t, fake_ranks=8), m) for t, m in RESULTS])} == {None}


def test_chart_labels_every_bar(tmp_path):
    draw(summarise(RESULTS), tmp_path / "chart.svg", "2 ranks")
    text = (tmp_path / "chart.svg").read_text()
    assert all(f"<!-- {label} -->" in text for label in ("fsdp2", "700", "peak memory (MiB)"))
