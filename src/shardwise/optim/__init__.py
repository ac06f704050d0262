"""Optimizer pieces that need more than one rank's shard: gradient clipping, Muon and a weight average."""

from shardwise.optim._clip import clip_grad_norm_
from shardwise.optim._ema import EMA
from shardwise.optim._muon import Muon

__all__ = ["EMA", "Muon", "clip_grad_norm_"]
