"""Short byte strings of any length between two ranks of a gloo group."""

import torch
import torch.distributed as dist

_FRAME = 512
_HEADER = 8


def send(group: dist.ProcessGroup, rank: int, message: bytes) -> None:
    # A receiver must know the size in advance, so a first frame of fixed size carries the length.
    framed = bytearray(len(message).to_bytes(_HEADER, "little") + message).ljust(_FRAME)
    for part in (framed[:_FRAME], framed[_FRAME:]):
        if part:
            group.send([torch.frombuffer(part, dtype=torch.uint8)], rank, 0).wait()


def receive(group: dist.ProcessGroup, rank: int) -> bytes:
    frame = _receive_exactly(group, rank, _FRAME)
    end = _HEADER + int.from_bytes(frame[:_HEADER], "little")
    if end > _FRAME:
        frame += _receive_exactly(group, rank, end - _FRAME)
    return frame[_HEADER:end]


def _receive_exactly(group: dist.ProcessGroup, rank: int, nbytes: int) -> bytes:
    data = bytearray(nbytes)
    group.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
    return bytes(data)
