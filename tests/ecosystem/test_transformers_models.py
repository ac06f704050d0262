from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
import transformers.models.llama.modeling_llama
from support import parity
from support.clients import (
    VOCAB,
    assert_trains_like_twin,
    enable_checkpointing,
    image_loss,
    shard_blocks,
    text_loss,
    tiny,
)

import shardwise as sw

TRANSPORTS = ["shared", "collective"]
SHARDERS = {"shard": sw.shard, "fully_shard": shard_blocks}


def trains(name, transport="auto", how="shard", **changes):
    loss_fn = image_loss if name in ("vit", "resnet") else text_loss
    model, _ = assert_trains_like_twin(tiny(name, **changes), loss_fn, partial(SHARDERS[how], transport=transport))
    return {unit.transport for unit in sw.stats(model).values()}


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_decoder_gets_the_unsharded_gradients(ranks, name, transport, world_size):
    used = ranks(world_size, trains, name, transport)
    assert world_size == 1 or used[0] == {transport}


@pytest.mark.parametrize("how", SHARDERS)
@pytest.mark.parametrize("name", ["t5", "bert", "vit", "resnet", "mixtral"])
def test_other_architecture_gets_the_unsharded_gradients(ranks, name, how):
    ranks(2, trains, name, how=how)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_layers_dropped_on_some_ranks_get_the_unsharded_gradients(ranks, transport):
    ranks(3, trains, "opt", transport, layerdrop=0.5)


def experts_as_units(transport):
    def shard(model):
        for layer in model.model.layers:
            sw.fully_shard(layer.mlp.experts, transport=transport)
        shard_blocks(model, transport=transport)

    assert_trains_like_twin(tiny("mixtral", output_router_logits=True), text_loss, shard)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_experts_as_their_own_units_get_the_unsharded_gradients(ranks, transport):
    ranks(3, experts_as_units, transport)


def checkpointed(name, transport, reentrant):
    model = tiny(name, use_cache=False)
    enable_checkpointing(model, reentrant)
    assert_trains_like_twin(model, text_loss, partial(sw.shard, transport=transport))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("name", "transport"), [("llama", "shared"), ("llama", "collective"), ("t5", "shared")])
def test_gradient_checkpointing_gives_the_unsharded_gradients(ranks, name, transport, reentrant):
    ranks(2, checkpointed, name, transport, reentrant)


def with_options(options, tolerance):
    assert_trains_like_twin(tiny("llama"), text_loss, partial(sw.shard, **options), tolerance=tolerance)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"strategy": "shard_grad_op"}, 1e-4),
        ({"strategy": "hybrid_shard", "shard_size": 2}, 1e-4),
        ({"checkpoint_activations": True}, 1e-4),
        ({"precision": "bf16"}, 0.1),
    ],
    ids=str,
)
def test_option_of_shard_keeps_the_unsharded_gradients(ranks, options, tolerance):
    ranks(4, with_options, options, tolerance)


def generates(name, transport, where):
    shard = partial(sw.shard, transport=transport)
    # Large weights, or a random model repeats one token whatever the prompt.
    spread = {"initializer_factor": 3.0} if name == "t5" else {"initializer_range": 0.5}
    model, twin = assert_trains_like_twin(tiny(name, **spread), text_loss, shard, steps=1)
    model.eval()
    twin.eval()
    prompt = torch.randint(3, VOCAB, (1, 4), generator=torch.Generator().manual_seed(dist.get_rank()))

    def decode(model, **options):
        settings = transformers.GenerationConfig(
            max_new_tokens=2 + 4 * dist.get_rank(), do_sample=False, pad_token_id=0
        )
        return model.generate(prompt, settings, attention_mask=torch.ones_like(prompt), **options).tolist()

    expected = decode(twin)
    if where == "sharded":
        assert decode(model) == expected
    else:
        with sw.gathered(model):
            if where == "gathered" or dist.get_rank() == 0:
                assert decode(model) == expected
    text_loss(model.train()).backward()
    return len(expected[0])


@pytest.mark.parametrize("where", ["sharded", "gathered", "gathered, rank 0 alone"])
@pytest.mark.parametrize(("name", "transport"), [("llama", "shared"), ("gpt2", "collective"), ("t5", "shared")])
def test_generate_gives_the_unsharded_tokens_when_ranks_stop_at_different_lengths(ranks, name, transport, where):
    first, second = ranks(2, generates, name, transport, where)
    assert first < second


def saves_pretrained(folder):
    model, twin = assert_trains_like_twin(tiny("llama"), text_loss, steps=1)
    state = sw.full_state_dict(model)
    if dist.get_rank() == 0:
        model.save_pretrained(folder, state_dict=state)
    return twin.state_dict()


def test_save_pretrained_of_a_full_state_dict_loads_under_the_original_class(ranks, tmp_path):
    expected = ranks(2, saves_pretrained, tmp_path)[0]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), expected)


def layer_drop():
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    front = {"conv_dim": (4,), "conv_stride": (2,), "conv_kernel": (3,), "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(**shape, **front, layerdrop=0.5, apply_spec_augment=False)

    def loss(model, rank, step):
        torch.manual_seed(10 * step + rank)
        return model(torch.randn(2, 20)).last_hidden_state[..., 0].square().mean()

    parity.check(lambda: transformers.Wav2Vec2Model(config).train(), sw.shard, loss, rtol=1e-3, atol=1e-5)


def test_speech_encoder_drops_the_layers_that_it_would_unsharded(ranks):
    ranks(2, layer_drop)
