"""Write a checkpoint's data in the format of torch.distributed.checkpoint (DCP).

DCP's own `save` keeps no checksums, does not replace a checkpoint atomically, and in the background needs a process
group of its own. So the records are written here, and described to DCP with its own metadata classes.
"""

import os
import pickle
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import metadata as dcp

from shardwise._torch import dcp_storage_info
from shardwise.checkpoint.folders import write_durably
from shardwise.checkpoint.manifest import Chunk, Manifest, private_key
from shardwise.checkpoint.snapshot import Piece, Snapshot, packed
from shardwise.checkpoint.values import parse_dtype
from shardwise.errors import CheckpointError

_DATA_ENTRY = b"/data/0"
_HEAD_BYTES = 8192


def write_share(folder: Path, snapshot: Snapshot, rank: int) -> None:
    """Write this rank's data file, and beside it the list of what is in it."""
    share = snapshot.share
    path = folder / share.data_file(rank)
    try:
        with open(path, "wb") as file:
            while snapshot.pieces:
                piece = snapshot.pieces.pop(0)  # A background save gives its copy back as it goes.
                chunk = _write_piece(file, piece, rank)
                for key in piece.keys:
                    share.tensors[key].chunks.append(chunk)
            file.flush()
            os.fsync(file.fileno())
        write_durably(folder / share.share_file(rank), share.to_bytes())
    except OSError as error:
        raise CheckpointError(
            f"cannot write {path}: {error.strerror or error}. An earlier checkpoint at this path is still whole. "
            "The path must be on a file system that all hosts share, with room for both checkpoints."
        ) from error


def _write_piece(file: BinaryIO, piece: Piece, rank: int) -> Chunk:
    start, record = file.tell(), _Record(file)
    torch.save(packed(piece.data), record)  # type: ignore[arg-type]
    if record.error:
        raise record.error
    data_start = start + record.data_position()
    return Chunk(rank, start, file.tell() - start, record.crc32, data_start, [*piece.box.offset], [*piece.box.shape])


class _Record:
    """The file that `torch.save` writes to: it passes the bytes on, and learns what the manifest needs."""

    def __init__(self, file: BinaryIO) -> None:
        self.crc32 = 0
        self.error: OSError | None = None
        self._file = file
        self._head = b""

    def write(self, data: memoryview) -> int:
        self.crc32 = zlib.crc32(data, self.crc32)
        self._head += data[: _HEAD_BYTES - len(self._head)]
        try:
            if not self.error:
                self._file.write(data)
        except OSError as error:
            self.error = error  # Raised through torch's zip writer, "no space left" would become "unexpected pos".
        return len(data)

    def flush(self) -> None:
        pass

    def data_position(self) -> int:
        """The record is an uncompressed zip file, where an entry's data follows its name and an extra field."""
        name_end = self._head.index(_DATA_ENTRY) + len(_DATA_ENTRY)
        header = self._head.rindex(b"PK\x03\x04", 0, name_end)
        return name_end + int.from_bytes(self._head[header + 28 : header + 30], "little")


def join_shares(folder: Path, mine: Manifest) -> Manifest:
    """The manifest of the whole checkpoint, once every rank has written its share."""
    whole = Manifest(mine.save_id, mine.world_size)
    for rank in range(mine.world_size):
        path = folder / mine.share_file(rank)
        if not path.exists():
            raise CheckpointError(
                f"rank 0 cannot see {path}, which rank {rank} wrote. Save to a path that all hosts share."
            )
        _join(whole, Manifest.read(path), rank)
        path.unlink()
    for key, tensor in whole.tensors.items():
        corners = {tuple(chunk.offset) for chunk in tensor.chunks}
        covered = sum(chunk.box.numel for chunk in tensor.chunks)
        if len(corners) != len(tensor.chunks) or covered != torch.Size(tensor.shape).numel():
            raise _name_clash(key)
    return whole


def _join(whole: Manifest, share: Manifest, rank: int) -> None:
    # Pipeline stages hold different names, so every list is a union over the ranks.
    for label, model in share.models.items():
        joined = whole.models.setdefault(label, model)
        joined["names"] = list(dict.fromkeys(joined["names"] + model["names"]))
    for label, optimizer in share.optimizers.items():
        groups = whole.optimizers.setdefault(label, optimizer)["groups"]
        groups.extend([] for _ in optimizer["groups"][len(groups) :])
        for index, names in enumerate(optimizer["groups"]):
            groups[index] = list(dict.fromkeys(groups[index] + names))
    for key, value in share.values.items():
        if whole.values.setdefault(key, value) != value:
            whole.values[private_key(rank, key)] = value
    for key, tensor in share.tensors.items():
        known = whole.tensors.setdefault(key, tensor._replace(chunks=[]))
        if (known.shape, known.dtype) != (tensor.shape, tensor.dtype):
            raise _name_clash(key)
        known.chunks.extend(tensor.chunks)


def _name_clash(key: str) -> CheckpointError:
    return CheckpointError(
        f"the ranks' shards of {key!r} do not make up one tensor. All ranks must pass the same model and optimizer; "
        "if ranks hold different parts of a model, as pipeline stages do, give each part its own key in a dict."
    )


def dcp_metadata(manifest: Manifest) -> bytes:
    """The `.metadata` file by which plain DCP finds the tensors. shardwise itself never unpickles it."""
    tensors: dict[str, Any] = {}
    storage = {}
    for key, tensor in manifest.tensors.items():
        boxes = [dcp.ChunkStorageMetadata(torch.Size(c.offset), torch.Size(c.shape)) for c in tensor.chunks]
        properties = dcp.TensorProperties(dtype=parse_dtype(tensor.dtype))
        tensors[key] = dcp.TensorStorageMetadata(properties, torch.Size(tensor.shape), boxes)
        for index, chunk in enumerate(tensor.chunks):
            record = dcp_storage_info(manifest.data_file(chunk.rank), chunk.start, chunk.length)
            storage[dcp.MetadataIndex(key, chunk.offset, index)] = record
    nesting = {key: tensor.location for key, tensor in manifest.tensors.items()}
    return pickle.dumps(dcp.Metadata(tensors, nesting, storage, dcp.StorageMeta(save_id=manifest.save_id), "1.0.0"))
