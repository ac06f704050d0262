"""Read the lines of a text file however it was saved, holding one at a time."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from shardwise.errors import DataError

RECORD_LIMIT = 4 * 2**20  # characters

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)

# A decoder works on whole blocks and knows no line numbers. It leaves a mark that no valid text has, found later.
_UNDECODABLE = "\udcff"
codecs.register_error("shardwise-mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))
_NOT_TEXT = re.compile(f"[\0{_UNDECODABLE}]")


def too_long(where: str) -> DataError:
    return DataError(f"{where}: a record is longer than the limit of {RECORD_LIMIT:,} characters. Split it.")


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Lines that end in "\\n", whatever the file's line ends are. A byte-order mark overrides `encoding`."""
    for number, line in read_pieces(path, encoding, RECORD_LIMIT + 2):
        if len(line) - line.endswith("\n") > RECORD_LIMIT:
            raise too_long(f"{path}, line {number}")
        # Files that were joined have a mark at each seam; old tools end a file with Ctrl-Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def read_pieces(path: Path, encoding: str | None, longest: int) -> Iterator[tuple[int, str]]:
    """Each line with its number; a line of more than `longest` characters comes in several pieces."""
    try:
        with cast(IO[bytes], gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")) as raw:
            encoding = _encoding_of(raw.read(4096), encoding)
            raw.seek(0)
            with io.TextIOWrapper(raw, encoding, errors="shardwise-mark") as text:
                number = 1
                while piece := text.readline(longest):
                    _check(piece, path, number, encoding)
                    yield number, piece
                    number += piece.endswith("\n")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise DataError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def is_code_fence(line: str) -> bool:
    """Data that was copied from a chat or a web page often still has these around it."""
    return re.fullmatch(r"```\w*", line.strip()) is not None


def _check(line: str, path: Path, number: int, encoding: str) -> None:
    if found := _NOT_TEXT.search(line):
        if found[0] == "\0":
            raise DataError(f"{path}, line {number}: holds NUL bytes, so the file is damaged or is not text.")
        raise DataError(
            f"{path}, line {number}: is not valid {encoding.upper().removesuffix('-SIG')}. "
            "Save the file as UTF-8, or name a data file's encoding, as in --encoding cp1252."
        )


def _encoding_of(head: bytes, named: str | None) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if named:
        return named
    # In UTF-16 with no mark, every space, line end and Latin letter has a zero byte, all on the same side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 40 and min(even, odd) * 4 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
