"""Recipes: how to compute the values that a tensor on the meta device would have on the CPU.

A recipe gives whole storages, not tensors. So a write through a view or through `.data` needs no rule of its own.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from shardwise._torch import tree_leaves
from shardwise._torch.operators import tree_map_only
from shardwise.checkpoint.format.arrays import Reader
from shardwise.checkpoint.state.boxes import Box


class Layout(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage_bytes: int
    is_conj: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        place = int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), *place, tensor.is_conj())

    def over(self, storage: UntypedStorage) -> Tensor:
        empty: Any = torch.empty(0, dtype=self.dtype, device="cpu")
        tensor: Tensor = empty.set_(storage, self.offset, self.shape, self.stride)
        return tensor.conj() if self.is_conj else tensor

    def zeros(self) -> Tensor:
        return self.over(torch.zeros(self.storage_bytes, dtype=torch.uint8, device="cpu").untyped_storage())


@dataclass(frozen=True, eq=False)
class Stored:
    """A weight in the pretrained files."""

    reader: Reader
    layout: Layout

    def load(self) -> UntypedStorage:
        tensor = self.layout.zeros()
        self.reader(tensor, Box.whole(self.layout.shape))
        return tensor.untyped_storage()


@dataclass(frozen=True, eq=False)
class Unset:
    """Memory with no values: a weight that the files lack, by its name, or else the result of `torch.empty`."""

    name: str | None
    layout: Layout
    earlier_dtypes: tuple[torch.dtype, ...] = ()  # those that it was cast from

    def load(self) -> UntypedStorage:
        return self.layout.zeros().untyped_storage()


@dataclass(frozen=True)
class Values:
    """A tensor's values at one moment: a part of one of the storages that a recipe gives."""

    recipe: "Stored | Unset | Call"
    index: int
    layout: Layout

    @property
    def lacks(self) -> str | None:
        """The name of a weight that is needed to compute these values, and has none yet."""
        if isinstance(self.recipe, Call):
            return self.recipe.lacks
        return self.recipe.name if isinstance(self.recipe, Unset) else None

    @property
    def is_new(self) -> bool:
        """Whether these are first values, such as a constructor draws: nothing was loaded or copied into them."""
        return self.recipe.is_new if isinstance(self.recipe, Call) else isinstance(self.recipe, Unset)


@dataclass(eq=False)
class Call:
    """A call of an operator. It gives the storages that it writes, and then those that it makes."""

    operator: Any
    arguments: tuple[Any, dict[str, Any]]  # with `Values` for meta tensors, and CPU copies of the others
    written: list[Values]
    made: dict[int, Layout]  # by position among the results
    random_state: Tensor | None
    number: int = field(default_factory=itertools.count().__next__)

    def __post_init__(self) -> None:
        self.inputs = [each for each in tree_leaves(self.arguments) if isinstance(each, Values)]
        self.lacks: str | None = next(filter(None, (each.lacks for each in self.inputs)), None)
        self.is_new: bool = self.operator is not torch.ops.aten.copy_.default and all(e.is_new for e in self.inputs)

    def run(self, known: dict[Any, list[UntypedStorage]]) -> list[UntypedStorage]:
        # Other recipes may still need the values from before the write.
        copies = {(each.recipe, each.index): _storage(each, known).clone() for each in self.written}

        def as_tensor(values: Values) -> Tensor:
            key = values.recipe, values.index
            return values.layout.over(copies[key] if key in copies else _storage(values, known))

        args, kwargs = tree_map_only(Values, as_tensor, self.arguments)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            if self.random_state is not None:
                torch.set_rng_state(self.random_state)
            results = tree_leaves(self.operator(*args, **kwargs))
            made = [_laid_out(results[position], layout) for position, layout in self.made.items()]
        return [*(copies[each.recipe, each.index] for each in self.written), *made]


def compute(wanted: Sequence[Values]) -> list[Tensor]:
    """Whole CPU tensors. Each result on the way is dropped after its last use."""
    uses: Counter[Any] = Counter()
    waiting = list(wanted)
    while waiting:
        recipe = waiting.pop().recipe
        uses[recipe] += 1
        if uses[recipe] == 1 and isinstance(recipe, Call):
            waiting += recipe.inputs
    known: dict[Any, list[UntypedStorage]] = {}
    for call in sorted((recipe for recipe in uses if isinstance(recipe, Call)), key=lambda call: call.number):
        known[call] = call.run(known)
        for each in call.inputs:
            uses[each.recipe] -= 1
            if not uses[each.recipe]:
                del known[each.recipe]
    return [each.layout.over(_storage(each, known)) for each in wanted]


def _storage(values: Values, known: dict[Any, list[UntypedStorage]]) -> UntypedStorage:
    if values.recipe not in known:
        assert not isinstance(values.recipe, Call)
        known[values.recipe] = [values.recipe.load()]
    return known[values.recipe][values.index]


def _laid_out(result: Tensor, layout: Layout) -> UntypedStorage:
    """A kernel for the CPU may choose other strides than the one for the meta device, on which the views were taken."""
    return (result if Layout.of(result) == layout else layout.zeros().copy_(result)).untyped_storage()
