"""One call from a plain model to a sharded one: choose its units, and bring its weights into the shards."""

from shardwise.wrap.pretrained import from_pretrained
from shardwise.wrap.sharding import shard

__all__ = ["from_pretrained", "shard"]
