"""A model's parameters and buffers on their way into the shards."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise._torch import is_wrapper_subclass
from shardwise.checkpoint.exports.heap import trim_heap
from shardwise.checkpoint.format.arrays import Reader
from shardwise.checkpoint.state.boxes import Box, as_bytes, box_of, local
from shardwise.checkpoint.state.subclasses import dequantised, with_inner_tensors
from shardwise.fsdp import empty_in, mark_replaced
from shardwise.wrap.options import Options, device_of


@dataclass(frozen=True)
class Sources:
    """Where a model's meta tensors get their values. Those that have no reader are initialised."""

    readers: dict[Tensor, Reader] = field(default_factory=dict)
    computed: list[str] = field(default_factory=list)  # the weights whose readers all ranks must call together
    new: set[Tensor] = field(default_factory=set)  # Their readers give only first values, which `init_fn` may change.
    # For buffers that were cast before they had values. Each cast would have rounded those.
    earlier_dtypes: dict[Tensor, tuple[torch.dtype, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class QuantisedReader:
    """The reader of a weight that is quantised already, and must not be quantised a second time."""

    whole: Callable[[], Tensor]

    def __call__(self, target: Tensor, box: Box) -> None:
        target.copy_(box.of(dequantised(self.whole())))


@dataclass(eq=False)
class Weight:
    """One parameter or buffer, with every place where the model refers to it."""

    name: str
    original: Tensor
    is_parameter: bool
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    reader: Reader | None = None
    is_new: bool = False  # See `Sources.new`.
    piece: Tensor | None = None  # this rank's part of the values, until the shard exists
    waits_on_first_rank: bool = False  # A quantised weight has no piece, and is sent only when its unit is made.

    @property
    def is_quantised(self) -> bool:
        return self.is_parameter and is_wrapper_subclass(local(self.original))

    @property
    def has_values(self) -> bool:
        return self.piece is not None or self.reader is not None or self.waits_on_first_rank

    def held(self, place: tuple[nn.Module, str]) -> Tensor | None:
        return self._table(place[0]).get(place[1])

    def put(self, tensor: Tensor, places: list[tuple[nn.Module, str]] | None = None) -> None:
        for module, name in places or self.places:
            self._table(module)[name] = tensor

    def _table(self, module: nn.Module) -> dict[str, Tensor | None]:
        return module._parameters if self.is_parameter else module._buffers  # type: ignore[return-value]


def collect(model: nn.Module) -> list[Weight]:
    weights: dict[int, Weight] = {}
    for prefix, module in model.named_modules():
        for is_parameter, table in ((True, module._parameters), (False, module._buffers)):
            for name, tensor in table.items():
                if tensor is not None:
                    weight = Weight(f"{prefix}.{name}".lstrip("."), tensor, is_parameter)
                    weights.setdefault(id(tensor), weight).places.append((module, name))
    return list(weights.values())


@dataclass(frozen=True)
class Pieces:
    """Cuts each rank's piece out of whole tensors, as the engine will, and puts them together again."""

    mesh: DeviceMesh
    is_sharded: bool
    shard_optimizer: bool
    folder: str | None

    @classmethod
    def of(cls, options: Options, mesh: DeviceMesh) -> "Pieces":
        return cls(mesh, options.strategy != "no_shard", options.shard_optimizer, options.folder)

    def _empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """All pieces may exist at once, so they lie in files if the shards will."""
        if self.folder is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return empty_in(self.folder, shape, dtype)

    def keep(self, weight: Weight, whole: Tensor) -> None:
        part = self._part(weight, whole)
        if weight.piece is None:
            weight.piece = self._empty(part.shape, part.dtype)
        weight.piece.copy_(part)

    def take_from_first_rank(self, weight: Weight) -> None:
        """All ranks of the mesh call this. Under tensor parallelism the whole is this rank's local tensor."""
        mine = local(weight.original)
        if weight.is_quantised:
            weight.waits_on_first_rank = True
            return
        if mine.layout != torch.strided:
            weight.piece = mine  # A sparse buffer has no flat bytes to send.
            return
        self.keep(weight, self.first_ranks(mine))
        trim_heap(mine.nbytes)

    def quantised_whole(self, weight: Weight) -> Tensor:
        """A quantised weight with its values, for the engine to cut. All ranks of the mesh call this."""
        original = local(weight.original)
        if weight.waits_on_first_rank:
            return with_inner_tensors(original, self.first_ranks)
        if isinstance(weight.reader, QuantisedReader) and weight.piece is None:
            return weight.reader.whole()
        # Parts that are quantised apart do not make up one tensor: NF4 has one mean for all its scales.
        values = torch.empty(original.shape, dtype=original.dtype, device="cpu")
        self.assemble(weight, values)
        whole = with_inner_tensors(original, lambda part: torch.empty(part.shape, dtype=part.dtype, device="cpu"))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # Some classes round at random, and all ranks must round alike.
            whole.copy_(values)
        return whole

    def new_piece(self, weight: Weight) -> tuple[int, Tensor]:
        """Give the weight a piece with no values yet. Return the number of its first element, and a flat view of it."""
        part = self._part(weight, torch.empty(weight.original.shape, device="meta"))
        weight.piece = self._empty(part.shape, weight.original.dtype)
        return int(part.storage_offset()), weight.piece.view(-1)

    def at_rest(self, piece: Tensor, shard: Tensor) -> Tensor:
        """The part of a piece that the shard holds: all, unless `shard_optimizer` cuts it again over the replicas."""
        return piece if piece.shape == shard.shape else self._chunk(piece, 0)

    @property
    def is_first_rank(self) -> bool:
        return not any(self.mesh.get_coordinate() or ())

    def first_ranks(self, mine: Tensor) -> Tensor:
        """The first rank's tensor, on this rank's device. All ranks of the mesh call this."""
        device = device_of(self.mesh)
        if not self.is_first_rank:
            whole = torch.empty(mine.shape, dtype=mine.dtype, device=device)
        else:
            whole = mine.to(device).resolve_conj().contiguous()
        for group in self._groups(whole):
            dist.broadcast(as_bytes(whole), group=group, group_src=0)
        return whole

    def assemble(self, weight: Weight, whole: Tensor) -> None:
        """Fill `whole` from all ranks' pieces. All ranks of the mesh call this."""
        if weight.waits_on_first_rank:
            whole.copy_(dequantised(self.quantised_whole(weight)))
            return
        if weight.piece is None:
            assert weight.reader is not None
            return weight.reader(whole, Box.whole(whole.shape))
        as_bytes(whole).zero_()
        self._part(weight, whole).copy_(weight.piece)
        if self._is_cut(weight, whole) and self.mesh.size(self.mesh.ndim - 1) > 1:
            # Each byte is zero on all ranks but one, so the sum is exact whatever the dtype.
            summed = as_bytes(whole).to(device_of(self.mesh))
            dist.all_reduce(summed, group=self.mesh.get_group(self.mesh.ndim - 1))
            as_bytes(whole).copy_(summed)

    def _is_cut(self, weight: Weight, whole: Tensor) -> bool:
        # The engine does not cut a tensor subclass over replicas.
        over_replicas = self.shard_optimizer and not hasattr(
            local(weight.original, unwrap=False), "fsdp_pre_all_gather"
        )
        return (self.is_sharded or over_replicas) and weight.is_parameter and whole.ndim > 0 and whole.numel() > 0

    def _part(self, weight: Weight, whole: Tensor) -> Tensor:
        if not self._is_cut(weight, whole):
            return whole
        return self._chunk(whole, self.mesh.ndim - 1)

    def _chunk(self, whole: Tensor, axis: int) -> Tensor:
        rows, index = -(-len(whole) // self.mesh.size(axis)), self.mesh.get_local_rank(axis)
        return whole[index * rows : (index + 1) * rows]

    def _groups(self, whole: Tensor) -> list[dist.ProcessGroup]:
        axes = [axis for axis in range(self.mesh.ndim) if self.mesh.size(axis) > 1 and whole.numel()]
        return [self.mesh.get_group(axis) for axis in axes]


def prepare_parameter(weight: Weight, dtype: torch.dtype, pieces: Pieces) -> None:
    """Make the parameter one that the engine can shard into real memory of `dtype`.

    Its values come later, unless it is quantised. Then it also keeps its own dtype.
    """
    old = weight.original
    if weight.is_quantised:
        _replace(weight, pieces.quantised_whole(weight))
        weight.piece = weight.reader = None
    elif is_wrapper_subclass(old) and not isinstance(old, DTensor):
        if old.is_meta or old.dtype != dtype:
            blank = torch.empty(old.shape, dtype=dtype, device="cpu")
            _replace(weight, with_inner_tensors(old.detach(), lambda _: blank))
    elif not old.is_meta and not isinstance(old, DTensor):
        if old.dtype != dtype:
            old.grad, old.data = None, old.data.to(dtype)  # The same object, which keeps its hooks.
    elif old.is_meta or old.dtype != dtype:
        blank = torch.zeros((), dtype=dtype, device="cpu").expand(old.shape)  # It takes no memory.
        _replace(weight, blank if old.is_meta else old.detach().to(dtype))


def _replace(weight: Weight, data: Tensor) -> None:
    new = nn.Parameter(data, weight.original.requires_grad)
    vars(new).update(vars(weight.original) | vars(new))  # A subclass keeps its inner tensors among its attributes.
    weight.put(new)


def fill_shard(weight: Weight, unit: set[nn.Module], pieces: Pieces) -> None:
    """Give a parameter its values, now that the modules in `unit` hold it as a shard."""
    shard = weight.held(next(place for place in weight.places if place[0] in unit))
    assert shard is not None
    if weight.piece is None and weight.reader is not None:
        weight.reader(local(shard), box_of(shard))
    elif weight.piece is not None and weight.piece.numel():
        local(shard).copy_(pieces.at_rest(weight.piece, local(shard)))
    mark_replaced(weight.original, shard)  # So that an optimizer that was built too early raises.
    weight.original, weight.piece, weight.reader = shard, None, None
    trim_heap(shard.nbytes)


def fill_buffer(weight: Weight, device: torch.device) -> None:
    buffer = weight.original
    if isinstance(buffer, DTensor) or buffer.layout != torch.strided:
        return weight.put(buffer.to(device))  # Each rank keeps its own values of such a buffer.
    # A new tensor, since the old one may be a broadcast view, or shared with another model.
    buffer = torch.empty(buffer.shape, dtype=buffer.dtype, device=device)
    if weight.piece is not None:
        buffer.copy_(weight.piece)
    elif weight.reader is not None:
        weight.reader(buffer, Box.whole(buffer.shape))
    weight.put(buffer.requires_grad_(weight.original.requires_grad))
