"""A stand-in for CUDA's streams that runs on the CPU and fails on any access to memory that is not ordered.

Every stream, and the host, has a vector clock. Events copy a clock and waits merge one. Two accesses to the same
bytes, one of them a write, must be ordered by the clocks, though the CPU in fact ran them one after the other.
CUDA's allocator hands freed memory straight back to the stream that allocated it, so a free counts as a write there.
"""

import contextlib
import weakref
from collections import Counter
from typing import NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Event(NamedTuple):
    stream: str
    clock: Counter


class Access(NamedTuple):
    start: int
    end: int
    writes: bool
    stream: str
    time: int
    storage: weakref.ref
    operator: str


def extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class CheckedStreams(TorchDispatchMode):
    def __init__(self, leave_out=None):
        """`leave_out` is one (waiting stream, awaited stream) whose waits are dropped."""
        super().__init__()
        self.races = []
        self.transfers = []
        self.host_reads = 0
        self.host_memory = []
        self._leave_out = leave_out
        self._current = "compute"
        self._clocks = {"compute": Counter(), "host": Counter()}
        self._accesses = []
        self._storages = weakref.WeakSet()
        self._freed = []

    def new_stream(self):
        name = ("gather", "reduce")[len(self._clocks) % 2]
        name += "'" * sum(each.startswith(name) for each in self._clocks)
        self._clocks[name] = Counter()
        return name

    @contextlib.contextmanager
    def on(self, stream):
        outer, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = outer

    def record(self):
        return Event(self._current, self._clocks[self._current].copy())

    def wait(self, event):
        self._merge(self._current, event)

    def block_host(self, event):
        self._merge("host", event)

    def _merge(self, waiter, event):
        if (waiter, event.stream) != self._leave_out:
            self._clocks[waiter] |= event.clock

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view or func.name().startswith(("aten::set_", "profiler::")):
            return result
        self.host_reads += func is torch.ops.aten._local_scalar_dense.default
        values = {**dict(zip((each.name for each in func._schema.arguments), args, strict=False)), **kwargs}
        is_transfer = func.namespace == "c10d"
        touched = []
        for position, argument in enumerate(func._schema.arguments):
            writes = position == 0 if is_transfer else bool(argument.alias_info and argument.alias_info.is_write)
            touched += [(each, writes) for each in tree_leaves(values.get(argument.name)) if _has_bytes(each)]
        if is_transfer:
            self.transfers.append((func.name(), [extent(each) for each, _ in touched]))
        known = {each.untyped_storage().data_ptr() for each, _ in touched}
        made = [
            each for each in tree_leaves(result) if _has_bytes(each) and each.untyped_storage().data_ptr() not in known
        ]
        self._check_frees()
        for each in made + [tensor for tensor, _ in touched]:
            self._watch(each.untyped_storage())
        if "empty" not in func.name():
            self._access(func.name(), touched + [(each, True) for each in made])
        return result

    def _watch(self, storage):
        """Memory belongs to the stream that is first seen with it: gloo, for one, allocates out of sight."""
        if storage not in self._storages:
            self._storages.add(storage)
            weakref.finalize(storage, self._note_free, weakref.ref(storage), self._current).atexit = False

    def _note_free(self, key, stream):
        # The garbage collector may call this in the middle of an access, so it only takes a note.
        self._freed.append((key, stream, self._clocks[stream] | self._clocks["host"]))

    def _check_frees(self):
        while self._freed:
            key, stream, clock = self._freed.pop()
            for other in [each for each in self._accesses if each.storage is key]:
                if clock[other.stream] < other.time:
                    self.races.append(f"a free on {stream} is not ordered after {other.operator} on {other.stream}")
            self._accesses = [each for each in self._accesses if each.storage is not key]

    def _access(self, operator, touched):
        spans = [(*extent(tensor), writes, weakref.ref(tensor.untyped_storage())) for tensor, writes in touched]
        on_host = any(low <= span[0] < high for span in spans for low, high in map(extent, self.host_memory))
        stream = "host" if on_host and self._current == "compute" else self._current
        clock = self._clocks[stream]
        # What the host has done or seen comes before anything that it queues later.
        clock |= self._clocks["host"]
        clock[stream] += 1
        for start, end, writes, storage in spans:
            overlapping = [each for each in self._accesses if each.start < end and start < each.end]
            for other in overlapping:
                if (writes or other.writes) and clock[other.stream] < other.time:
                    self.races.append(f"{operator} on {stream} is not ordered after {other.operator} on {other.stream}")
                if (
                    start <= other.start
                    and other.end <= end
                    and (writes or (other.stream == stream and not other.writes))
                ):
                    self._accesses.remove(other)
            self._accesses.append(Access(start, end, writes, stream, clock[stream], storage, operator))


def _has_bytes(value):
    return (
        isinstance(value, torch.Tensor)
        and not isinstance(value, (DTensor, FakeTensor))
        and value.numel() > 0
        and not value.is_meta
    )
