"""Two hosts of two ranks each, made of network namespaces and a veth pair. Each has its own process ids."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.tiny_lm import save_tiny_lm

ADDRESSES = ["10.213.0.1", "10.213.0.2"]
LIMIT = 8


class Cluster:
    def __init__(self, folder):
        self.names = [f"shardwise-{os.getpid()}-{host}" for host in range(2)]
        self.folder = folder
        self.launchers = []

    def ip(self, *words):
        subprocess.run(["ip", *words], check=True, capture_output=True, text=True)

    def build(self):
        for name in self.names:
            self.ip("netns", "add", name)
        self.ip("link", "add", "wire", "netns", self.names[0], "type", "veth", "peer", "wire", "netns", self.names[1])
        for name, address in zip(self.names, ADDRESSES, strict=True):
            self.ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                self.ip("-n", name, "link", "set", link, "up")
        subprocess.run(self.on(0, "true"), check=True, capture_output=True, text=True)

    def on(self, host, *command):
        return ["ip", "netns", "exec", self.names[host], "unshare", "--pid", "--kill-child", "--mount-proc", *command]

    def launch(self, *program, limit=120):
        environment = {
            **os.environ,
            "GLOO_SOCKET_IFNAME": "wire",
            "SHARDWISE_TIMEOUT": str(limit),
            "OMP_NUM_THREADS": "1",
        }
        environment.pop("SHARDWISE_TRANSPORT", None)
        for host in range(2):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
            torchrun += [f"--node-rank={host}", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
            with (self.folder / f"log-{host}").open("w") as log:
                command = self.on(host, *torchrun, *program)
                self.launchers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def logs(self):
        return "\n".join(path.read_text()[-3000:] for path in self.folder.glob("log-*"))

    def await_files(self, kind, ranks):
        deadline = time.monotonic() + 240
        paths = [self.folder / f"{kind}-{rank}" for rank in ranks]
        while not all(path.exists() for path in paths):
            assert time.monotonic() < deadline and any(each.poll() is None for each in self.launchers), self.logs()
            time.sleep(0.2)
        time.sleep(0.2)
        return [json.loads(path.read_text() or "null") for path in paths]

    def tear_down(self):
        for launcher in self.launchers:
            launcher.kill()
            launcher.wait()
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)


@pytest.fixture
def cluster(tmp_path):
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs the commands ip (Debian's iproute2) and unshare")
    cluster = Cluster(tmp_path)
    try:
        try:
            cluster.build()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"lacks the right to make namespaces: {error.stderr.strip()}")
        yield cluster
    finally:
        cluster.tear_down()


JOB = str(Path(__file__).with_name("job.py"))


def test_two_hosts_give_reference_gradients(cluster):
    cluster.launch(JOB, "parity", str(cluster.folder))
    assert [each.wait(240) for each in cluster.launchers] == [0, 0], cluster.logs()
    assert {report["transport"] for report in cluster.await_files("report", range(4))} == {"shared+peer"}


@pytest.mark.parametrize("fault", ["cut link", "lost host"])
def test_fault_ends_in_an_error_at_the_time_limit_or_before(cluster, fault):
    cluster.launch(JOB, "endless", str(cluster.folder), str(LIMIT))
    cluster.await_files("running", range(4))
    if fault == "cut link":
        cluster.ip("-n", cluster.names[1], "link", "set", "wire", "down")
    else:
        cluster.launchers[1].kill()
    for report in cluster.await_files("report", range(4 if fault == "cut link" else 2)):
        # The diagnosis asks the store twice, and gives it three seconds each time.
        assert "rank" in report["error"] and report["seconds"] < LIMIT + 10, report


def test_train_command_runs_under_torchrun_on_two_hosts(cluster):
    model, data, out = (cluster.folder / name for name in ("model", "data.txt", "out"))
    save_tiny_lm(model)
    data.write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    flags = ["--model", model, "--data", data, "--out", out, "--steps", 3, "--batch-size", 6, "--seq-len", 16]
    cluster.launch("-m", "shardwise", "train", *map(str, flags))
    assert [each.wait(240) for each in cluster.launchers] == [0, 0], cluster.logs()
    assert [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()] == [1, 2, 3]
    assert (out / "model" / "config.json").exists()
