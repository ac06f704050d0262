"""The `collective` transport: coalesced c10d collectives, on NCCL or any other backend."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _torch
from shardwise.transport.base import Reduction, Tile, Transport, add_up, packed
from shardwise.transport.packing import Part, Span

# A tensor this large gets a collective of its own, which saves a copy. Smaller ones share one.
DIRECT_BYTES = 2**20


def wait_plainly(work: dist.Work | None) -> None:
    """On an accelerator this orders streams and does not block the host."""
    if work is not None:
        work.wait()


class CollectiveTransport(Transport):
    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        wait: Callable[[dist.Work | None], None] = wait_plainly,
    ) -> None:
        super().__init__(group.rank(), group.size(), device)
        self._group = group
        self._wait = wait
        # Gloo coalesces by copying everything once more.
        self._is_gloo = _torch.backend_name(group, device) == "gloo"

    def gather(self, tiles: Sequence[Tile]) -> None:
        large = [tile for tile in tiles if tile.whole.nbytes >= DIRECT_BYTES]
        small = [tile for tile in tiles if tile.whole.nbytes < DIRECT_BYTES]
        with packed(small, self.rank, self.gather_scratch.take) as packs:
            calls: dict[torch.dtype | int, list[Tile]] = {}
            for tile in large + packs:
                calls.setdefault(id(tile) if self._is_gloo else tile.whole.dtype, []).append(tile)
            for kin in calls.values():
                outputs, inputs = [tile.whole for tile in kin], [tile.mine for tile in kin]
                self.network_bytes += (self.size - 1) * sum(mine.nbytes for mine in inputs)
                # Backends know fewer dtypes than there are.
                if outputs[0].dtype not in (torch.float32, torch.bfloat16, torch.float16):
                    outputs, inputs = ([each.view(torch.uint8) for each in side] for side in (outputs, inputs))
                self._wait(_torch.all_gather_many(self._group, outputs, inputs))

    def reduce(self, reductions: Sequence[Reduction]) -> None:
        for reduction in reductions:
            if reduction.packing.length:
                self._reduce_one(reduction)

    def _reduce_one(self, reduction: Reduction) -> None:
        dtype, packing = reduction.dtype, reduction.packing
        parts = packing.parts(DIRECT_BYTES // self.size // dtype.itemsize, packing.length)
        # Half precision can overflow in the sum, so it is scaled before; everything else after, on less data.
        scale_first = dtype == torch.float16
        direct = [None if scale_first else self._whole_source(reduction, part) for part in parts]
        in_place = reduction.out.dtype == dtype and not reduction.accumulate
        requests = [
            (self.size * part.length * (whole is None), dtype) for part, whole in zip(parts, direct, strict=True)
        ]
        *staging, spare = self.scratch.take(*requests, (0 if in_place else packing.length, dtype))
        total = reduction.out[: packing.length] if in_place else spare
        inputs = []
        for part, whole, flat in zip(parts, direct, staging, strict=True):
            if whole is None:
                part.stage(reduction.sources, flat.view(self.size, part.length))
                if scale_first:
                    flat.mul_(reduction.scale)
            inputs.append(as_real(flat if whole is None else whole))
        outputs = [as_real(total[part.start : part.start + part.length]) for part in parts]
        self.network_bytes += (self.size - 1) * total.nbytes
        self._wait(_torch.reduce_scatter_many(self._group, outputs, inputs))
        out = total if in_place else reduction.out[: packing.length]
        add_up(out, [total], 1.0 if scale_first else reduction.scale, reduction.accumulate)

    def _whole_source(self, reduction: Reduction, part: Part) -> Tensor | None:
        source = reduction.sources[part.index] if isinstance(part, Span) else None
        if source is None or source.dtype != reduction.dtype or source.numel() != self.size * part.length:
            return None
        return source.view(-1)

    def all_reduce(self, flat: Tensor) -> None:
        self.network_bytes += 2 * (self.size - 1) * flat.nbytes // self.size
        self._wait(self._group.allreduce([as_real(flat)]))


def as_real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
