"""`shardwise plan`: will it fit, and with which flags?"""

import json
import os
import re
from dataclasses import asdict, astuple, fields, replace
from functools import cache
from typing import Annotated, Literal

import torch
import typer

from shardwise.cli._options import check_shard_size
from shardwise.cli._table import print_table
from shardwise.diagnose.plan import estimate
from shardwise.diagnose.plan.estimate import Memory, Setup
from shardwise.diagnose.plan.footprint import Footprint, trace
from shardwise.diagnose.plan.recommend import USABLE, recommend
from shardwise.errors import UsageError
from shardwise.train.finetune.prepare import load_config
from shardwise.wrap.options import STRATEGIES


def command(
    model: Annotated[str, typer.Option(help="A Hugging Face model id, or a folder. Only config.json is read.")],
    world_size: Annotated[int, typer.Option("--world-size", "-n", min=1, help="Ranks in the whole job.")] = 1,
    memory: Annotated[str | None, typer.Option(help="Memory per rank, such as 80GiB or 24GB.")] = None,
    seq_len: Annotated[int, typer.Option(min=1, help="Tokens per sequence.")] = 256,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Sequences per step, over all ranks. Default: a micro-batch per rank.")
    ] = None,
    micro_batch_size: Annotated[
        int | None, typer.Option(min=1, help="Most sequences that a rank runs at once.")
    ] = None,
    precision: Annotated[Literal["fp32", "bf16"], typer.Option(case_sensitive=False)] = "fp32",
    optimizer: Annotated[Literal["adamw", "muon", "sgd"], typer.Option(case_sensitive=False)] = "adamw",
    lora_rank: Annotated[int | None, typer.Option(min=1, help="Train LoRA adapters of this rank.")] = None,
    checkpoint_activations: Annotated[bool, typer.Option("--checkpoint-activations")] = False,
    shard_size: Annotated[
        int | None, typer.Option(min=1, help="Ranks per shard group under hybrid_shard. Default: up to 8.")
    ] = None,
    transport: Annotated[
        Literal["auto", "shared", "peer", "collective"],
        typer.Option(
            help="shared: one CPU host. peer: CPU hosts. collective: GPUs. auto: shared if this host will do."
        ),
    ] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print bytes, as JSON.")] = False,
) -> None:
    """Predict each strategy's memory per rank and traffic per step, and recommend flags for shardwise train."""
    budget = None if memory is None else _parse_bytes(memory)
    check_shard_size(shard_size, world_size)
    if transport == "auto":
        transport = "collective" if torch.cuda.is_available() or world_size > (os.cpu_count() or 1) else "shared"
    batch_size = batch_size or world_size * (micro_batch_size or 1)
    per_rank = -(-batch_size // world_size)
    asked = Setup(
        world_size,
        batch_size,
        micro_batch_size=min(micro_batch_size or per_rank, per_rank),
        shard_size=shard_size or max(size for size in range(1, 9) if world_size % size == 0),
        shared=transport == "shared",
        precision=precision,
        optimizer=optimizer,
        checkpoint_activations=checkpoint_activations,
    )
    config = load_config(model, seq_len)

    @cache
    def footprint(precision: str) -> Footprint:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        return trace(config, seq_len, dtype, lora_rank, on_cpu=transport != "collective")

    sizes = footprint(precision)
    setups = [replace(asked, strategy=strategy) for strategy in STRATEGIES]
    rows = [(setup, estimate.memory(sizes, setup), estimate.traffic(sizes, setup)) for setup in setups]
    best = recommend(footprint, asked, budget)
    flags = None if best is None else _flags(best, seq_len, lora_rank)
    parameters = sum(weight.elements() for weight in sizes.weights)
    obstacle = sizes.activations.obstacle
    if as_json:
        figures = {s.strategy: {**asdict(held), "total": held.total, "traffic": sent} for s, held, sent in rows}
        facts = {"parameters": parameters, "transport": transport, "activations_traced": obstacle is None}
        print(json.dumps({**facts, "strategies": figures, "recommended": flags}, indent=2))
        return

    print(f"{model}: {parameters:,} parameters in {len(sizes.blocks) + 1} units, {precision}, {optimizer}.")
    print(
        f"{world_size} rank(s) on the {transport} transport, each with {asked.micro_batch_size} x {seq_len} tokens.\n"
    )
    _print_rows(rows, budget)
    if obstacle is not None:
        print(f"The activations are a rule of thumb, since the forward cannot be traced without data ({obstacle}).")
    if best is None:
        print(f"Nothing fits in {memory}. Use more ranks, a shorter --seq-len, or --lora-rank.")
        return
    why = "least memory; give --memory to trade memory for traffic" if budget is None else f"fits in {memory}"
    print(f"Recommended ({_show(estimate.memory(footprint(best.precision), best).total)} per rank, {why}):\n  {flags}")


def _print_rows(rows: list[tuple[Setup, Memory, int]], budget: int | None) -> None:
    header = ["strategy", *(field.name for field in fields(Memory)), "total", "sent per step", "fits" if budget else ""]
    lines = [
        [
            setup.strategy + (f" ({setup.shard_size})" if setup.strategy == "hybrid_shard" else ""),
            *map(_show, (*astuple(held), held.total, sent)),
            "" if budget is None else "yes" if held.total <= USABLE * budget else "no",
        ]
        for setup, held, sent in rows
    ]
    print_table("Per rank, above what Python and torch take at start-up:", header, lines)


def _flags(setup: Setup, seq_len: int, lora_rank: int | None) -> str:
    flags = {
        f"--strategy {setup.strategy}": True,
        f"--shard-size {setup.shard_size}": setup.strategy == "hybrid_shard",
        f"--seq-len {seq_len} --batch-size {setup.batch_size} --micro-batch-size {setup.micro_batch_size}": True,
        f"--precision {setup.precision}": setup.precision != "fp32",
        f"--optimizer {setup.optimizer}": setup.optimizer != "adamw",
        f"--lora-rank {lora_rank}": lora_rank is not None,
        "--checkpoint-activations": setup.checkpoint_activations,
        "--offload": setup.offload,
    }
    return " ".join(flag for flag, wanted in flags.items() if wanted)


def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt])(i?)(b?)\s*", text.lower())
    if match is None or not float(match[1]):
        raise UsageError(f"--memory needs a positive size with its unit, such as 80GiB or 24GB, not {text!r}.")
    base = 1000 if match[4] and not match[3] else 1024
    return int(float(match[1]) * base ** ("kmgt".index(match[2]) + 1))


def _show(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
