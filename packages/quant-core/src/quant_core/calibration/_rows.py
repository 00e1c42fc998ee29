"""Turns text, conversations and token ids into rows of tokens. Rows are never padded."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from .._errors import QuantError, about, first_line, log
from ._files import FIELDS, Record, is_one_record, read_records

Data = str | os.PathLike[str] | Iterable[Any]
_FILE_NAME = re.compile(r".{1,250}\.\w{1,11}")
_SETTLED_TOKENS = 256  # before the cut in a long text, tokens are taken to be the whole text's


@dataclass(frozen=True)
class Amount:
    """How much to take. `rows` and `seq_len` are the user's, and None where left open."""

    rows: int | None
    seq_len: int | None
    default_rows: int
    default_seq_len: int
    context: int | None

    def __post_init__(self) -> None:
        for name, value, least in (("rows", self.rows, 1), ("seq_len", self.seq_len, 2)):
            if value is not None and (not isinstance(value, int) or value < least):
                raise QuantError(f"{name} is {value!r}; it must be a whole number of at least {least}")
        if self.seq_len and self.context and self.seq_len > self.context:
            raise QuantError(f"seq_len is {self.seq_len}, but the model's context is {self.context} tokens")

    @property
    def length(self) -> int:
        return self.seq_len or min(self.default_seq_len, self.context or self.default_seq_len)

    @property
    def count(self) -> int:
        return self.rows or self.default_rows


def _is_single_record(data: Data) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and is_one_record(data[0])
    return isinstance(data, Mapping) or hasattr(data, "ndim")


def _records(data: Data) -> Iterator[Record]:
    if isinstance(data, str | os.PathLike):
        if isinstance(data, str) and ("\n" in data or len(data) > 1000):
            raise QuantError("a single string is taken as a file's path; pass text as a list of strings")
        yield from read_records(Path(os.path.expanduser(data)))
    elif _is_single_record(data):
        yield "the data", data
    elif isinstance(data, Iterable):
        for number, item in enumerate(data, 1):
            if isinstance(item, str) and _FILE_NAME.fullmatch(item) and os.path.isfile(item):
                raise QuantError(f"item {number} would be read as text, but names a file; pass Path({item!r})")
            yield from _records(item) if isinstance(item, os.PathLike) else [(f"item {number}", item)]
    else:
        raise QuantError(f"the data is a {type(data).__name__}; pass a file's path or an iterable")


def _lowered(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()}


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def _fields(record: object) -> dict[str, Any]:
    """A record as a mapping with `input_ids`, `messages` or `text`. Empty for a blank one."""
    if _is_blank(record):
        return {}
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, Mapping):
        fields = _lowered(record)
        if fields.keys().isdisjoint(FIELDS):
            raise QuantError(
                f"it has the fields {', '.join(list(fields)[:8])}; it needs 'text', 'messages' or 'input_ids'"
            )
        return {key: value for key, value in fields.items() if not _is_blank(value)}
    return {"messages" if isinstance(record, list | tuple) and isinstance(record[0], Mapping) else "input_ids": record}


