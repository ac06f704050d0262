"""Turn a record into tokens, and mark the ones that the loss counts."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import DataError
from shardwise.train.finetune.records import Chat, Message, Pair, Record, Text

IGNORED = -100

# For a base model, whose tokenizer has no chat template. It is exported with the tokenizer.
PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\n\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)


@dataclass(frozen=True)
class Example:
    """`targets[i]` is the token that follows `inputs[i]`, or IGNORED."""

    inputs: NDArray[np.int32]
    targets: NDArray[np.int32]
    stands_alone: bool  # False for running text, which may be cut anywhere


class Encoder:
    """Records must come in file order, since the pieces of a long text continue each other."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        eos, bos = tokenizer.eos_token_id, tokenizer.bos_token_id
        if eos is None:
            raise DataError(f"The tokenizer of {tokenizer.name_or_path} has no end-of-text token to end a record with.")
        self._eos: int = eos
        self._lead: list[int] = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []
        self._previous = eos
        self.added_chat_template: str | None = None

    def encode(self, where: str, record: Record) -> Iterator[Example]:
        if isinstance(record, Text):
            yield self._text(record)
        elif isinstance(record, Pair):
            ids, learnt = self._marked([(record.prompt, False), (record.completion, True)])
            lead = self._lead or ([self._eos] if not ids or learnt[0] else [])
            end = [] if ids[-1:] == [self._eos] else [self._eos]
            yield _example(lead + ids + end, [False] * len(lead) + learnt + [True] * len(end))
        else:
            for parts in self._chat_parts(where, record):
                yield _example(*self._marked(parts))

    def _text(self, record: Text) -> Example:
        before = (self._lead or [self._eos]) if record.first else [self._previous]
        ids = np.array(before + self._ids(record.text) + [self._eos] * record.last, dtype=np.int32)
        self._previous = int(ids[-1])
        return Example(ids[:-1], ids[1:], stands_alone=False)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def _marked(self, parts: list[tuple[str, bool]]) -> tuple[list[int], list[bool]]:
        """Tokenise the parts as one text. A token is learnt if it ends in a part that is."""
        if not self._tokenizer.is_fast:  # It gives no offsets.
            tokens = [(token, learnt) for text, learnt in parts for token in self._ids(text)]
            return [token for token, _ in tokens], [learnt for _, learnt in tokens]
        whole = "".join(text for text, _ in parts)
        encoded = self._tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        part_ends = np.cumsum([len(text) for text, _ in parts])
        part_of = np.searchsorted(part_ends, [end for _, end in encoded["offset_mapping"]])
        return encoded["input_ids"], [parts[min(part, len(parts) - 1)][1] for part in part_of]

    def _chat_parts(self, where: str, chat: Chat) -> Iterator[list[tuple[str, bool]]]:
        """The chat as its template writes it, cut into replies and the rest. Usually that is one example."""
        parts: list[tuple[str, bool]] = []
        written = ""
        for index, message in enumerate(chat.messages):
            if index < chat.context or message["role"] != "assistant":
                continue
            if index == 0:
                continue  # An opening greeting answers nothing, and templates refuse to write an empty chat.
            through = self._render(where, chat.messages[: index + 1], prompt=False)
            asked = self._render(where, chat.messages[:index], prompt=True)
            before = os.path.commonprefix([asked, through])  # noqa: RUF071 (texts, not paths)
            if not before.startswith(written):
                # The template rewrites earlier turns, say to drop their reasoning, so this reply starts anew.
                yield parts
                parts, written = [], ""
            reply = through[len(before) :].rstrip()
            parts += [(before[len(written) :], False), (reply, True)]
            written = before + reply
        if not parts:
            raise DataError(f"{where}: its only reply comes first, so it answers nothing.")
        yield parts

    def _render(self, where: str, messages: list[Message], prompt: bool) -> str:
        from jinja2 import TemplateError

        if not self._tokenizer.chat_template:
            self.added_chat_template = "{{ bos_token }}" * len(self._lead) + PLAIN_CHAT_TEMPLATE
        options = {"chat_template": self.added_chat_template, "add_generation_prompt": prompt}
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise DataError(f"{where}: the model's chat template refuses these messages: {error}") from error


def _example(ids: list[int], learnt: list[bool]) -> Example:
    tokens = np.array(ids, dtype=np.int32)
    return Example(tokens[:-1], np.where(learnt, tokens, IGNORED).astype(np.int32)[1:], stands_alone=True)
