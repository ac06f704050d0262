"""The `collective` transport: coalesced c10d collectives, on NCCL or any other backend."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _torch
from shardwise.transport.base import Reduction, Tile, Transport, by_size, packed
from shardwise.transport.parcels import UNLIMITED, Parcel, parcels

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
        large, small = by_size(tiles, DIRECT_BYTES)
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
        for dtype in dict.fromkeys(reduction.dtype for reduction in reductions):
            if alike := [each for each in reductions if each.dtype == dtype and each.packing.length]:
                self._reduce_alike(alike, dtype)

    def _reduce_alike(self, reductions: Sequence[Reduction], dtype: torch.dtype) -> None:
        every = parcels(reductions, DIRECT_BYTES // self.size, UNLIMITED)
        wholes = [None if scales_first(dtype) else parcel.whole() for parcel in every]
        places = [parcel.place() for parcel in every]
        requests = [
            (self.size * each.length, dtype) for each, whole in zip(every, wholes, strict=True) if whole is None
        ]
        requests += [(each.length, dtype) for each, place in zip(every, places, strict=True) if place is None]
        spare = iter(self.scratch.take(*requests))
        inputs = [
            self._staged(parcel, next(spare)) if whole is None else whole
            for parcel, whole in zip(every, wholes, strict=True)
        ]
        totals = [next(spare) if place is None else place for place in places]
        self._wait(_torch.reduce_scatter_many(self._group, list(map(as_real, totals)), list(map(as_real, inputs))))
        for parcel, total in zip(every, totals, strict=True):
            self._land(parcel, total)

    def _staged(self, parcel: Parcel, flat: Tensor) -> Tensor:
        parcel.stage(flat.view(self.size, parcel.length))
        return flat.mul_(parcel.scale) if scales_first(parcel.dtype) else flat

    def _land(self, parcel: Parcel, total: Tensor) -> None:
        self.network_bytes += (self.size - 1) * total.nbytes
        parcel.landing().add_up([total], 1.0 if scales_first(parcel.dtype) else parcel.scale)

    def all_reduce(self, flat: Tensor) -> None:
        self.network_bytes += 2 * (self.size - 1) * flat.nbytes // self.size
        self._wait(self._sum_in_place(as_real(flat)))

    def _sum_in_place(self, flat: Tensor) -> dist.Work | None:
        return self._group.allreduce([flat])


def scales_first(dtype: torch.dtype) -> bool:
    """Half precision can overflow in the sum. Everything else is scaled afterwards, on less data."""
    return dtype == torch.float16


def as_real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