class RowMaker:
    """Tokenizes for one model. The tokenizer is loaded only if text needs it."""

    def __init__(self, tokenizer: Callable[[], Any], vocabulary: int, amount: Amount, *, start_token: bool) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._amount = amount
        self._start_token = start_token
        self._trimmed = 0

    def rows(self, data: Data) -> list[torch.Tensor]:
        amount, rows, tokens = self._amount, [], 0
        # Ids that were handed over whole are all used. Text, and ids from a stream, fill a budget.
        whole = isinstance(data, str | os.PathLike | list | tuple | Mapping) or hasattr(data, "ndim")
        for row, given_as_ids in self._all_rows(data):
            rows.append(row)
            tokens += 0 if given_as_ids and whole else len(row)
            if len(rows) == amount.rows or (amount.rows is None and tokens >= amount.count * amount.length):
                break
        if not rows:
            raise QuantError(f"{data if isinstance(data, str | os.PathLike) else 'the data'} holds no text or tokens")
        if amount.rows and len(rows) < amount.rows:
            log.warning("%d rows were asked for, but the data gives only %d.", amount.rows, len(rows))
        if self._trimmed:
            log.warning("%d rows or conversations were cut to their first %d tokens.", self._trimmed, amount.length)
        return rows

    def _all_rows(self, data: Data) -> Iterator[tuple[torch.Tensor, bool]]:
        for where, record in _records(data):
            with about(where):
                fields = _fields(record)
                if "input_ids" in fields:
                    rows = self._given(fields["input_ids"], fields.get("attention_mask"))
                elif "messages" in fields:
                    rows = self._conversation(fields["messages"])
                else:
                    rows = self._text(fields.get("text", ""))
                yield from ((self._checked(row), "input_ids" in fields) for row in rows if len(row))

    def _checked(self, row: torch.Tensor) -> torch.Tensor:
        if len(outside := row[(row < 0) | (row >= self._vocabulary)]):
            raise QuantError(f"the token id {int(outside[0])} is outside the model's vocabulary of {self._vocabulary}")
        if self._amount.context and len(row) > self._amount.context:
            raise QuantError(
                f"a row has {len(row)} tokens and the model's context is {self._amount.context}; set seq_len"
            )
        return row

    def _cut(self, row: torch.Tensor) -> torch.Tensor:
        self._trimmed += len(row) > self._amount.length
        return row[: self._amount.length]

    def _given(self, ids: Any, mask: Any) -> Iterator[torch.Tensor]:
        nested = getattr(ids, "ndim", 0) == 2 or (isinstance(ids, list | tuple) and ids and hasattr(ids[0], "__len__"))
        rows, masks = (ids, mask) if nested else ([ids], None if mask is None else [mask])
        if masks is not None and (not hasattr(masks, "__len__") or len(masks) != len(rows)):
            raise QuantError("attention_mask and input_ids have different shapes")
        for number, values in enumerate(rows):
            row = _vector("input_ids", values)
            if len(row) and (row.is_floating_point() or row.dtype == torch.bool):
                raise QuantError(f"input_ids are {row.dtype}; they must be integers")
            row = row.long()
            if masks is not None:
                keep = _vector("attention_mask", masks[number])
                if keep.shape != row.shape:
                    raise QuantError("attention_mask and input_ids have different shapes")
                row = row[keep != 0]
            yield self._cut(row) if self._amount.seq_len else row

    def _encode(self, text: str) -> torch.Tensor:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise QuantError(f"the text holds half a surrogate pair at character {error.start}") from error
        ids = self._tokenizer()(text, add_special_tokens=False, verbose=False)["input_ids"]
        return torch.tensor(ids, dtype=torch.int64, device="cpu")

    def _conversation(self, messages: Any) -> Iterator[torch.Tensor]:
        if not isinstance(messages, list | tuple) or not all(isinstance(turn, Mapping) for turn in messages):
            raise QuantError("'messages' must be a list of objects with a 'role' and a 'content'")
        turns = [_lowered(turn) for turn in messages]
        if not all(isinstance(turn.get("role"), str) and ("content" in turn or "tool_calls" in turn) for turn in turns):
            raise QuantError("every message needs a 'role' and a 'content'")
        if not self._tokenizer().chat_template:
            raise QuantError("it is a conversation, but the model has no chat template; pass 'text' instead")
        turns = [turn | {"role": turn["role"].strip().lower()} for turn in turns]
        try:
            text = self._tokenizer().apply_chat_template(turns, tokenize=False)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise QuantError(f"the model's chat template refuses it: {first_line(error)}") from error
        row, start = self._encode(text), self._start
        yield self._cut(row if torch.equal(row[: len(start)], start) else torch.cat([start, row]))

    @functools.cached_property
    def _start(self) -> torch.Tensor:
        """The start token, if the tokenizer puts one before plain text."""
        tokenizer = self._tokenizer()
        first = tokenizer("a")["input_ids"][:1] if self._start_token else []
        is_start = first == [tokenizer.bos_token_id] and first != self._encode("a")[:1].tolist()
        return torch.tensor(first if is_start else [], dtype=torch.int64, device="cpu")

    def _text(self, text: Any) -> Iterator[torch.Tensor]:
        if isinstance(text, list | tuple) and all(isinstance(part, str) for part in text):  # a batch
            yield from itertools.chain.from_iterable(map(self._text, text))
            return
        if not isinstance(text, str):
            raise QuantError(f"'text' is a {type(text).__name__}; it must be a string")
        if not text.strip():
            return
        needed = self._amount.count * self._amount.length + _SETTLED_TOKENS
        characters = 8 * needed
        while len(ids := self._encode(text[:characters])) < needed and characters < len(text):
            characters *= 2
        start = self._start
        if torch.equal(ids[: len(start)], start):
            ids = ids[len(start) :]
        yield from (torch.cat([start, part]) for part in ids.split(self._amount.length - len(start)) if len(part))


def _vector(name: str, values: Any) -> torch.Tensor:
    try:
        vector = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise QuantError(f"{name} must be a row, or rows, of whole numbers ({first_line(error)})") from error
    if vector.ndim != 1:
        raise QuantError(f"{name} must be a row, or rows, of whole numbers; a row has shape {list(vector.shape)}")
    return vector


def batched(rows: Iterable[torch.Tensor], tokens: int) -> list[torch.Tensor]:
    """Stacks rows of equal length, up to about so many tokens a batch."""
    return [
        batch
        for length, equal in itertools.groupby(sorted(rows, key=len), key=len)
        for batch in torch.stack(list(equal)).split(max(1, tokens // length))
    ]
