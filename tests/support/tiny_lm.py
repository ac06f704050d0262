"""A tiny causal language model with a byte-level tokenizer, built with no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS = "<s>", "</s>"


def tiny_tokenizer(adds_bos=False, **options):
    vocabulary = {token: index for index, token in enumerate([BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=EOS, **options)


def save_tiny_lm(folder, kind="llama", seed=0, dropout=0.0):
    shared = {"vocab_size": 258, "bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 64}
    shared |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "tie_word_embeddings": True}
    if kind == "llama":
        config = transformers.LlamaConfig(intermediate_size=24, attention_dropout=dropout, **shared)
    else:
        config = transformers.GPT2Config(attn_pdrop=dropout, embd_pdrop=dropout, resid_pdrop=dropout, **shared)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
