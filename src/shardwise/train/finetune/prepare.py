"""Everything that is checked or worked out before training, on rank 0: the model's config, the data, the folder."""

import contextlib
import dataclasses
import hashlib
import importlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardwise.errors import DataError
from shardwise.train.finetune.examples import Encoder, Example
from shardwise.train.finetune.out_folder import OutFolder, write_whole
from shardwise.train.finetune.packing import pack
from shardwise.train.finetune.records import Chat, Pair, Text, read_records
from shardwise.train.finetune.settings import Settings, flag

_KINDS = {Text: "text", Pair: "prompts with completions", Chat: "chats"}
_POSITION_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def check_paths(settings: Settings) -> None:
    """The mistakes that can be found before any rank starts."""
    for name, path in _data_files(settings).items():
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise DataError(f"{flag(name)} {path} {problem}.")
    _check_model_name(settings.model)


def _check_model_name(name: str) -> None:
    if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise DataError(f"--model {name} is neither a folder nor a Hugging Face model id.")
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise DataError(f"--model {name} has no config.json. Name a folder that save_pretrained wrote.")


def load_config(name: str, seq_len: int) -> Any:
    """The config of a causal language model that takes sequences of `seq_len`."""
    _check_model_name(name)
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers and the hub's client share no base class
        what = "cannot be read" if Path(name).is_dir() else "is no folder here, and cannot be fetched from the hub"
        raise DataError(f"--model {name} {what}: {_first_line(error)}") from error
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or masked:
        raise DataError(f"--model {name} is a {config.model_type}, not a causal language model. Use shardwise.Trainer.")
    limit = next(filter(None, (getattr(config.get_text_config(), key, None) for key in _POSITION_LIMITS)), 0)
    if 0 < limit < seq_len:
        raise DataError(f"--seq-len {seq_len} is beyond the {limit} positions of {name}. Lower it.")
    return config


def _load_tokenizer(name: str) -> Any:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise DataError(f"--model {name} has no tokenizer that loads: {_first_line(error)}") from error
    # With no files to read, transformers builds a tokenizer that has only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DataError(f"--model {name} has no tokenizer files. Save the tokenizer into that folder too.")
    return tokenizer


class Preparation:
    """`run` takes the folder's lock, and leaves it with `stack`."""

    def __init__(self, settings: Settings, stack: contextlib.ExitStack, note: Callable[[str], None]) -> None:
        self._settings = settings
        self._stack = stack
        self._note = note
        self._out = OutFolder(settings.out)
        self.tokenizer: Any = None

    def run(self) -> None:
        settings = self._settings
        check_paths(settings)
        importlib.import_module("matplotlib")  # Its absence would otherwise show only when training has ended.
        vocabulary = load_config(settings.model, settings.seq_len).get_text_config().vocab_size
        self.tokenizer = _load_tokenizer(settings.model)
        self._stack.enter_context(self._out.locked())
        self._out.earlier_run()
        inputs = {"model": {"name": settings.model, "digest": _model_digest(settings.model)}}
        packed = {name: self._packed(name, path, vocabulary) for name, path in _data_files(settings).items()}
        for name, path in _data_files(settings).items():
            inputs[name] = {"name": str(path), "digest": packed[name]["digest"]}
        self._out.claim(settings.fixed(), inputs, settings.total_steps(packed["data"]["sequences"]))
        if template := packed["data"]["added_chat_template"]:
            self.tokenizer.chat_template = template
            self._note("The tokenizer has no chat template, so a plain one is used and exported with it.")

    def _packed(self, name: str, path: Path, vocabulary: int) -> dict[str, Any]:
        """Tokenise `path`, unless the folder has its tokens from an earlier start."""
        settings, tokens = self._settings, self._out.tokens(name)
        index = tokens.with_suffix(".json")
        source = [_file_digest(path), path.name, _model_digest(settings.model)]
        source += [
            str(settings.seq_len),
            str(settings.text_column),
            str(settings.encoding),
            _tokenizer_digest(self.tokenizer),
        ]
        packed = _read_index(index)
        if packed.get("source") != source or not tokens.is_file() or _file_digest(tokens) != packed["digest"]:
            self._note(f"Reading {path}")
            tokens.parent.mkdir(exist_ok=True)
            packed = {"source": source, **self._tokenise(path, tokens, vocabulary)}
            write_whole(index, json.dumps(packed))
        self._note(
            f"{path}: {packed['kind']}, {packed['targets']:,} tokens to predict, "
            f"in {packed['sequences']:,} sequence(s) of {settings.seq_len}"
        )
        if packed["split_examples"]:
            self._note(f"{packed['split_examples']:,} record(s) are longer than --seq-len, and lose some context.")
        return packed

    def _tokenise(self, path: Path, tokens: Path, vocabulary: int) -> dict[str, Any]:
        settings, encoder, kind = self._settings, Encoder(self.tokenizer), ""

        def examples() -> Iterator[Example]:
            nonlocal kind
            for where, record in read_records(path, settings.text_column, settings.encoding):
                kind = _KINDS[type(record)]
                for example in encoder.encode(where, record):
                    if (token := max(example.inputs.max(initial=0), example.targets.max(initial=0))) >= vocabulary:
                        raise DataError(f"{where}: gives token {token}, but the model knows only {vocabulary} tokens.")
                    yield example

        # Reading is far quicker than tokenising, so a fault near the end of a large file is reported at once.
        for _ in read_records(path, settings.text_column, settings.encoding):
            pass
        with tokens.open("wb") as file:
            packed = pack(examples(), settings.seq_len, file)
        if not packed.sequences:
            raise DataError(f"{path}: is empty: it holds no token to predict.")
        return {**dataclasses.asdict(packed), "kind": kind, "added_chat_template": encoder.added_chat_template}


def _data_files(settings: Settings) -> dict[str, Path]:
    return {"data": settings.data} | ({"eval_data": settings.eval_data} if settings.eval_data else {})


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _read_index(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (FileNotFoundError, ValueError, TypeError):
        return {}  # The tokens are made again.


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _tokenizer_digest(tokenizer: Any) -> str:
    described = [sorted(tokenizer.get_vocab().items()), tokenizer.eos_token, tokenizer.chat_template]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def _model_digest(model: str) -> str:
    """A folder is known by its contents, so that a run may move to a host where it has another path."""
    if not Path(model).is_dir():
        return model
    digest = hashlib.sha256(Path(model, "config.json").read_bytes())
    for weights in sorted(Path(model).glob("*.safetensors")):
        # Samples tell two models apart, and take no longer for a larger one.
        with weights.open("rb") as file:
            for part in range(64):
                file.seek(weights.stat().st_size * part // 64)
                digest.update(file.read(2**14))
    return digest.hexdigest()
