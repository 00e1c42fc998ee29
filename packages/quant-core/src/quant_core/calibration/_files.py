"""Reads a calibration or evaluation file into records, whichever way it was saved."""

import codecs
import csv
import io
import itertools
import json
import numbers
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from .._errors import QuantError

MAX_BYTES = 1 << 30
FIELDS = ("input_ids", "messages", "text")
_HEADER_ROWS = 20
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_SEPARATORS = ",;\t|"
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

Record = tuple[str, object]
"""Where it stands in its file, and its content."""


def read_records(path: Path) -> Iterator[Record]:
    if not path.exists() or path.is_dir():
        raise QuantError(f"{path} is a folder, not a file" if path.is_dir() else f"there is no file {path}")
    if path.stat().st_size > MAX_BYTES:
        raise QuantError(f"{path} is larger than the limit of 1 GiB; only its start would be used, so pass a part")
    kind = path.suffix.lower()
    if kind == ".safetensors":
        try:
            return iter([(str(path), load_file(path))])
        except SafetensorError as error:
            raise QuantError(f"{path} is not a valid safetensors file: {error}") from error
    text = _decode(path)
    if kind in (".json", ".jsonl", ".ndjson"):
        return _json_records(path, text)
    if kind in (".csv", ".tsv"):
        return _table_records(path, text)
    return iter([(str(path), text)])


def _encoding(data: bytes) -> str:
    for mark, encoding in _BOMS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    # UTF-16 without a mark: spaces and Latin letters leave many zeros, all on one side.
    if max(even, odd) > max(10 * min(even, odd), min(len(data), 4096) // 40, 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def _decode(path: Path) -> str:
    data = path.read_bytes()
    advice = "save it as UTF-8 text, JSON, JSON Lines or CSV"
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"%PDF", b"\x93NUMPY")):
        raise QuantError(f"{path} is an archive or a binary file; {advice}")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise QuantError(
            f"{path}, line {line}: byte {data[error.start]:#04x} is not {error.encoding}; {advice}"
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise QuantError(f"{path}, line {line}: a NUL character, as in binary data; {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _json_records(path: Path, text: str) -> Iterator[Record]:
    """Any run of JSON values: one document, or one per line. A top-level array is a list of records."""
    decoder, line, end = json.JSONDecoder(), 1, 0
    while match := _NOT_BLANK.search(text, end):
        line += text.count("\n", end, match.start())
        try:
            value, end = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            raise QuantError(f"{path}, line {error.lineno}: invalid JSON ({error.msg})") from error
        except RecursionError:
            raise QuantError(f"{path}, line {line}: the JSON is nested too deeply") from None
        except ValueError as error:
            raise QuantError(f"{path}, line {line}: {error}") from error
        if isinstance(value, list) and value and not is_one_record(value[0]):
            yield from ((f"{path}, record {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", match.start(), end)


def is_one_record(first_item: object) -> bool:
    """Whether a list that starts so is one row of ids or one conversation, not a list of records."""
    if isinstance(first_item, Mapping):
        keys = {str(key).strip().lower() for key in first_item}
        return "role" in keys and keys.isdisjoint(FIELDS)
    return isinstance(first_item, numbers.Number)


def _header(path: Path, text: str) -> tuple[str, int, bool]:
    """The separator, how many rows stand before the header, and whether spaces follow separators."""
    found = []
    for separator in _SEPARATORS:
        rows = csv.reader(io.StringIO(text[:65536]), delimiter=separator)
        for number, cells in enumerate(itertools.islice(rows, _HEADER_ROWS)):
            if any(cell.strip(' \t"').lower() in FIELDS for cell in cells):
                found.append((number, -len(cells), separator, any(cell.startswith(" ") for cell in cells[1:])))
                break
    if not found:
        raise QuantError(f"{path}: none of the first {_HEADER_ROWS} rows names a column 'text' or 'messages'")
    number, negative_width, separator, spaced = min(found, key=lambda candidate: candidate[:2])
    return ("\t" if negative_width == -1 and path.suffix.lower() == ".tsv" else separator), number, spaced


def _table_records(path: Path, text: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    separator, skipped, spaced = _header(path, text)
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        names = [cell.strip().lower() for cell in next(itertools.islice(rows, skipped, None))]
        if repeated := [field for field in FIELDS if names.count(field) > 1]:
            raise QuantError(f"{path}: more than one column is named '{repeated[0]}'")
        for cells in rows:
            where = f"{path}, line {rows.line_num}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise QuantError(f"{where} has more cells than the header; put text with {separator!r} in quotes")
            filled = {name: cell for name, cell in zip(names, cells, strict=False) if name in FIELDS and cell.strip()}
            if filled and [cell.strip().lower() for cell in cells] != names:
                yield (
                    where,
                    {name: cell if name == "text" else _json_cell(where, cell) for name, cell in filled.items()},
                )
    except csv.Error as error:
        raise QuantError(f"{path}, line {rows.line_num}: invalid CSV ({error})") from error


def _json_cell(where: str, cell: str) -> object:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise QuantError(f"{where}: a 'messages' or 'input_ids' cell must hold JSON") from error
