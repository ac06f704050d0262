"""Check a checkpoint's files, and read tensors from them."""

import math
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.checkpoint.arrays import StoredArray
from shardwise.checkpoint.boxes import Box, box_of, local
from shardwise.checkpoint.manifest import DCP_METADATA, MANIFEST, Chunk, Manifest, StoredTensor, damaged, private_key
from shardwise.checkpoint.names import listed
from shardwise.checkpoint.values import decode, parse_dtype
from shardwise.errors import CheckpointError

_BLOCK_BYTES = 1 << 20


class Checkpoint:
    """A checkpoint as one rank sees it."""

    def __init__(self, folder: Path, rank: int = 0, world_size: int = 1) -> None:
        if not (folder / MANIFEST).is_file():
            raise CheckpointError(_why_no_checkpoint(folder))
        self.folder = folder
        self.manifest = Manifest.read(folder / MANIFEST)
        # What ranks saved for themselves means something only to the same set of ranks.
        self._rank = rank if world_size == self.manifest.world_size else None
        self._varying = {key.split(".", 1)[1] for key in self.manifest.tensors if key.startswith("rank-")}

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Check the size of every file, and the checksums of one of `parts` equal stretches of the data."""
        chunks: dict[tuple[int, int], tuple[str, Chunk]] = {}
        for key, tensor in self.manifest.tensors.items():
            self._check_entry(key, tensor)
            for chunk in tensor.chunks:
                chunks.setdefault((chunk.rank, chunk.start), (key, chunk))
        sizes = dict.fromkeys(range(self.manifest.world_size), 0)
        for _, chunk in chunks.values():
            sizes[chunk.rank] += chunk.length
        for rank, size in sizes.items():
            path = self._existing(self.manifest.data_file(rank))
            if path.stat().st_size != size:
                raise damaged(path, f"it has {path.stat().st_size} bytes instead of {size}")
        if part == 0:
            staged = self.folder / self.manifest.staged_metadata
            path = staged if staged.exists() else self._existing(DCP_METADATA)
            if _crc32(path, 0, path.stat().st_size) != self.manifest.metadata_crc32:
                raise damaged(path, "its checksum is wrong")
        # In file order, so that at the same world size a rank mostly checks what it is about to read.
        position, total = 0, sum(sizes.values())
        for _, (key, chunk) in sorted(chunks.items()):
            if position * parts // total == part:
                self._verify_chunk(key, chunk)
            position += chunk.length

    def tensor(self, key: str) -> StoredTensor:
        return self.manifest.tensors[self._own(key, self.manifest.tensors)]

    def section(self, kind: str, label: str) -> Any:
        """What the manifest says of the "model" or "optimizer" with this label."""
        saved = self.manifest.models if kind == "model" else self.manifest.optimizers
        if label not in saved:
            wanted = f"{kind} named {label!r}" if label else f"single {kind}"
            if "" in saved:
                raise CheckpointError(
                    f"{self.folder} holds no {wanted}, but a single one. Pass the {kind} with no dict."
                )
            hint = f"Pass a dict with keys among {listed(saved)}." if saved else f"It was saved with no {kind}."
            raise CheckpointError(f"{self.folder} holds no {wanted}. {hint}")
        return saved[label]

    def require_one_version(self, key: str, target: Tensor) -> None:
        """Refuse a weight or a moment that differed by rank, unless each rank can have its own again."""
        sharded_since = isinstance(target, DTensor) and key.startswith("model.")
        if key in self._varying and (self._rank is None or sharded_since):
            raise CheckpointError(
                f"{key!r} was not sharded and differed between the {self.manifest.world_size} ranks that saved "
                f"{self.folder}. It can be loaded only as it was saved: unsharded, on as many ranks."
            )

    def read_into(self, target: Tensor, key: str) -> None:
        """Fill this rank's part of `target` from the chunks that overlap it."""
        stored, box, data = self.tensor(key), box_of(target), local(target)
        for chunk in stored.chunks:
            common = box.overlap(chunk.box)
            if common.numel:
                path = self.folder / self.manifest.data_file(chunk.rank)
                array = StoredArray(path, chunk.data_start, chunk.box.shape, parse_dtype(stored.dtype))
                array.read_into(common.within(box).of(data), common.within(chunk.box))

    def read(self, key: str) -> Tensor:
        stored = self.tensor(key)
        tensor = torch.empty(stored.shape, dtype=parse_dtype(stored.dtype), device="cpu")
        self.read_into(tensor, key)
        return tensor

    def read_checked(self, key: str) -> Tensor:
        """`read`, for one who has not called `verify`."""
        self._check_entry(key, self.tensor(key))
        for chunk in self.tensor(key).chunks:
            self._verify_chunk(key, chunk)
        return self.read(key)

    def encoded(self, key: str) -> Any:
        """A value in its JSON form, or None if nothing was saved under `key`."""
        own = self._own(key, self.manifest.values)
        if own in self.manifest.values:
            return self.manifest.values[own]
        return {"tensor": key} if key in self.manifest.tensors else None

    def value(self, key: str) -> Any:
        return decode(self.encoded(key), self.read)

    def _own(self, key: str, entries: dict[str, Any]) -> str:
        if self._rank is not None and private_key(self._rank, key) in entries:
            return private_key(self._rank, key)
        return key

    def _existing(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file():
            raise CheckpointError(
                f"{path} is missing. Copy the whole folder, hidden files too, to where all hosts see it."
            )
        return path

    def _verify_chunk(self, key: str, chunk: Chunk) -> None:
        path = self._existing(self.manifest.data_file(chunk.rank))
        if _crc32(path, chunk.start, chunk.length) != chunk.crc32:
            raise damaged(path, f"the checksum of {key!r} is wrong")

    def _check_entry(self, key: str, tensor: StoredTensor) -> None:
        """Make sure that reading will fill the whole tensor, and cannot fail half-way."""
        try:
            itemsize, whole = parse_dtype(tensor.dtype).itemsize, Box.whole(tuple(tensor.shape))
            sound = sum(chunk.box.numel for chunk in tensor.chunks) == math.prod(tensor.shape) and all(
                whole.overlap(chunk.box) == chunk.box
                and chunk.rank in range(self.manifest.world_size)
                and chunk.start <= chunk.data_start <= chunk.start + chunk.length - chunk.box.numel * itemsize
                for chunk in tensor.chunks
            )
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"cannot read {key!r} from {self.folder}: {error}") from error
        if not sound:
            raise damaged(self.folder / MANIFEST, f"the chunks of {key!r} do not make up the tensor")


def _crc32(path: Path, start: int, length: int) -> int:
    crc32 = 0
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        while length and (block := file.read(min(length, _BLOCK_BYTES))):
            crc32 = zlib.crc32(block, crc32)
            length -= len(block)
    return crc32


def _why_no_checkpoint(folder: Path) -> str:
    if not folder.is_dir():
        return f"there is no checkpoint at {folder}: {'it is not a folder' if folder.exists() else 'no such folder'}."
    if inside := sorted(path.parent for depth in ("*", "*/*") for path in folder.glob(f"{depth}/{MANIFEST}")):
        hint = f"It holds checkpoints, such as {inside[-1]}: name one of them."
    elif any(folder.glob("*.safetensors")):
        hint = "It looks like an exported model, which shardwise.from_pretrained() reads."
    elif (folder / "__0_0.distcp").exists():
        hint = "It looks like plain DCP's work: read it with torch.distributed.checkpoint.load()."
    else:
        hint = "The save never finished, or the file was not copied."
    return f"{folder} is not a whole checkpoint: it has no {MANIFEST}. {hint}"
