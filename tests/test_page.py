"""The page of `quant eval --report`."""

import base64
import json
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from test_command import TEXT, quant  # noqa: F401
from tiny_models import build, save, token_ids

import quant_core
from quant_core.runtime._evaluate import standard_error

NAME = "_<img src=x onerror=a>$^$&{{ 7*7 }}\u6a21\x1b"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    save(build("qwen3_moe"), folder / "in")
    (folder / "text.txt").write_text(TEXT)
    quant_core.quantize(folder / "in", folder / "out", quant_core.GPTQ(3.5), token_ids(), progress=False)
    return folder


@pytest.fixture
def evaluate(quant, home, monkeypatch):  # noqa: F811
    monkeypatch.chdir(home)
    return lambda *more: quant("eval", "--reference", "in", "--text", "text.txt", "--seq-len", 64, *more)


@pytest.mark.skipif(sys.platform == "win32", reason="needs any character in a file's name")
def test_it_holds_its_charts_and_names_stay_text(evaluate, home, tmp_path):
    (home / NAME).symlink_to(home / "out")
    code, printed = evaluate(NAME, "in", "--report", tmp_path / "page.html", "--json")
    quantized, same = json.loads(printed)
    assert (code, same["kl"], same["kl_standard_error"]) == (0, 0, 0)
    assert 0 < quantized["kl_standard_error"] < quantized["kl"] / 2
    page = Page(tmp_path / "page.html")
    assert NAME[:-1] in page.text
    assert f"{quantized['kl']:.5f}" in page.text
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    addresses = [attributes["src"].partition(",") for tag, attributes in page.tags if tag == "img"]
    assert [kind for kind, _, _ in addresses] == ["data:image/svg+xml;base64"] * 5
    texts = ["".join(ElementTree.fromstring(base64.b64decode(content)).itertext()) for _, _, content in addresses]
    assert NAME[-20:-1] in texts[0]
    assert "mlp.experts.*.up_proj" in texts[3]


def test_it_replaces_only_its_own_pages(evaluate, tmp_path):
    for _ in range(2):
        assert evaluate("out", "--rows", 1, "--report", tmp_path / "page.html")[0] == 0
    assert "is not a report" in evaluate("out", "--report", "text.txt")[0]
    assert "a folder that exists" in evaluate("out", "--report", tmp_path / "no/page.html")[0]
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]


def test_without_matplotlib_it_says_what_to_install(evaluate, monkeypatch):
    monkeypatch.delitem(sys.modules, "quant_core.cli._charts", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install '.[report]'" in evaluate("out", "--report", "page.html")[0]
    assert evaluate("out")[0] == 0


def test_the_standard_error_of_equal_rows_is_that_of_their_means():
    means = torch.rand(9, generator=torch.Generator().manual_seed(0))
    assert standard_error((means * 20).tolist(), [20] * 9) == pytest.approx(float(means.std()) / 3, rel=1e-4)
