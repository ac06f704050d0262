import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.buffer import Layout

shapes_and_dims = st.lists(st.integers(0, 9), min_size=1, max_size=3).flatmap(
    lambda shape: st.tuples(st.just(tuple(shape)), st.integers(0, len(shape) - 1))
)


def test_offsets_of_uneven_and_empty_shards():
    layout = Layout(((5, 2), (1,), (2, 3)), (0, 0, 1), ranks=2, alignment=8)
    assert layout.pieces == (6, 1, 4)
    assert layout.shard_offsets == (0, 6, 7)
    assert layout.tile_offsets == (0, 16, 24)
    assert layout.tensor_offsets == (0, 16, 32)
    assert layout.full_length == 40
    assert [layout.shard_shape(index, 1) for index in range(3)] == [(2, 2), (0,), (2, 1)]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(shapes_and_dims, min_size=1, max_size=4), st.integers(1, 5))
def test_shards_are_those_of_torch_chunk_and_tiles_are_aligned(tensors, ranks):
    layout = Layout(*zip(*tensors, strict=True), ranks, alignment=4)
    assert all(offset % 4 == 0 for offset in layout.tensor_offsets)
    for index, (shape, dim) in enumerate(tensors):
        chunks = [chunk.tolist() for chunk in torch.arange(shape[dim]).chunk(ranks)]
        assert [list(layout.shard_range(index, rank)) for rank in range(ranks)] == chunks + [[]] * (ranks - len(chunks))
