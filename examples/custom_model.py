"""Train your own model with `sw.Trainer`: a residual network that tells three interleaved spirals apart.

    torchrun --standalone --nproc-per-node 2 examples/custom_model.py runs/spirals

Stop it with Ctrl-C and start it again, with any number of ranks, and it goes on where it was.
"""

import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import shardwise as sw

STEPS = 150


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        return x + self.layers(x)


def spirals(count):
    arms, radius = torch.randint(3, (count,)), 0.2 + torch.rand(count)
    angle = 4 * radius + 2 * math.pi / 3 * arms + 0.15 * torch.randn(count)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arms)


def loss_fn(model, batch):
    points, arms = batch
    logits = model(points)
    return nn.functional.cross_entropy(logits, arms), {"accuracy": (logits.argmax(1) == arms).float().mean()}


def main(out):
    world = sw.init()
    torch.manual_seed(0)  # Every rank builds the same data; sw.Batches deals it out.
    training, held_out = spirals(2000), spirals(501)
    model = nn.Sequential(nn.Linear(2, 64), Block(64), Block(64), Block(64), nn.Linear(64, 3))

    def report(result):
        if world.rank == 0 and result.step % 25 == 0:
            print(f"step {result.step}: loss {result.loss:.3f}, gradient norm {result.grad_norm:.2f}")

    with sw.Trainer(
        model,
        loss_fn,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=3e-3, fused=True),
        lr_schedule=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
        max_grad_norm=1.0,
        checkpoint_dir=out / "checkpoints",
        save_every=50,
    ) as trainer:
        trainer.fit(sw.Batches(training, batch_size=64), steps=STEPS, on_step=report)
        metrics = trainer.evaluate(sw.Batches(held_out, batch_size=256))
    sw.export(out / "model", trainer.model)
    if world.rank == 0:
        print(f"held-out loss {metrics['loss']:.3f}, accuracy {metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/spirals"))
