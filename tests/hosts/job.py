"""One rank of a job on two hosts. It leaves a report in the folder that it is given."""

import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from support.parity import check, mesh_2d, plain_loss, train_both, twins

import shardwise as sw

world = sw.init()
model, reference = twins()
train_both(model, reference)
report = {"rank": world.rank, "transport": sw.stats(model)["Net"].transport}
if sys.argv[1] == "parity":
    check(options={"mesh": mesh_2d()}, microbatches=2)
    check(options={"apply": sw.replicate})
else:
    sw.init(timeout=float(sys.argv[3]))
    Path(sys.argv[2], f"running-{world.rank}").touch()
    try:
        for _ in range(100_000):
            started = time.monotonic()
            plain_loss(model, world.rank, 0).backward()
    except sw.ShardwiseError as error:
        report.update(error=str(error), seconds=time.monotonic() - started)
Path(sys.argv[2], f"report-{world.rank}").write_text(json.dumps(report))
