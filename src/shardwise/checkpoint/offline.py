"""Export a checkpoint in one process, with no ranks and no model in memory."""

import importlib.util
import json
import math
import os
from typing import Any

import torch

from shardwise.checkpoint.exporting import MAX_FILE_BYTES, Options, Source, write_export
from shardwise.checkpoint.folders import as_path
from shardwise.checkpoint.hub_format import Description
from shardwise.checkpoint.manifest import key_of
from shardwise.checkpoint.names import listed
from shardwise.checkpoint.reader import Checkpoint
from shardwise.checkpoint.together import meet_alone, together
from shardwise.checkpoint.values import parse_dtype
from shardwise.errors import CheckpointError


def export_checkpoint(
    checkpoint_path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    label: str | None = None,
    dtype: torch.dtype | None = None,
    merge: bool = False,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write what `export` would have written for the model that was saved under `label`."""
    options = Options(as_path(out), dtype, merge, max_file_bytes)
    what = f"export to {options.folder}"
    with together(what, meet_alone):
        checkpoint = Checkpoint(as_path(checkpoint_path))
        label = _choose_model(checkpoint, label)
        checkpoint.verify()
    saved = checkpoint.manifest.models[label]
    description = Description(**saved["export"])
    if merge and not description.adapters:
        raise CheckpointError(f"the model in {checkpoint.folder} has no peft adapter to merge. Leave out --merge.")
    if not description.files.keys() <= {"config.json", "generation_config.json"}:
        raise CheckpointError(f"{checkpoint.folder} asks for unknown files: {listed(description.files)}")
    keys = {name: key_of("model", label, name) for name in saved["names"]}
    tensors = {name: checkpoint.tensor(key) for name, key in keys.items() if key in checkpoint.manifest.tensors}
    sizes = {name: math.prod(tensor.shape) * parse_dtype(tensor.dtype).itemsize for name, tensor in tensors.items()}
    source = Source(sizes, lambda name: checkpoint.read(keys[name]), description, _skeleton(description))
    write_export(source, options, what, meet_alone, writes=True)


def _choose_model(checkpoint: Checkpoint, label: str | None) -> str:
    labels = list(checkpoint.manifest.models)
    if label is None and (len(labels) == 1 or "model" in labels):
        return "model" if "model" in labels else labels[0]
    if label is None or label not in labels:
        choice = "one unnamed model: leave out --model" if labels == [""] else f"{listed(labels)}: choose with --model"
        raise CheckpointError(f"{checkpoint.folder} holds {choice}.")
    return label


def _skeleton(description: Description) -> Any:
    """The model on the meta device, where only its library knows how to write it. No code comes from the files."""
    needed = ["transformers"] * (description.library == "transformers") + ["peft"] * bool(description.adapters)
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise CheckpointError(f"exporting this model needs {' and '.join(missing)}: pip install 'shardwise[train]'")
    model = _transformers_skeleton(description.files["config.json"]) if description.library == "transformers" else None
    if not description.adapters:
        return model
    import peft

    configs = {name: peft.PeftConfig.from_peft_type(**config) for name, config in description.adapters.items()}
    if model is None or any(config.is_prompt_learning for config in configs.values()):
        raise CheckpointError(
            "this adapter can be exported only with its model's code. "
            "Build the model, then call shardwise.load() and shardwise.export()."
        )
    (active, config), *others = configs.items()
    model.__dict__["name_or_path"] = config.base_model_name_or_path  # peft copies this into the adapter's config.
    with torch.device("meta"):
        model = peft.get_peft_model(model, config, adapter_name=active, low_cpu_mem_usage=True)
        for name, config in others:
            model.add_adapter(name, config, low_cpu_mem_usage=True)
    return model


def _transformers_skeleton(config: dict[str, Any]) -> Any:
    import transformers

    cls = getattr(transformers, config["architectures"][0], None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)) or "auto_map" in config:
        return None  # A class of the user's own, for which transformers renames nothing.
    model_class: Any = cls
    # An implementation's name can point at code on the Hub, and plays no part in naming weights.
    settings = {key: value for key, value in config.items() if not key.endswith("_implementation")}
    settings = json.loads(json.dumps(settings), object_hook=_special_float)
    with torch.device("meta"):
        return model_class._from_config(model_class.config_class.from_dict(settings), attn_implementation="eager")


def _special_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}, and undoes that only for a file."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
