"""`from_pretrained(adapt=...)`. The oracle is the same function, called on the model that transformers loads."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from support.clients import tiny
from support.storing import assert_reference_gradients, batch, weights_and_buffers
from torch import nn

import shardwise as sw
from shardwise.wrap.pretrained import load_into_shards


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | options)


TRAINED = {
    "lora": lora(),
    "head": lora(modules_to_save=["lm_head"], trainable_token_indices=[4, 1]),
    "dora": lora(use_dora=True),
    "pissa": lora(init_lora_weights="pissa"),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny("llama", tie_word_embeddings=False).save_pretrained(folder / "base")
    for name, config in TRAINED.items():
        model = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(folder / "base"), copy.deepcopy(config))
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.data += torch.randn_like(parameter) / 10
        model.save_pretrained(folder / name)
    return folder


def language_loss(model, step, rank):
    return model(input_ids=batch(step, rank), labels=batch(step, rank)).loss


def assert_adapts_as_unsharded(folder, adapt, name, trains=True, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        torch.manual_seed(0)
        expected = adapt(tf.AutoModelForCausalLM.from_pretrained(folder / "base")).eval()
        torch.manual_seed(dist.get_rank())
        model = sw.from_pretrained(folder / "base", adapt=adapt, **options).eval()
        torch.testing.assert_close(*map(weights_and_buffers, (model, expected)), msg=lambda text: f"{name}: {text}")
        assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in expected.parameters()], name
        if trains and any(parameter.requires_grad for parameter in model.parameters()):
            assert_reference_gradients(model, expected, language_loss, msg=lambda text: f"{name}: {text}")


def loads(folder):
    def loaded(name, **options):
        return lambda base: peft.PeftModel.from_pretrained(base, folder / name, **options)

    def two(base):
        model = loaded("lora", is_trainable=True)(base)
        model.load_adapter(folder / "dora", "second")
        return model

    def by_transformers(base):
        base.load_adapter(str(folder / "lora"))
        return base

    cases = {name: loaded(name, is_trainable=name != "prompt") for name in TRAINED}
    cases |= {"two": two, "assigned": loaded("lora", low_cpu_mem_usage=True), "by transformers": by_transformers}
    for name in ("lora", "head", "dora"):
        cases[f"merged {name}"] = lambda base, name=name: loaded(name)(base).merge_and_unload(safe_merge=name == "dora")
    for name, adapt in cases.items():
        assert_adapts_as_unsharded(folder, adapt, name)


def test_trained_adapter_loads_and_merges(ranks, folder):
    ranks(3, loads, folder)


def starts(folder, configs, trains=True):
    for name, config in configs.items():
        assert_adapts_as_unsharded(
            folder, lambda base, c=config: peft.get_peft_model(base, copy.deepcopy(c)), name, trains
        )


def test_new_adapter_starts_as_on_real_weights(ranks, folder):
    configs = {name: lora(init_lora_weights=name) for name in ("olora", "pissa_niter_2", "orthogonal")}
    configs |= {"dora": lora(use_dora=True, init_lora_weights=False), "tokens": lora(trainable_token_indices=[2, 5])}
    ranks(2, starts, folder, configs)


@pytest.mark.soak
@pytest.mark.parametrize("method", sorted(peft.PEFT_TYPE_TO_CONFIG_MAPPING.keys() - {"DELORA"}), ids=str)
def test_every_method_of_peft_starts_as_on_real_weights(ranks, folder, method):
    wishes = {"target_modules": ["q_proj", "o_proj"], "task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    wishes |= {"total_step": 10, "n_frequency": 8, "vector_length": 4, "oft_block_size": 4, "feedforward_modules": []}
    wishes |= {"r": 0 if method == "OFT" else 2, "encoder_hidden_size": 4, "adapter_len": 2, "adapter_layers": 1}
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = kind(**{key: value for key, value in wishes.items() if key in kind.__dataclass_fields__})
            peft.get_peft_model(tiny("llama"), copy.deepcopy(config))
    except Exception as error:
        pytest.skip(f"peft itself needs other settings: {error}")
    ranks(2, starts, folder, {method.value: config}, trains=False)


@torch.no_grad()
def edited(model):
    first, second = model.model.layers
    first.mlp.up_proj.weight.mul_(2)
    old = first.mlp.up_proj.weight.clone()
    first.mlp.up_proj.weight.data[1:3, ::2] = 0.5
    second.mlp.up_proj.weight = nn.Parameter(old.flip(0) + torch.tensor([0.25] * 16, device=old.device))
    first.mlp.down_proj.weight.data = second.mlp.gate_proj.weight.T.contiguous()
    second.mlp.gate_proj.weight[[0, 5]] = second.mlp.gate_proj.weight.abs().max().item()
    first.self_attn.q_proj.weight.data = torch.eye(16)
    first.self_attn.o_proj.weight[first.self_attn.o_proj.weight < 0] = 0
    first.self_attn.v_proj.weight.data.apply_(abs)
    nn.init.trunc_normal_(second.self_attn.q_proj.weight, std=0.1)
    model.model.layers.append(copy.deepcopy(first))
    return model


def resized(model):
    model.resize_token_embeddings(53)
    return model


def edits(folder):
    for adapt in (edited, resized, lambda model: model.bfloat16()):
        assert_adapts_as_unsharded(folder, adapt, adapt.__name__, trains=False, strategy="no_shard")
    assert_adapts_as_unsharded(folder, edited, "sharded", trains=False)


def test_edits_of_weights_take_effect(ranks, folder):
    ranks(2, edits, folder)


def casts_down_and_up(folder):
    def adapt(model):
        return model.bfloat16().float()

    expected = adapt(tf.AutoModelForCausalLM.from_pretrained(folder / "base"))
    model = sw.from_pretrained(folder / "base", adapt=adapt)
    torch.testing.assert_close(*map(weights_and_buffers, (model, expected)), rtol=0, atol=0)


def test_cast_rounds_a_buffer_that_the_files_lack(ranks, folder):
    ranks(2, casts_down_and_up, folder)


def with_init_fn(folder):
    def ones(module):
        if isinstance(module, nn.Linear):
            nn.init.ones_(module.weight)

    def adapt(base):
        model = peft.get_peft_model(base, lora())
        model.load_adapter(folder / "lora", "trained")
        return model

    expected = weights_and_buffers(adapt(tf.AutoModelForCausalLM.from_pretrained(folder / "base")))
    expected |= {name: torch.ones_like(value) for name, value in expected.items() if ".default." in name}
    model = sw.from_pretrained(folder / "base", adapt=adapt, init_fn=ones)
    torch.testing.assert_close(weights_and_buffers(model), expected)


def test_init_fn_sets_a_new_adapter_and_leaves_a_loaded_one(ranks, folder):
    ranks(2, with_init_fn, folder)


def refuses(folder):
    def classifier(edit):
        def adapt(model):
            edit(model)
            return model

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* lacks 'score.weight'")
            return sw.from_pretrained(folder / "base", model_class=tf.LlamaForSequenceClassification, adapt=adapt)

    with pytest.raises(sw.UsageError, match=r"computes 'score\.weight' from 'score\.weight'.*init_fn"):
        classifier(lambda model: model.score.weight.data.mul_(0.1))
    with pytest.raises(sw.UsageError, match=r"reads 'score\.weight'"):
        classifier(lambda model: model.score.weight.sum().item())
    with pytest.raises(sw.DivergenceError, match=r"'model\.norm\.weight'"):
        classifier(lambda model: dist.get_rank() and model.model.norm.weight.data.zero_())
    with pytest.raises(sw.UsageError, match=r"'model\.norm\.weight' failed on the real values"):
        classifier(lambda model: model.model.norm.weight.data.index_fill_(0, torch.tensor([99]), 0))
    with pytest.raises(sw.UsageError, match="DeLoRA, cannot start on the meta device"):
        classifier(lambda model: peft.get_peft_model(model, peft.DeloraConfig(r=2, target_modules=["q_proj"])))
    with pytest.raises(sw.UsageError, match=r"writes to a tensor after assigning it"):
        classifier(lambda model: (setattr(model.model.norm.weight, "data", ones := torch.ones(16)), ones[3:].zero_()))
    with pytest.raises(sw.UsageError, match=r"memory as an array"):
        classifier(lambda model: model.model.norm.weight.data.numpy())
    foreign = nn.Linear(16, 2, device="meta")
    with pytest.raises(sw.UsageError, match=r"'score\.weight', which was put on the meta device outside adapt"):
        classifier(lambda model: setattr(model, "score", foreign))
    assert not classifier(lambda model: model.score.weight.data.zero_()).score.weight.full_tensor().any()


def test_edit_that_cannot_take_effect_is_refused_by_name(ranks, folder):
    ranks(2, refuses, folder)


def saves(folder, out):
    def adapt(base):
        return peft.PeftModel.from_pretrained(base, folder / "pissa")

    model = load_into_shards(folder / "base", adapt=adapt, as_base=True)
    sw.save(out, model)
    plain = sw.shard(peft.get_peft_model(tiny("llama", tie_word_embeddings=False), lora()))
    sw.load(out, plain)
    torch.testing.assert_close(weights_and_buffers(plain), weights_and_buffers(model))


def test_checkpoint_that_refers_to_its_base_holds_the_frozen_weights_that_adapt_changed(ranks, folder, tmp_path):
    ranks(2, saves, folder, tmp_path)


def gradients_with_a_quantization_config(folder):
    def with_lora(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    eight_bits = {"quantization_config": tf.BitsAndBytesConfig(load_in_8bit=True)}
    with pytest.raises(ValueError, match=r"quantization_config.* cannot be sharded"):
        sw.from_pretrained(folder, model_kwargs=eight_bits)
    config = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = sw.from_pretrained(folder, model_kwargs={"quantization_config": config}, adapt=with_lora)
    kinds = {name: type(each.to_local()).__name__ for name, each in model.named_parameters()}
    assert {name for name in kinds if kinds[name] == "NF4Tensor"} == {name for name in kinds if "base_layer" in name}

    reference = with_lora(tf.AutoModelForCausalLM.from_pretrained(folder))
    originals = {name: each.clone() for name, each in reference.state_dict().items() if "base_layer" in name}
    with sw.gathered(model):
        values = {name: each.detach() for name, each in model.state_dict().items()}
        values |= {name: values[name].get_original_weight() for name in originals}
        reference.load_state_dict(values)
    assert all(0 < (values[name] - each).norm() < 0.15 * each.norm() for name, each in originals.items())
    ids = torch.arange(16).view(2, 1, 8)
    model(ids[dist.get_rank()], labels=ids[dist.get_rank()]).loss.backward()
    reference(ids[:, 0], labels=ids[:, 0]).loss.backward()
    for name, each in reference.named_parameters():
        if each.requires_grad:
            torch.testing.assert_close(model.get_parameter(name).grad.full_tensor(), each.grad)


def test_quantization_config_quantises_the_linear_weights_as_they_are_read(ranks, tmp_path):
    tiny("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    ranks(2, gradients_with_a_quantization_config, tmp_path)
