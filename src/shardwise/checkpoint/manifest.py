"""The manifest: what a checkpoint holds, and where. docs/checkpoints.md describes the format."""

import json
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.checkpoint.boxes import Box
from shardwise.checkpoint.values import Location
from shardwise.errors import CheckpointError

FORMAT_VERSION = 1
MANIFEST = "shardwise-manifest.json"
DCP_METADATA = ".metadata"


class Chunk(NamedTuple):
    """One rank's part of a tensor: a `torch.save` record in that rank's data file."""

    rank: int
    start: int
    length: int
    crc32: int
    data_start: int  # where the record keeps the row-major elements, counted from the start of the file
    offset: list[int]
    shape: list[int]

    @property
    def box(self) -> Box:
        return Box(tuple(self.offset), tuple(self.shape))


class StoredTensor(NamedTuple):
    location: Location  # the keys that lead to it in a nested state dict
    dtype: str
    shape: list[int]
    distributed: bool  # whether it was a DTensor
    chunks: list[Chunk]


@dataclass
class Manifest:
    """Also describes one rank's share of a checkpoint, before rank 0 joins the shares."""

    save_id: str
    world_size: int
    metadata_crc32: int = 0
    models: dict[str, Any] = field(default_factory=dict)  # label: {"names": [...], "export": Description}
    optimizers: dict[str, Any] = field(default_factory=dict)  # label: {"class": name, "groups": [[parameter, ...]]}
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def data_file(self, rank: int) -> str:
        return f"{self.save_id}-rank-{rank}.distcp"

    def share_file(self, rank: int) -> str:
        return f"{self.save_id}-rank-{rank}.json"

    @property
    def staged_metadata(self) -> str:
        return f"{self.save_id}{DCP_METADATA}"

    @property
    def staged_manifest(self) -> str:
        return f"{self.save_id}.manifest"

    def to_bytes(self) -> bytes:
        header = {"format": "shardwise checkpoint", "version": FORMAT_VERSION, "crc32": _checksum(vars(self))}
        return _compact(header | {"contents": vars(self)})

    @staticmethod
    def read(path: Path) -> "Manifest":
        try:
            document = json.loads(path.read_bytes())
            if document["version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has format version {document['version']}, and this shardwise reads versions up to "
                    f"{FORMAT_VERSION}. Upgrade shardwise to load it."
                )
            header = (document["format"], document["version"], document["crc32"])
            if header != ("shardwise checkpoint", FORMAT_VERSION, _checksum(document["contents"])):
                raise ValueError("its checksum is wrong")
            manifest = Manifest(**document["contents"])
            if not re.fullmatch("[0-9a-f]{16}", manifest.save_id):
                raise ValueError("its save_id is malformed")  # File names are made from it.
            manifest.tensors = {
                key: StoredTensor(tuple(location), dtype, shape, distributed, [Chunk(*chunk) for chunk in chunks])
                for key, (location, dtype, shape, distributed, chunks) in manifest.tensors.items()
            }
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(path, str(error)) from error
        return manifest


def save_id_of(file_name: str) -> str | None:
    """The save that made a file, or None if it is not one of ours."""
    match = re.fullmatch(r"([0-9a-f]{16})(-rank-\d+\.(distcp|json)|\.metadata|\.manifest)", file_name)
    return match[1] if match else None


def key_of(*location: str | int) -> str:
    """The flat key, as DCP makes it. The label of a single model or optimizer is empty, and is left out."""
    return ".".join(str(part) for part in location if part != "")


def private_key(rank: int, key: str) -> str:
    """Where a rank keeps its own version of something that is not sharded, if that differs from the first rank's."""
    return f"rank-{rank}.{key}"


def damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}. Load an earlier checkpoint, or copy this one again.")


def _compact(value: Any, sort_keys: bool = False) -> bytes:
    return json.dumps(value, separators=(",", ":"), sort_keys=sort_keys).encode()


def _checksum(contents: Any) -> int:
    return zlib.crc32(_compact(contents, sort_keys=True))
