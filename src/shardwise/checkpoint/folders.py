"""File-system steps that must survive a crash."""

import os
from pathlib import Path
from typing import Any


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {type(path).__name__}")
    if not os.fspath(path) or "://" in os.fspath(path):
        raise ValueError(f"path must name a folder on a mounted file system, not {path!r}")
    return Path(os.path.abspath(os.path.expanduser(path)))


def sync(path: Path) -> None:
    """Put a file's contents, or a folder's entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def make_folder(path: Path) -> None:
    if not path.parent.exists():
        make_folder(path.parent)
    path.mkdir(exist_ok=True)
    sync(path.parent)
