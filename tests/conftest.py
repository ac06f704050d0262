"""The `ranks` fixture and the markers that every bucket shares."""

import collections
import os
import sys

import pytest
from support.parity import TRANSPORTS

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
    # diffusers asks for CUDA when it is imported. Asked the usual way, the fork server's children could not use it.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    config.addinivalue_line("markers", "soak: too long for `make test`; run by `make soak`, or with `-m soak`")
    config.addinivalue_line("markers", "takes_turns: each case runs on one transport, and on the others in `make soak`")
    config.addinivalue_line("markers", "gpu(count=1): skipped unless that many CUDA devices are visible")


def pytest_collection_modifyitems(config, items):
    turns = collections.Counter()
    for item in items:
        if item.get_closest_marker("takes_turns"):
            key = (item.originalname, item.callspec.params["transport"])
            if turns[key] % len(TRANSPORTS) != TRANSPORTS.index(key[1]):
                item.add_marker(pytest.mark.soak)
            turns[key] += 1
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
