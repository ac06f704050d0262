"""`shardwise train`. Its flags are the fields of `Settings`, which the config file sets too."""

import inspect
from dataclasses import MISSING
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli.launch import launch
from shardwise.cli.train_progress import progress_display
from shardwise.train.finetune.job import finetune
from shardwise.train.finetune.prepare import check_paths
from shardwise.train.finetune.settings import FIELDS, flag, read_settings, type_of


def command(config: Path | None = None, **flags: Any) -> None:
    """Fine-tune a causal language model on a data file, and export it to OUT/model.

    Run the same command again to resume, with any number of ranks.
    """
    settings = read_settings(flags, config)
    check_paths(settings)

    def work() -> None:
        with progress_display() as display:
            finetune(settings, display)

    launch(settings.world_size, work)


def _parameter(name: str, kind: Any, option: Any) -> inspect.Parameter:
    # None stands for "not given", so that the config file's value is not overridden by a default.
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def _setting(name: str) -> inspect.Parameter:
    field, kind = FIELDS[name], type_of(name)
    about, choices = field.metadata["about"], field.metadata["choices"]
    if field.default is MISSING:
        about += " Required."
    elif field.default is not None and kind is not bool:
        about += f" Default: {field.default}."
    names = [f"{flag(name)}/--no-{flag(name)[2:]}" if kind is bool else flag(name), *(["-n"] * (name == "world_size"))]
    return _parameter(
        name, kind, typer.Option(*names, help=about, metavar="|".join(choices) or None, show_default=False)
    )


_config = typer.Option(
    "--config", help="A TOML file with any of these settings. Flags override it.", show_default=False
)
command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*map(_setting, FIELDS), _parameter("config", Path, _config)]
)
command.__annotations__ = {name: value.annotation for name, value in inspect.signature(command).parameters.items()}
