"""The `peer` transport: direct sends and receives on gloo, for CPU ranks on different hosts.

Large tensors go straight from where they are to where they belong. Small ones share one message per peer.
Every call blocks without a way to poll, so it belongs on a thread lane.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.transport.base import Reduction, Tile, Transport, add_up, packed
from shardwise.transport.packing import SMALL_PIECE_BYTES, Packed, Part, rounds

WINDOW_BYTES = 16 * 2**20


class PeerTransport(Transport):
    def __init__(self, group: dist.ProcessGroup, members: Sequence[int], window_bytes: int = WINDOW_BYTES) -> None:
        """`members` are the positions in `group` of this transport's ranks."""
        super().__init__(members.index(group.rank()), len(members))
        self._group = group
        self._members = members
        self._window = window_bytes
        # Each rank starts with another peer, so that no link is everybody's first.
        self._others = [(self.rank + step) % self.size for step in range(1, self.size)]

    def gather(self, tiles: Sequence[Tile]) -> None:
        large = [tile for tile in tiles if tile.mine.nbytes > SMALL_PIECE_BYTES]
        small = [tile for tile in tiles if tile.mine.nbytes <= SMALL_PIECE_BYTES]
        with packed(small, self.rank, self.gather_scratch.take) as packs:
            self._swap([(rank, tile.mine, tile.rows[rank]) for tile in large + packs for rank in self._others])

    def reduce(self, reductions: Sequence[Reduction]) -> None:
        parts = []
        for reduction in reductions:
            width = reduction.dtype.itemsize
            limit = max(self._window // self.size // width, 1)
            for part in reduction.packing.parts(SMALL_PIECE_BYTES // width, limit):
                parts.append(((reduction, part), self.size * part.length * width))
        for window in rounds(parts, self._window):
            self._reduce_window(window)

    def _reduce_window(self, window: list[tuple[Reduction, Part]]) -> None:
        messages = _merge_packed(window)
        lengths = [sum(part.length for _, part in message) for message in messages]
        flats = self.scratch.take(
            *((2 * self.size * length, message[0][0].dtype) for message, length in zip(messages, lengths, strict=True))
        )
        swaps, sums = [], []
        for message, flat in zip(messages, flats, strict=True):
            staged, received = flat.view(2, self.size, -1)
            outgoing = self._outgoing(message, staged)
            swaps += [(rank, outgoing[rank], received[rank]) for rank in self._others]
            sums.append((message, [outgoing[self.rank], *(received[rank] for rank in self._others)]))
        self._swap(swaps)
        for message, terms in sums:
            column = 0
            for reduction, part in message:
                out = reduction.out[part.start : part.start + part.length]
                stretch = [term[column : column + part.length] for term in terms]
                add_up(out, stretch, reduction.scale, reduction.accumulate)
                column += part.length

    def _outgoing(self, message: list[tuple[Reduction, Part]], staged: Tensor) -> list[Tensor]:
        """What each rank gets of the message: a view of the source where there is one, or else a staged copy."""
        outgoing = list(staged)
        column = 0
        for reduction, part in message:
            if isinstance(part, Packed):
                part.stage(reduction.sources, staged[:, column : column + part.length])
                column += part.length
                continue
            for rank in range(self.size):
                view = part.view(reduction.sources, rank)
                if view is not None and view.dtype == reduction.dtype:
                    outgoing[rank] = view
                else:
                    part.stage_row(reduction.sources, rank, outgoing[rank])
        return outgoing

    def _swap(self, swaps: list[tuple[int, Tensor, Tensor]]) -> None:
        """For each (rank, outgoing, incoming), send one and receive the other."""
        works = [self._group.recv([incoming], self._members[rank], 1) for rank, _, incoming in swaps]
        works += [self._group.send([outgoing], self._members[rank], 1) for rank, outgoing, _ in swaps]
        self.network_bytes += sum(outgoing.nbytes for _, outgoing, _ in swaps)
        for work in works:
            work.wait()


def _merge_packed(window: list[tuple[Reduction, Part]]) -> list[list[tuple[Reduction, Part]]]:
    """One message for each span, and one for all packed parts of a dtype."""
    messages = [[item] for item in window if not isinstance(item[1], Packed)]
    packed: dict[torch.dtype, list[tuple[Reduction, Part]]] = {}
    for reduction, part in window:
        if isinstance(part, Packed):
            packed.setdefault(reduction.dtype, []).append((reduction, part))
    return messages + list(packed.values())
