"""Make ranks of one machine unable to map each other's memory, as if they were on different hosts."""

import os

import torch.distributed as dist

from shardwise.coordinator import links


def pretend_hosts(hosts):
    """Call it on fresh ranks, before anything else. `hosts` has each rank's host."""
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    can_map = links._can_map
    links._can_map = lambda address: hosts[pids.index(address.pid)] == hosts[dist.get_rank()] and can_map(address)
