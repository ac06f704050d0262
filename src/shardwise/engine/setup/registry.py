"""What this process has sharded. Nothing here keeps a model alive."""

import itertools
import weakref
from typing import Any

from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch import get_local
from shardwise.engine.weights.group import ParamGroup
from shardwise.engine.weights.param import Param, param_of
from shardwise.engine.weights.unit import Unit


class Registry:
    def __init__(self) -> None:
        # Changes whenever a module in a unit gets a new parameter or submodule.
        self.edition = 0
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._serials = itertools.count(1)
        self._groups: weakref.WeakKeyDictionary[Param, weakref.ref[ParamGroup]] = weakref.WeakKeyDictionary()
        # From a parameter as it was before sharding, to its `Param`. It is how a later unit recognises a tied weight.
        self._originals: Any = WeakIdKeyDictionary()

    def add(self, unit: Unit) -> int:
        """Returns the unit's serial number."""
        serial = next(self._serials)
        self._units[serial] = unit
        self._groups.update({param: weakref.ref(group) for group in unit.own for param in group.params})
        return serial

    def outdate_scans(self) -> None:
        self.edition += 1

    def units(self) -> list[Unit]:
        """Those whose modules are alive, the oldest first."""
        return [unit for unit in self._units.values() if unit.modules]

    def unit(self, serial: int) -> Unit | None:
        return self._units.get(serial)

    def group_of(self, param: Param) -> ParamGroup | None:
        link = self._groups.get(param)
        return None if link is None else link()

    def holds_a_shard(self, storage: UntypedStorage) -> bool:
        shards = (get_local(param.sharded) for param in self._groups)
        return any(type(each) is Tensor and each.untyped_storage() is storage for each in shards)

    def note_original(self, original: Tensor, param: Param) -> None:
        self._originals[original] = weakref.ref(param)

    def param_holding(self, tensor: Tensor) -> Param | None:
        """For either form of a parameter, and for the parameter that it was made from."""
        param = param_of(tensor)
        if param is not None and (tensor is param.sharded or tensor is param.unsharded):
            return param
        link = self._originals.get(tensor)
        return None if link is None else link()
