from functools import partial

import pytest
import torch
from diffusers import DiTTransformer2DModel, UNet2DConditionModel
from support.clients import assert_trains_like_twin

import shardwise as sw


def unet():
    model = UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=6,
        attention_head_dim=2,
        norm_num_groups=2,
    )
    return model, lambda: {"encoder_hidden_states": torch.randn(2, 3, 6)}


def transformer():
    model = DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=4, num_layers=2, sample_size=4, num_embeds_ada_norm=10
    )
    return model, lambda: {"class_labels": torch.randint(10, (2,))}


def trains(build, transport, checkpointing):
    def denoising_loss(model):
        latents, noise = torch.randn(2, 2, 4, 4, 4)
        prediction = model(latents + noise, timestep=torch.randint(10, (2,)), **condition()).sample
        return torch.nn.functional.mse_loss(prediction, noise)

    torch.manual_seed(0)
    model, condition = build()
    if checkpointing:
        model.enable_gradient_checkpointing()
    model, _ = assert_trains_like_twin(model, denoising_loss, partial(sw.shard, transport=transport), steps=2)
    assert len(sw.stats(model)) > 2
    assert (model.dtype, model.device.type, model.config.sample_size) == (torch.float32, "cpu", 4)


# The transformer calls a part of its first block from outside that block, after the last one.
@pytest.mark.parametrize("build", [unet, transformer])
@pytest.mark.parametrize(("transport", "checkpointing"), [("shared", False), ("collective", False), ("shared", True)])
def test_denoiser_gets_the_unsharded_gradients(ranks, build, transport, checkpointing):
    ranks(2, trains, build, transport, checkpointing)
