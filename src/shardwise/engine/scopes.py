"""What is running in this process: a stack of forward calls, and at most one backward.

Passes nest, and only the outermost meets. So the first scope that touches a crew opens its pass, and closes it when
the scope ends. A recomputed forward belongs to the running backward, and a backward within a forward to that forward.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence

from shardwise.coordinator.plan import Kind
from shardwise.engine import opening
from shardwise.engine.bundle import Bundle
from shardwise.engine.crew import Crew
from shardwise.engine.unit import Unit


class Scope:
    def __init__(self) -> None:
        self._crews: list[Crew] = []

    def admit_forward(self, root: Unit, what: str, key: Hashable, only: Sequence[Bundle] | None = None) -> None:
        """Make a tree ready for use, in the passes that are running or in new ones. `only` narrows it to a part."""
        for crew, tree in root.by_crew.items():
            bundles = tree if only is None else [bundle for bundle in only if bundle.crew is crew]
            crew.coordinator.settle()
            if crew.current is not None:
                self._join(crew, root, bundles)
            elif bundles:
                self._open_forward(crew, root, bundles, what, key)

    def _open_forward(self, crew: Crew, root: Unit, bundles: Sequence[Bundle], what: str, key: Hashable) -> None:
        opening.begin_pass(crew, bundles, what, is_backward=False)
        self._crews.append(crew)
        opening.prepare(crew, bundles)
        crew.prepared.update(bundles)
        if opening.needs_no_peer(root, bundles):
            crew.open_late = lambda: opening.open_forward(crew, root, bundles, key)
        else:
            opening.open_forward(crew, root, bundles, key)

    def _join(self, crew: Crew, root: Unit, bundles: Sequence[Bundle]) -> None:
        missing = [bundle for bundle in bundles if bundle not in crew.prepared]
        if missing and all(bundle.route is not None and bundle.is_replica for bundle in missing):
            opening.prepare(crew, missing)
            crew.prepared.update(missing)
        elif missing:
            crew.need(Kind.JOIN, opening.label(root, crew))

    def admit_backward(self, root: Unit, key: Hashable, *, reaches_all_leaves: bool) -> None:
        for crew, bundles in root.by_crew.items():
            crew.coordinator.settle()
            if crew.current is None:
                opening.begin_pass(crew, bundles, "backward", is_backward=True)
                self._crews.append(crew)
                crew.open_late = functools.partial(opening.open_backward, crew, root, bundles, key)
                # A rank that has no gradient of its own must still come, if the others may have one.
                may_reduce = reaches_all_leaves and any(bundle.syncs and bundle.ledger.groups for bundle in bundles)
                if may_reduce or not opening.needs_no_peer(root, bundles):
                    crew.open_now()
            crew.prepared.update(bundle for bundle in bundles if bundle.route is not None)

    def close(self) -> None:
        while self._crews:
            crew = self._crews[0]
            assert crew.current is not None
            if crew.current.is_open:
                crew.publish(crew.current.close(crew.report))
            else:
                crew.drain()
            if crew.is_backward:
                crew.recent_forwards.clear()
            crew.end_pass(failed=False)
            del self._crews[0]

    def abandon(self, failure: str, forget: Sequence[Bundle] = ()) -> None:
        """End this scope's passes after an exception, on the other ranks too. The `forget` lose their gradients."""
        crews, self._crews = self._crews, []
        for crew in crews:

            def clean_up(crew: Crew = crew) -> None:
                for bundle in forget:
                    if bundle.crew is crew:
                        bundle.forget_gradients()
                crew.end_pass(failed=True)

            assert crew.current is not None
            if crew.open_late is not None:
                clean_up()
            else:
                crew.current.abandon(f"{failure} in {crew.coordinator.watch.position()}.", clean_up)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        try:
            yield
            self.close()
        except BaseException as error:
            self.abandon(describe(error))
            raise


def describe(error: BaseException | None) -> str:
    if error is None:
        return "raised an exception (its own log has the traceback)"
    return f"raised {type(error).__name__}({str(error)[:500]!r})"
