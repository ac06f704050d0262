"""A model that is called within another's pass, without being a part of it. All ranks prepare it together."""

from collections.abc import Callable

from shardwise.coordinator.plan import Facts
from shardwise.engine.crew import Crew
from shardwise.engine.opening import agree_and_bind, label, prepare, tree_note
from shardwise.engine.unit import Unit, all_units


class Joining:
    def __init__(self, survey: Callable[[Unit], None]) -> None:
        self._survey = survey

    def facts(self, crew: Crew, mark: int) -> Facts | None:
        return None if self._find(crew, mark) is None else Facts(mark, 0)

    def name(self, crew: Crew, mark: int) -> str:
        unit = self._find(crew, mark)
        return "no such model" if unit is None else unit.name

    def join(self, crew: Crew, mark: int) -> None:
        unit = self._find(crew, mark)
        assert unit is not None and crew.current is not None
        # A gather that the plan began early may be reading the shards.
        crew.drain()
        try:
            self._survey(unit)
            bundles = unit.by_crew[crew]
            prepare(crew, [bundle for bundle in bundles if bundle not in crew.prepared])
        except Exception as error:
            crew.current.fail_at_meeting(f"raised {error!r} in the forward of {unit.name}.")
            raise
        agree_and_bind(crew, unit, bundles, crew.current.meet(tree_note(crew, unit, bundles), about=", under way"))
        crew.prepared.update(bundles)

    def _find(self, crew: Crew, mark: int) -> Unit | None:
        units = sorted((unit for unit in all_units if crew in unit.by_crew), key=lambda unit: unit.serial)
        return next((unit for unit in units if label(unit, crew) == mark), None)
