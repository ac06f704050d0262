"""The `ranks` fixture and the markers that every bucket shares."""

import sys

import pytest

from shardwise.testing import requires_gpus
from shardwise.testing._call import Call
from shardwise.testing._pool import RankPool, preload

CALL_SECONDS = 120

# Each takes seconds to import. If the collected tests use one, the fork server imports it once for all ranks.
SLOW_IMPORTS = [
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "peft",
    "diffusers.models.modeling_utils",
    "lightning.fabric",
]


def pytest_configure(config):
    config.addinivalue_line("markers", "soak: too long for `make test`; run by `make soak`, or with `-m soak`")
    config.addinivalue_line("markers", "gpu(count=1): skipped unless that many CUDA devices are visible")


def pytest_collection_modifyitems(config, items):
    for item in items:
        for marker in item.iter_markers("gpu"):
            item.add_marker(requires_gpus(*marker.args, **marker.kwargs))
            break
    if "soak" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("soak")])
        items[:] = [item for item in items if not item.get_closest_marker("soak")]
    preload(name for name in SLOW_IMPORTS if name in sys.modules)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(world_size, fn, *args, **kwargs)` calls a module-level function on real ranks and lists the results.

    The processes are reused from test to test, and replaced after a failure. A test that leaves them unfit for the
    next one (a patched torch, a failed coordinator) should use `shardwise.testing.run`, which starts its own.
    """
    pools = {}

    def call(world_size, fn, /, *args, **kwargs):
        __tracebackhide__ = True
        if world_size in pools and not pools[world_size].usable:
            pools.pop(world_size).close()
        if world_size not in pools:
            pools[world_size] = RankPool(world_size)
        return pools[world_size].run(Call.of(fn, args, kwargs), CALL_SECONDS)

    yield call
    for pool in pools.values():
        pool.close()
