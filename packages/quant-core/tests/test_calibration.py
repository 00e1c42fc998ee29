import csv
import io
import itertools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from tiny_models import VOCABULARY, error, token_ids, tokenizer

from quant_core import QuantError
from quant_core.calibration import _files
from quant_core.calibration._rows import Amount, RowMaker, batched
from quant_core.calibration._statistics import Accumulator

PLAIN, WITH_START = tokenizer(), tokenizer(start_token=True)
TEXTS = ['One, "two"; three.\nA second line', "Größe → 大きさ", "short"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def rows_of(data, rows=None, seq_len=None, using=PLAIN):
    maker = RowMaker(lambda: using, VOCABULARY, Amount(rows, seq_len, 8, 24, 64), start_token=True)
    return [row.tolist() for row in maker.rows(data)]


def table(records, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(records)
    return buffer.getvalue()


FILES = {
    "a.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in TEXTS),
    "blank.JSONL": "\n \n".join(json.dumps({"id": 1, "Text": text}, ensure_ascii=False) for text in TEXTS),
    "objects.json": json.dumps([{"text": text} for text in [*TEXTS, "", None]], indent=2),
    "strings.json": json.dumps(TEXTS),
    "columns.json": json.dumps({"text": TEXTS}),
    "a.csv": table([["id", "text"], *enumerate(TEXTS)]),
    "one-column.csv": table([["text"], *([text] for text in TEXTS)]),
    "excel.CSV": "sep=;\nMy data\n\n" + table([[" TEXT ", "id"], ["", ""], *zip(TEXTS, "123", strict=True)], ";"),
    "spaced.csv": "id, text\n" + "".join(f"1, {table([[text]])}" for text in TEXTS),
    "a.tsv": table([["id", "text"], *enumerate(TEXTS)], "\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r"), ("utf-32", "\n")],
)
def test_equal_text_gives_equal_rows(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert rows_of(tmp_path / name) == rows_of(TEXTS)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text(st.sampled_from('ab ,;"\n|\t\\é'), min_size=1), min_size=1, max_size=4), st.sampled_from(",;\t")
)
def test_any_text_survives_a_table(tmp_path_factory, texts, delimiter):
    texts = [text + "x" for text in texts]
    path = tmp_path_factory.mktemp("table") / "data.csv"
    path.write_text(table([["n", "text"], *enumerate(texts)], delimiter), encoding="utf-8")
    assert rows_of(path) == rows_of(texts)


def test_python_forms_agree(tmp_path):
    expected = rows_of(TEXTS)
    (tmp_path / "first.txt").write_text(TEXTS[0], newline="\r\n")
    assert rows_of(iter(TEXTS)) == rows_of({"text": text} for text in TEXTS) == expected
    assert rows_of([tmp_path / "first.txt", *TEXTS[1:]]) == expected
    assert rows_of({"messages": [], "text": text} for text in TEXTS) == expected
    assert rows_of(expected) == rows_of([{"input_ids": torch.tensor(row)} for row in expected]) == expected


def test_a_long_text_is_cut_into_consecutive_rows():
    text = "The quick brown fox. " * 5000
    assert rows_of([text], rows=5, seq_len=10) == torch.tensor(PLAIN(text)["input_ids"][:50]).view(5, 10).tolist()
    assert [len(row) for row in rows_of([text])] == [24] * 8


def test_endless_data_stops_at_the_default_amount():
    assert sum(map(len, rows_of(itertools.repeat("abcd")))) == 8 * 24
    assert sum(map(len, rows_of(itertools.repeat([5, 6])))) == 8 * 24


def test_ids_are_used_exactly_as_given(tmp_path):
    ids = token_ids(20, 40)
    save_file({"input_ids": ids.int()}, tmp_path / "ids.safetensors")
    assert (
        rows_of(tmp_path / "ids.safetensors", using=WITH_START) == rows_of(ids) == rows_of(ids.numpy()) == ids.tolist()
    )
    assert rows_of(ids, rows=2, seq_len=8) == ids[:2, :8].tolist()


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_dropped(side):
    batch = PLAIN(["a longer text", "short"], padding=True, padding_side=side, return_tensors="pt")
    assert rows_of(batch) == rows_of([batch]) == rows_of(["a longer text", "short"])


