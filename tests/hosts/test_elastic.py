"""An elastic `shardwise train` under torchrun comes back after any failure, with the losses of a run that had none."""

import json
import os
import random
import re
import signal
import statistics
import sys
import time
from pathlib import Path

import pytest
from support.command_line import shardwise
from support.tiny_lm import save_tiny_lm

pytestmark = pytest.mark.soak

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
FORKING_TORCHRUN = [sys.executable, Path(__file__).with_name("forking_host.py")]
# The rendezvous has a host of its own, so that any of the three others can be lost.
HEAD = 3
SERVE = "import time, torch.distributed as d; s = d.TCPStore('localhost', 29400, is_master=True); time.sleep(1e6)"
KILLS = int(os.environ.get("SOAK_KILLS", 20))


class ElasticJob:
    def __init__(self, cluster, ranks_per_host, *, forking):
        self.cluster, self.ranks_per_host, self.forking = cluster, ranks_per_host, forking
        self.out = cluster.folder / "out"
        self.agents = {}
        data = cluster.folder / "data.txt"
        words = random.Random(0).choices(["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog"], k=3000)
        data.write_text("".join(" ".join(words[start : start + 10]) + "\n" for start in range(0, len(words), 10)))
        self.flags = ["--model", save_tiny_lm(cluster.folder / "model"), "--data", data, "--batch-size", 6]
        self.flags += ["--seq-len", 16, "--optimizer", "adamw", "--lr", 1e-3, "--lr-schedule", "constant"]
        self.flags += ["--warmup-steps", 0]
        cluster.start(HEAD, sys.executable, "-c", SERVE)
        for host in range(3):
            self.start(host)

    def start(self, host):
        torchrun = ["--nnodes=1:3", f"--nproc-per-node={self.ranks_per_host[host]}", "--max-restarts=200"]
        torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={self.cluster.address(HEAD)}:29400", "--rdzv-id=job"]
        torchrun += ["--rdzv-conf=is_host=0,last_call_timeout=3,keep_alive_interval=2,read_timeout=240"]
        torchrun += [f"--local-addr={self.cluster.address(host)}"]
        command = [*FORKING_TORCHRUN, *torchrun] if self.forking else [*TORCHRUN, *torchrun, "-m", "shardwise"]
        self.cluster.plug(host, "up")
        self.agents[host] = self.agents.get(host) or self.cluster.start(
            host,
            *[*command, "train", *self.flags, "--out", self.out, "--steps", 10**6, "--save-every", 3],
            PID_FOLDER=str(self.cluster.folder),
            SHARDWISE_TIMEOUT="20" if self.forking else "120",
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        )
        if self.forking:
            self.agents[host].stdin.write(b"1")

    def starts(self):
        """For each host, the number of ranks in each attempt that got as far as a step with its rank 0 there."""
        logs = [(self.cluster.folder / f"log-{host}").read_text() for host in range(3)]
        return [[int(size) for size in re.findall(r"(\d+) rank\(s\) on cpu", log)] for log in logs]

    def await_step(self, since, size=None):
        """Wait for the first step of an attempt that is not among the starts `since`."""

        def has_stepped():
            assert all(agent.poll() is None for agent in self.agents.values()), self.cluster.logs()
            new = [each for old, now in zip(since, self.starts(), strict=True) for each in now[len(old) :]]
            return new if size is None else size in new

        self.cluster.wait_until(has_stepped, seconds=600, pause=0.1)
        # A job prints its ranks just before it logs the step, so the first attempt may have no log yet.
        self.cluster.wait_until((self.out / "metrics.jsonl").exists)

    def pid(self, host):
        """The id that the host's first rank has on that host."""
        return (self.cluster.folder / f"pid-node{host}-0").read_text()

    def kill_rank(self, host):
        """False if the rank has ended already."""
        for pid in self.cluster.ip("netns", "pids", self.cluster.names[host]).split():
            try:
                if re.search(rf"NSpid:\t.*\t{self.pid(host)}\n", Path(f"/proc/{pid}/status").read_text()):
                    os.kill(int(pid), signal.SIGKILL)
                    return True
            except (FileNotFoundError, ProcessLookupError):
                continue
        return False

    def lose_host(self, host, *, silently):
        if silently:
            self.cluster.plug(host, "down")
        if self.forking:
            self.agents[host].stdin.write(b"0")
        else:
            self.agents.pop(host).kill()

    def log(self):
        return [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().split("\n")[:-1]]

    def await_more_steps(self, count):
        wanted = len(self.log()) + count
        self.cluster.wait_until(lambda: len(self.log()) >= wanted)

    def stop_and_compare_with_an_uninterrupted_run(self):
        for agent in self.agents.values():
            agent.kill()
            agent.wait()
        ours, out = self.log(), self.cluster.folder / "uninterrupted"
        assert [line["step"] for line in ours] == list(range(1, len(ours) + 1))
        result = shardwise("train", *self.flags, "--out", out, "--steps", len(ours), "-n", 1)
        assert result.returncode == 0, result.stderr
        theirs = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in theirs], rel=1e-4)
        worst = max(abs(one["loss"] / other["loss"] - 1) for one, other in zip(ours, theirs, strict=True))
        print(f"{len(ours)} steps, each logged once; losses within {worst:.0e} of the uninterrupted run's")


