"""A long run holds no more than a short one. Resident memory cannot show that, since the heap's holes come and go."""

import ctypes
import gc
import os
import sys

import pytest
import torch
import torch.distributed as dist
from support.parity import plain_loss, twins

import shardwise as sw
from shardwise._libc import libc

STEPS = 1000
# torch keeps a record of the last 2,000 collectives, and on `shared` a step has only clipping's.
WARM_UP_STEPS = 2100


class Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("arena", "holes", "small", "maps", "mapped", "unused", "fast", "in_use", "free", "top")
    ]


def holdings():
    gc.collect()
    libc().mallinfo2.restype = Heap
    heap = libc().mallinfo2()
    return heap.in_use + heap.mapped, sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))


def growth():
    model, _ = twins()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(steps):
        for step in range(steps):
            plain_loss(model, dist.get_rank(), step).backward()
            sw.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return holdings()

    return [late - early for early, late in zip(train(WARM_UP_STEPS), train(STEPS), strict=True)]


@pytest.mark.skipif(sys.platform != "linux" or not hasattr(libc(), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.soak
def test_a_thousand_steps_keep_no_memory_object_or_file(transport):
    for heap_bytes, objects, files in sw.testing.run(growth, 2, timeout=300):
        # Less than an empty tensor per step. glibc counts its threads' caches as in use, and they fill slowly.
        assert heap_bytes < 150 * STEPS
        assert objects < STEPS // 2
        assert files == 0
