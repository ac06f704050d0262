import pytest
import torch
from support.storing import Block, Net
from torch import nn

from shardwise.wrap.units import choose_units


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return x


def blocks(count, width=4):
    return nn.ModuleList(Block(width) for _ in range(count))


def test_repeated_blocks_are_units_however_small():
    assert list(choose_units(Net(layers=3))) == ["blocks.0", "blocks.1", "blocks.2"]


def test_blocks_are_found_under_any_kind_of_parent():
    model = Holder(
        named=Holder(first=Block(4), second=Block(4)),
        chain=nn.Sequential(Block(4), nn.ReLU(), Block(4)),
        pairs=nn.ModuleList([blocks(2)]),
    )
    expected = ["named.first", "named.second", "chain.0", "chain.2", "pairs.0.0", "pairs.0.1"]
    assert list(choose_units(model)) == expected


def test_twin_stacks_are_cut_into_their_layers():
    model = Holder(encoder=Holder(layers=blocks(2)), decoder=Holder(layers=blocks(1)))
    assert list(choose_units(model)) == ["encoder.layers.0", "encoder.layers.1", "decoder.layers.0"]


def test_experts_stay_in_their_layer_but_a_large_stage_is_split():
    layers = Holder(layers=nn.ModuleList(Holder(experts=blocks(2)) for _ in range(2)))
    assert list(choose_units(layers)) == ["layers.0", "layers.1"]
    with torch.device("meta"):
        stages = Holder(stages=nn.ModuleList([Holder(inner=blocks(2)), Holder(inner=blocks(2, width=1000))]))
    assert list(choose_units(stages)) == ["stages.0", "stages.1.inner.0", "stages.1.inner.1"]


def test_layers_of_a_plain_mlp_are_units_unless_below_min_params():
    model = nn.Sequential(nn.Linear(30, 20), nn.LayerNorm(20), nn.Linear(20, 20), nn.LayerNorm(20), nn.Linear(20, 2))
    assert list(choose_units(model)) == ["0", "2", "4"]
    assert list(choose_units(model, min_params=100)) == ["0", "2"]


def test_weights_that_others_read_stay_with_their_parent():
    class Reads(Holder):
        def forward(self, x):
            return x @ self.borrowed.weight

    model = Reads(
        embed=nn.Embedding(9, 8),
        called=nn.Linear(8, 8),
        borrowed=nn.Linear(8, 8),
        tied=nn.Linear(8, 9),
        attention=nn.MultiheadAttention(8, 2),
        loose=nn.ParameterList([torch.ones(8, 8)]),
        lm_head=nn.Linear(8, 9),
        last=nn.Linear(8, 9),
    )
    model.tied.weight = model.embed.weight
    assert list(choose_units(model, min_params=1)) == ["called", "attention"]


def test_classes_and_predicates_choose_children_before_parents():
    model = Net(layers=1)
    assert list(choose_units(model, [Block, nn.LayerNorm])) == ["blocks.0.norm", "blocks.0"]
    assert list(choose_units(model, lambda module: len(list(module.parameters())) == 6)) == ["blocks.0"]
    assert choose_units(model, []) == {}


def test_class_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="units names Conv2d"):
        choose_units(Net(), [nn.Conv2d])