@pytest.mark.parametrize("using", [PLAIN, WITH_START])
def test_each_conversation_is_one_row_with_one_start_token(tmp_path, using):
    expected = [1, *PLAIN("[user]Hi[assistant]Hello")["input_ids"]]
    (tmp_path / "chat.jsonl").write_text((json.dumps({"messages": CHAT}) + "\n") * 2)
    (tmp_path / "chat.csv").write_text(table([["messages"], [json.dumps(CHAT)], [json.dumps(CHAT)]]))
    for data in ([CHAT, {"messages": CHAT}], tmp_path / "chat.jsonl", tmp_path / "chat.csv"):
        assert rows_of(data, seq_len=40, using=using) == [expected] * 2
    assert rows_of(CHAT, seq_len=40, using=using) == [expected]


def test_text_rows_get_the_start_token_that_the_tokenizer_adds():
    assert [(row[0], row.count(1), len(row)) for row in rows_of(["x" * 14], seq_len=8, using=WITH_START)] == [
        (1, 1, 8)
    ] * 2


def test_trimming_is_stated(caplog):
    rows_of([CHAT], seq_len=5)
    assert "cut to their first 5 tokens" in caplog.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no text or tokens"),
        (["", "  \n"], "no text or tokens"),
        ([[1, 2], [3, VOCABULARY]], f"item 2: the token id {VOCABULARY} is outside"),
        ([[-100]], "-100 is outside"),
        (token_ids(1, 65), "context is 64"),
        (torch.zeros(2, 4), "must be integers"),
        (torch.zeros(2, 2, 2).long(), "a row, or rows"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "different shapes"),
        ([{"prompt": "a"}], "has the fields prompt"),
        ([{"text": 5}], "must be a string"),
        ([{"text": "\ud800"}], "surrogate"),
        ([{"messages": [{"from": "human"}]}], "'role' and a 'content'"),
        ("missing.txt", "there is no file"),
        ("Some text,\nnot a path", "list of strings"),
        ([__file__], "names a file; pass Path"),
        (7, "path or an iterable"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(QuantError, match=message):
        rows_of(data)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9", "line 2: byte 0xe9"),
        ("a.txt", b"The sky is blue.\x00\nIt is.", "line 1: a NUL"),
        ("a.parquet", b"PAR1\x00", "binary"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: invalid JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', "line 3: it has the fields body"),
        ("a.json", b"[" * 200000, "nested"),
        ("a.csv", b"id,body\n1,a", "names a column 'text'"),
        ("a.csv", b"text\none, two", "line 2 has more cells"),
        ("a.csv", b'text\n"never closed\nmore', "invalid CSV"),
        ("a.csv", b"text,Text\na,b", "more than one column"),
        ("a.safetensors", b"nonsense", "not a valid safetensors"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(QuantError, match=message):
        rows_of(tmp_path / name)


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "MAX_BYTES", 3)
    (tmp_path / "a.txt").write_text("long")
    with pytest.raises(QuantError, match="larger than the limit"):
        rows_of(tmp_path / "a.txt")
    with pytest.raises(QuantError, match="context is 64"):
        rows_of(TEXTS, seq_len=65)
    with pytest.raises(QuantError, match="rows is 0"):
        rows_of(TEXTS, rows=0)


def test_batches_hold_every_row_once_without_padding():
    rows = [torch.arange(length) + start for start, length in enumerate([5, 9, 5, 5, 30, 9])]
    batches = batched(rows, 12)
    assert sorted(row.tolist() for batch in batches for row in batch) == sorted(row.tolist() for row in rows)
    assert [tuple(batch.shape) for batch in batches] == [(2, 5), (1, 5), (1, 9), (1, 9), (1, 30)]


@pytest.mark.parametrize("outputs", [20, 400])
@pytest.mark.parametrize("batch", [7, 100])
def test_statistics_are_the_defined_sums_at_any_batch_size(outputs, batch):
    torch.manual_seed(0)
    x, original, weight, gap = (
        torch.randn(100, 300),
        torch.randn(100, 300),
        torch.randn(300, outputs),
        torch.randn(100, outputs),
    )
    sums = Accumulator({"adds": weight, "plain": weight}, drift=True, residual="adds")
    for x_part, original_part, gap_part in zip(x.split(batch), original.split(batch), gap.split(batch), strict=True):
        sums.add(x_part, original_part, gap_part)
    assert sums.statistics("adds").tokens == 100
    assert error(sums.statistics("adds").hessian, x.T @ x / 100) < 1e-5
    assert error(sums.statistics("adds").drift, x.T @ ((original - x) @ weight + gap) / 100) < 1e-5
    assert error(sums.statistics("plain").drift, x.T @ (original - x) @ weight / 100) < 1e-5
