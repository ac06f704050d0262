"""Distil a diffusion model into a one-step generator: four sharded networks in one job.

    shardwise run -n 4 examples/distill_diffusion.py --out runs/distill

A teacher UNet first learns to denoise 8x8 pictures of a bright bar, and is then frozen. The student turns noise into
a picture in one step. A critic learns to denoise the student's pictures, and the student moves along the difference
between the teacher's and the critic's estimates (distribution matching). An average of its weights is exported.
The defaults show the mechanics in about a minute on a CPU, which is too short for good pictures. Run the command
again with more --steps, at any world size, to go on from the checkpoint.
"""

import argparse
from pathlib import Path

import torch
from diffusers import UNet2DModel
from torch.nn.functional import mse_loss, one_hot

import shardwise as sw

SIZE = 8
TIMESTEPS = 1000


def sharded_unet(world):
    with torch.device("meta"):  # No rank ever holds the whole network.
        unet = UNet2DModel(
            sample_size=SIZE,
            in_channels=1,
            out_channels=1,
            layers_per_block=1,
            block_out_channels=(16, 16),
            norm_num_groups=4,
            down_block_types=("DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
        )
    shard_size = 1 if world.size % 2 else 2
    return sw.shard(unet, strategy="hybrid_shard", shard_size=shard_size, precision="bf16", checkpoint_activations=True)


def bars(rows):
    return (2.0 * one_hot(rows, SIZE) - 1)[:, None, :, None].expand(-1, 1, SIZE, SIZE)


def add_noise(pictures):
    timesteps = torch.randint(20, TIMESTEPS, (len(pictures),), device=pictures.device)
    level = (timesteps / TIMESTEPS)[:, None, None, None]
    return (1 - level) * pictures + level * torch.randn_like(pictures), timesteps


def denoise(unet, noisy, timesteps):
    return unet(noisy, timesteps).sample.float()


def generate(unet, count, device):
    # The student starts as the teacher, which at half noise already picks one bar and not the mean of all.
    return denoise(unet, torch.randn(count, 1, SIZE, SIZE, device=device), TIMESTEPS // 2)


def descend(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/distill"))
    parser.add_argument("--teacher-steps", type=int, default=60)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4, help="per rank")
    args = parser.parse_args()
    world = sw.init()
    report = print if world.rank == 0 else lambda *_: None

    torch.manual_seed(0)
    teacher, student, critic = (sharded_unet(world) for _ in range(3))
    checkpoint = args.out / "checkpoint"
    if not checkpoint.exists():
        torch.manual_seed(world.rank)
        optimizer = torch.optim.AdamW(teacher.parameters(), lr=3e-3, fused=True)
        for step in range(1, args.teacher_steps + 1):
            pictures = bars(torch.randint(SIZE, (args.batch_size,), device=world.device))
            loss = descend(mse_loss(denoise(teacher, *add_noise(pictures)), pictures), optimizer)
            if step == 1 or step % 20 == 0:
                report(f"teacher step {step}: loss {loss:.3f}")
        student.load_state_dict(teacher.state_dict())
        critic.load_state_dict(teacher.state_dict())
    teacher.requires_grad_(False).eval()

    average = sw.optim.EMA(student, decay=0.8)
    models = {"teacher": teacher, "student": student, "critic": critic, "average": average.module}
    optimizers = {
        "student": torch.optim.AdamW(student.parameters(), lr=1e-4, fused=True),
        "critic": torch.optim.AdamW(critic.parameters(), lr=1e-3, fused=True),
    }
    done = sw.load(checkpoint, models, optimizers)["step"] if checkpoint.exists() else 0

    for step in range(done + 1, args.steps + 1):
        torch.manual_seed(step * world.size + world.rank)  # So a resumed run draws the same noise.
        pictures = generate(student, args.batch_size, world.device)
        with torch.no_grad():
            noisy = add_noise(pictures)
            target = pictures + denoise(teacher, *noisy) - denoise(critic, *noisy)
        student_loss = descend(mse_loss(pictures, target), optimizers["student"])
        pictures = pictures.detach()
        critic_loss = descend(mse_loss(denoise(critic, *add_noise(pictures)), pictures), optimizers["critic"])
        average.update()
        if step % 5 == 0 or step == args.steps:
            report(f"step {step}: student loss {student_loss:.4f}, critic loss {critic_loss:.4f}")
            sw.save(checkpoint, models, optimizers, extra={"step": step})

    sw.export(args.out / "generator", average.module)
    report(f"UNet2DModel.from_pretrained loads the generator from {args.out / 'generator'}")


if __name__ == "__main__":
    main()
