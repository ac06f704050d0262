"""The `shared` transport, for CPU ranks of one host.

Data moves in rounds. In a round every rank fills its own staging area, all meet at a barrier, and each reads what
the others staged for it. Two sets of areas alternate, so a fast rank can fill the next while a slow one still reads
this one. The reading half of a reduce's last round is put off until the next call: by then the peers have
usually arrived, and nobody waits.
"""

from collections.abc import Sequence

from torch import Tensor

from shardwise.transport.base import Reduction, Tile, Transport, add_up
from shardwise.transport.board import Board
from shardwise.transport.memory import ALIGNMENT, aligned, carve
from shardwise.transport.packing import SMALL_PIECE_BYTES, Packed, Part, rounds

# Larger areas leave the cache before they are read; smaller ones make ranks wait for each other more often.
STAGING_BYTES = 4 * 2**20
# A part is summed in several sweeps, so it should fit the cache.
PART_BYTES = 2**20


class SharedTransport(Transport):
    def __init__(self, board: Board, staging_bytes: int = STAGING_BYTES) -> None:
        super().__init__(board.rank, board.size)
        self._board = board
        self._capacity = staging_bytes
        self._part_bytes = min(PART_BYTES, max(staging_bytes // self.size // ALIGNMENT, 1) * ALIGNMENT)
        memory, _ = board.allocate(2 * self.size * staging_bytes)
        self._areas = [list(areas) for areas in memory.view(2, self.size, staging_bytes)]
        self._turn = 0
        self._others = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._unread: list[tuple[Tensor, list[Tensor], float, bool]] | None = None

    def allocate(self, nbytes: int) -> tuple[Tensor, Tensor]:
        """Memory that all ranks see, mapped for writing and copy-on-write. What lies there needs no gather."""
        self.flush()
        return self._board.allocate(nbytes)

    def gather(self, tiles: Sequence[Tile]) -> None:
        stretches = []
        for tile in tiles:
            step = self._capacity // tile.rows.element_size()
            for start in range(0, tile.rows.shape[1], step):
                rows = tile.rows[:, start : start + step]
                stretches.append((rows, aligned(rows.shape[1] * rows.element_size())))
        for batch in rounds(stretches, self._capacity):
            areas, offset, reads = self._next_areas(), 0, []
            for rows in batch:
                staged = [carve(area, offset, rows.shape[1], rows.dtype) for area in areas]
                staged[self.rank].copy_(rows[self.rank])
                reads += [(rows[rank], staged[rank]) for rank in self._others]
                offset += aligned(staged[0].nbytes)
            self._board.arrive()
            self._board.wait()
            for row, source in reads:
                row.copy_(source)

    def reduce(self, reductions: Sequence[Reduction]) -> None:
        parts = []
        for reduction in reductions:
            width = reduction.dtype.itemsize
            for part in reduction.packing.parts(SMALL_PIECE_BYTES // width, self._part_bytes // width):
                nbytes = aligned(self.size * part.length * width)
                parts.append(((reduction, part, nbytes), nbytes))
        for batch in rounds(parts, self._capacity):
            areas, offset, sums = self._next_areas(), 0, []
            for reduction, part, nbytes in batch:
                out = reduction.out[part.start : part.start + part.length]
                sums.append((out, self._stage(reduction, part, areas, offset), reduction.scale, reduction.accumulate))
                offset += nbytes
            self._board.arrive()
            self._unread = sums

    def _stage(self, reduction: Reduction, part: Part, areas: list[Tensor], offset: int) -> list[Tensor]:
        """Stage one part, and return the terms of this rank's sum: its own first."""
        length, dtype, sources = part.length, reduction.dtype, reduction.sources
        rows = carve(areas[self.rank], offset, self.size * length, dtype).view(self.size, length)
        if isinstance(part, Packed) or (view := part.view(sources, self.rank)) is None:
            part.stage(sources, rows)
            own = rows[self.rank]
        else:
            own = view
            for rank in self._others:
                part.stage_row(sources, rank, rows[rank])
        mine = offset + self.rank * length * dtype.itemsize
        return [own, *(carve(areas[rank], mine, length, dtype) for rank in self._others)]

    def _next_areas(self) -> list[Tensor]:
        self.flush()
        self._turn = 1 - self._turn
        return self._areas[self._turn]

    def flush(self) -> None:
        sums, self._unread = self._unread, None
        if sums is not None:
            self._board.wait()
            for out, terms, scale, accumulate in sums:
                add_up(out, terms, scale, accumulate)
