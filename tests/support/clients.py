"""Tiny models of third-party libraries, and the comparison of one with its unsharded twin."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

VOCAB = 50
_DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
_ENCODER = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}


def tiny(name, **changes):
    """Build a transformers model with the same random weights on every rank."""
    import transformers as hf

    experts = {**_DECODER, "num_experts_per_tok": 2, "intermediate_size": 24}
    builders = {
        "llama": lambda: (hf.LlamaForCausalLM, {**_DECODER, "tie_word_embeddings": True}),
        "gpt2": lambda: (hf.GPT2LMHeadModel, {"vocab_size": VOCAB, "n_embd": 16, "n_layer": 2, "n_head": 2, **_TOKENS}),
        "opt": lambda: (
            hf.OPTForCausalLM,
            {"vocab_size": VOCAB, "hidden_size": 16, "ffn_dim": 22, "num_hidden_layers": 4, "num_attention_heads": 2},
        ),
        "mixtral": lambda: (hf.MixtralForCausalLM, {**experts, "num_local_experts": 5}),
        "t5": lambda: (
            hf.T5ForConditionalGeneration,
            {"vocab_size": VOCAB, "d_model": 16, "d_kv": 8, "d_ff": 22, "num_layers": 2, "num_heads": 2}
            | {"decoder_start_token_id": 0},
        ),
        "bert": lambda: (hf.BertForMaskedLM, {**_ENCODER, "vocab_size": VOCAB}),
        "vit": lambda: (hf.ViTForImageClassification, {**_ENCODER, "image_size": 8, "patch_size": 4, "num_labels": 3}),
        "resnet": lambda: (
            hf.ResNetForImageClassification,
            {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [2, 1], "layer_type": "basic", "num_labels": 3},
        ),
    }
    model_class, settings = builders[name]()
    torch.manual_seed(0)
    return model_class(model_class.config_class(**{**settings, **changes}))


def text_loss(model):
    ids = torch.randint(3, VOCAB, (2, int(torch.randint(3, 8, ()))))
    return model(input_ids=ids, labels=ids).loss


def image_loss(model):
    return model(pixel_values=torch.randn(4, 3, 8, 8), labels=torch.randint(3, (4,))).loss


def shard_blocks(model, **options):
    """Shard as an FSDP2 script does: each repeated block, then the root."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for stack in reversed(stacks):
        for block in stack:
            sw.fully_shard(block, **options)
    return sw.fully_shard(model, **options)


def twin_backward(twin, loss_fn, step):
    """Give the twin the mean gradient over every rank's data. `loss_fn` draws its data from torch's generator."""
    for rank in range(dist.get_world_size()):
        torch.manual_seed(100 * step + rank)
        (loss_fn(twin) / dist.get_world_size()).backward()


def seed_own_data(step):
    torch.manual_seed(100 * step + dist.get_rank())


def assert_same_gradients(model, twin, tolerance=1e-4):
    scale = max(float(p.grad.abs().max()) for p in twin.parameters() if p.grad is not None)
    assert scale > 0
    for ours, (name, theirs) in zip(model.parameters(), twin.named_parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            atol = tolerance * max(float(theirs.grad.abs().max()), scale / 100)
            torch.testing.assert_close(
                ours.grad.full_tensor(), theirs.grad, rtol=0, atol=atol, msg=lambda text, name=name: f"{name}: {text}"
            )


def assert_trains_like_twin(model, loss_fn, shard=sw.shard, *, steps=3, tolerance=1e-4):
    """Shard `model`, and compare raw gradients in each of some SGD steps. Return the model and its twin."""
    twin = copy.deepcopy(model)
    shard(model)
    assert isinstance(model, sw.FSDPModule)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.02) for each in (model, twin)]
    for step in range(steps):
        twin_backward(twin, loss_fn, step)
        seed_own_data(step)
        loss_fn(model).backward()
        assert_same_gradients(model, twin, tolerance)
        # Both step on the gradients that were just compared. Otherwise their weights drift apart by rounding, which a
        # tiny model amplifies until, on some CPUs, two unsharded runs differ by more than the tolerance.
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            if theirs.grad is not None:
                theirs.grad.copy_(ours.grad.full_tensor())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model, twin


def enable_checkpointing(model, reentrant):
    """transformers has renamed the method."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
