"""The class that a module has while it is sharded: `FSDP<Name>` or `Replicate<Name>`."""

import types
from typing import Any

from torch import nn

_classes: dict[tuple[type, type], type] = {}


def sharded_class(original: type[nn.Module], mixin: type) -> Any:
    """Assigning `__class__` needs the same memory layout, which Python takes from the first base that has one.

    With the mixin first, that fails for some classes with several bases. So the original class is the first base,
    and the mixin's methods are copied in to keep their precedence.
    """
    if (original, mixin) not in _classes:
        namespace: dict[str, Any] = {
            "_original_class": original,
            "_orig_cls_mro_index": 1,
            "__module__": original.__module__,
        }
        for ours in reversed([each for each in mixin.__mro__ if each.__module__.startswith("shardwise.")]):
            namespace.update({name: value for name, value in vars(ours).items() if _is_method(value)})
        name = ("Replicate" if mixin.__name__.startswith("Replicate") else "FSDP") + original.__name__
        _classes[original, mixin] = types.new_class(
            name, (original, mixin), exec_body=lambda body: body.update(namespace)
        )
    return _classes[original, mixin]


def _is_method(value: Any) -> bool:
    return isinstance(value, (types.FunctionType, staticmethod))


def original_class(module: Any) -> Any:
    return module._original_class
