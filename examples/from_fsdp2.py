"""A script written for torch's FSDP2, which knows nothing of shardwise. Both commands print the same losses:

    torchrun --standalone --nproc-per-node 2 examples/from_fsdp2.py     # on FSDP2
    shardwise run -n 2 examples/from_fsdp2.py                           # on shardwise

To move for good, change one line: `from shardwise import fully_shard`.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

VOCAB, WIDTH, LENGTH = 32, 128, 16


class Decoder(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden.flatten(0, 1))


def counting_sequences(device: torch.device) -> torch.Tensor:
    """Rows that count up from a random start, by a random stride."""
    start, stride = torch.randint(VOCAB, (4, 1)), torch.randint(1, 4, (4, 1))
    return ((start + stride * torch.arange(LENGTH + 1)) % VOCAB).to(device)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    model = Decoder(args.layers)
    for layer in model.layers:
        fully_shard(layer)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    torch.manual_seed(1 + dist.get_rank())
    start = time.perf_counter()
    for step in range(1, args.steps + 1):
        tokens = counting_sequences(device)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step == 1 or step % 5 == 0):
            print(f"step {step}: loss {loss.item():.4f}")
    if dist.get_rank() == 0:
        print(f"{args.steps} steps in {time.perf_counter() - start:.1f} s on {fully_shard.__module__}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