def test_job_shrinks_when_a_host_is_lost_and_grows_when_it_returns(cluster):
    job = ElasticJob(cluster, [1, 1, 1], forking=False)
    job.await_step([[], [], []], size=3)
    job.await_more_steps(7)
    before = job.starts()
    job.lose_host(0, silently=False)
    job.await_step(before, size=2)
    assert "Resuming after step" in (cluster.folder / "log-1").read_text()
    before = job.starts()
    job.start(0)
    job.await_step(before, size=3)
    job.stop_and_compare_with_an_uninterrupted_run()


def await_moment(job, moment, host, choices):
    if moment == "start-up":
        old = job.pid(host)
        job.kill_rank(host)
        job.cluster.wait_until(lambda: job.pid(host) not in (old, ""), pause=0.01)
        time.sleep(choices.uniform(0, 1.5))
        return
    job.await_more_steps(choices.randrange(1, 5))
    if moment == "save":
        job.cluster.wait_until(lambda: any((job.out / "checkpoints").glob(".step-*")), pause=0.002)
    else:
        time.sleep(choices.uniform(0, 0.3))


def test_job_comes_back_from_every_kill_at_a_random_moment(cluster):
    """Run it with -s for the times. SOAK_KILLS sets the number of kills."""
    choices, job = random.Random(0), ElasticJob(cluster, [2, 1, 1], forking=True)
    job.await_step([[], [], []], size=4)
    delays = {"rank": [], "host": [], "silent host": []}
    for kill in range(KILLS):
        moment, host = ["start-up", "save", "step"][kill % 3], choices.randrange(3)
        victim = ["rank", "host", "rank", "silent host", "rank"][kill % 5]
        await_moment(job, moment, host, choices)
        if victim == "rank":
            cluster.wait_until(lambda host=host: job.kill_rank(host))
        else:
            job.lose_host(host, silently=victim == "silent host")
        killed, before = time.monotonic(), job.starts()
        job.await_step(before, size=4 - (0 if victim == "rank" else job.ranks_per_host[host]))
        delays[victim].append(time.monotonic() - killed)
        print(f"kill {kill + 1}: {victim} on node{host}, in a {moment}: next step after {delays[victim][-1]:.1f} s")
        if victim != "rank":
            before = job.starts()
            job.start(host)
            job.await_step(before, size=4)
    job.stop_and_compare_with_an_uninterrupted_run()
    for victim, seconds in delays.items():
        if seconds:
            print(
                f"{victim}: {len(seconds)} kills, median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s"
            )
