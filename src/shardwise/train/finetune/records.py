"""What a data file has to teach: plain text, prompts with completions, or chats."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import DataError
from shardwise.train.finetune.json_files import json_rows
from shardwise.train.finetune.tables import Row, delimited_rows, parquet_rows
from shardwise.train.finetune.text_files import RECORD_LIMIT, read_lines, too_long

Message = dict[str, Any]


@dataclass(frozen=True)
class Text:
    """A document, or one piece of a long one."""

    text: str
    first: bool = True
    last: bool = True


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    context: int = 0  # leading messages that are not learnt, even if they are replies


Record = Text | Pair | Chat

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", "")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_PARQUET_SUFFIXES = (".parquet", ".pq")
_COLUMNS = (("messages",), ("conversations",), ("prompt", "completion"), ("text",))
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_PIECE = 2**16  # characters of a text file that are tokenised together
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def read_records(path: Path, text_column: str | None, encoding: str | None) -> Iterator[tuple[str, Record]]:
    """Each record with its place in the file. Blank ones are left out; anything else that is amiss raises DataError."""
    empty = True
    for placed in _read(path, text_column, encoding):
        empty = False
        yield placed
    if empty:
        raise DataError(f"{path}: is empty, or its text is blank in every row.")


def _read(path: Path, text_column: str | None, encoding: str | None) -> Iterator[tuple[str, Record]]:
    def choose(where: str, names: Sequence[str]) -> list[str]:
        return list(_find_columns(where, names, choices).values())

    choices: Sequence[tuple[str, ...]] = [(text_column,)] if text_column else _COLUMNS
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    rows: Iterator[Row]
    if suffix in _JSON_SUFFIXES:
        rows = json_rows(path, encoding)
    elif suffix in _DELIMITERS:
        rows = delimited_rows(path, encoding, _DELIMITERS[suffix], choose)
    elif suffix in _PARQUET_SUFFIXES:
        rows = parquet_rows(path, choose)
    elif suffix in _TEXT_SUFFIXES:
        if text_column:
            raise DataError(f"{path}: is read as plain text, which has no columns. Rename it, or drop --text-column.")
        yield from _pieces(path, encoding)
        return
    else:
        raise DataError(f"{path}: {suffix} is not a known format. Use .txt, .jsonl, .csv, .tsv or .parquet.")

    for where, row in rows:
        if not row:
            continue
        columns = _find_columns(where, list(row), choices)
        choices = [tuple(columns)]  # The first record says what kind the file holds.
        values = [row[name] for name in columns.values()]
        if _length(where, values) > RECORD_LIMIT:
            raise too_long(where)
        if not all(map(_is_blank, values)):
            yield where, _record(where, columns, values, as_text=bool(text_column) or "text" in columns)


def _pieces(path: Path, encoding: str | None) -> Iterator[tuple[str, Record]]:
    """A text file is one document, without the blank space at its two ends."""
    held: list[str] = []
    size, start, first = 0, 1, True
    for number, line in enumerate(read_lines(path, encoding), start=1):
        if not held and not line.strip():
            continue
        if not held:
            _refuse_json(f"{path}, line {number}", line)
        if size >= _PIECE and line.strip():
            yield f"{path}, line {start}", Text("".join(held), first, last=False)
            held, size, start, first = [], 0, number, False
        held.append(line)
        size += len(line)
        if size > RECORD_LIMIT + _PIECE:
            raise too_long(f"{path}, line {start}")
    if held:
        yield f"{path}, line {start}", Text("".join(held).rstrip(), first)


def _refuse_json(where: str, line: str) -> None:
    if re.match(r'\s*\{\s*"(text|prompt|messages|conversations)"\s*:', line, re.IGNORECASE):
        raise DataError(f"{where}: looks like JSON Lines, but the file's name says plain text. End its name in .jsonl.")


def _find_columns(where: str, names: Sequence[str], choices: Sequence[tuple[str, ...]]) -> dict[str, str]:
    """The first of `choices` that `names` has in any letter case, mapped to how `names` spells it."""
    for wanted in choices:
        matches = {
            want: [name for name in names if name == want]
            or [name for name in names if name.strip().casefold() == want.strip().casefold()]
            for want in wanted
        }
        if all(matches.values()):
            for want, alike in matches.items():
                if len(alike) > 1:
                    raise DataError(f"{where}: the columns {alike} could each be {want!r}. Rename all but one.")
            return {want: alike[0] for want, alike in matches.items()}
    found = ", ".join(repr(name[:40]) for name in names[:12])
    if len(choices) == 1:
        raise DataError(f"{where}: has no column {' and '.join(map(repr, choices[0]))}; it has {found}.")
    raise DataError(
        f"{where}: has no column 'text', 'prompt' and 'completion', or 'messages'; it has {found}. "
        "Name the one that holds the text with --text-column."
    )


def _length(where: str, value: Any) -> int:
    if isinstance(value, str):
        if _LONE_SURROGATE.search(value):
            raise DataError(f"{where}: holds half of a \\ud... escape pair, so a character was cut in two.")
        return len(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(_length(where, item) for item in items)


def _is_blank(value: Any) -> bool:
    # pandas writes a missing value as NaN, the one value that differs from itself.
    return value in (None, []) or value != value or (isinstance(value, str) and not value.strip())


def _record(where: str, columns: dict[str, str], values: list[Any], as_text: bool) -> Record:
    if not as_text and len(values) == 1:
        return _chat(where, [], _messages(where, values[0]))
    if not as_text and all(isinstance(value, list) for value in values):
        return _chat(where, _messages(where, values[0]), _messages(where, values[1]))
    for name, value in zip(columns.values(), values, strict=True):
        if not isinstance(value, str):
            raise DataError(f"{where}: {name!r} must be text, but is {value!r:.60}.")
    if as_text:
        return Text(values[0])
    if _is_blank(values[1]):
        raise DataError(f"{where}: has a prompt but no completion.")
    return Pair(*values)


def _chat(where: str, context: list[Message], messages: list[Message]) -> Chat:
    if not any(message["role"] == "assistant" for message in messages):
        raise DataError(f"{where}: has no message with the role 'assistant', so there is no reply to learn.")
    return Chat(context + messages, len(context))


def _messages(where: str, value: Any) -> list[Message]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{where}: the messages are not a JSON list ({error}).") from error
        _length(where, value)
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise DataError(f'{where}: the messages must be a list such as [{{"role": "user", "content": "Hi"}}].')
    return [_message(f"{where}, message {number}", message) for number, message in enumerate(value, start=1)]


def _message(where: str, given: dict[str, Any]) -> Message:
    # Parquet gives every message every key, with null where it had none.
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    role = str(message.pop("role", message.pop("from", ""))).strip().lower()
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise DataError(f"{where}: has the role {role!r:.40}, but it must be one of {', '.join(_KNOWN_ROLES)}.")
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise DataError(f"{where}: its 'content' must be text, but is {content!r:.60}.")
    return {**message, "role": role, "content": content}
