"""What the tensor classes in this folder report to, and how a tensor finds it."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.distributed.tensor import DTensor

# The key, in a tensor's `__dict__`, of a weak reference to its owner.
LINK = "_shardwise_param"
# The key of what errors call a tensor that has no owner, such as a cast of a parameter.
LABEL = "_shardwise_label"
# The key of what watches the whole tensor that was last assigned to `.data`.
SOURCE = "_shardwise_source"
# What to call before `.grad` is read or set. It is empty, and so costs nothing, unless a backward has not ended.
before_grad_access: list[Callable[[], None]] = []


class Gradient(Protocol):
    """A parameter's gradient, as far as it is not reduced yet. `weights/gradient.py` explains each method."""

    def is_sync_off(self) -> bool: ...

    def add_own(self, term: Tensor) -> None: ...

    def add_in_backward(self, term: Tensor) -> None: ...

    def set_in_backward(self, unsharded: Tensor, gradient: Tensor | None) -> None: ...

    def expect(self) -> None: ...

    def before_autograd_grad(self) -> None: ...

    def read(self) -> Tensor | None: ...

    def assign(self, gradient: Tensor | None) -> None: ...

    def follow(self) -> None: ...

    def zero(self) -> None: ...

    def reduce_for_reading(self) -> None: ...


class Owner(Protocol):
    """The `Param` that a parameter, a view of one, or an unreduced gradient belongs to."""

    name: str
    sharded: DTensor
    unsharded: Tensor | None

    def is_tied(self) -> bool: ...

    @property
    def gradient(self) -> Gradient: ...

    def at_rest(self, local: Tensor) -> Tensor:
        """The same values, in the kind of memory that the shard lies in."""

    def note_write(self) -> None:
        """The shard is about to be written."""

    def note_touch(self) -> None:
        """Someone has got hold of the shard's memory, and could write to it unseen."""

    def note_alias(self, alias: Tensor) -> None:
        """Someone has got a tensor over the unsharded weight whose edits move no version counter but its own."""

    def set_requires_grad(self, requires_grad: bool) -> None: ...


def owner_of(tensor: Any) -> Owner | None:
    link = getattr(tensor, "__dict__", {}).get(LINK)
    return None if link is None else link()


def name_of(tensor: Tensor) -> str:
    owner = owner_of(tensor)
    return owner.name if owner is not None else str(vars(tensor).get(LABEL, "a sharded tensor"))
