"""The rules of docs/architecture.md that a search of the imports can check."""

import re
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parent.parent / "packages"
LEVELS = {"formats": 0, "calibration": 1, "models": 1, "methods": 1, "runtime": 2, "pipeline": 2, "cli": 3}


@pytest.mark.parametrize("part", LEVELS)
def test_imports_point_one_way(part):
    files = list((PACKAGES / "quant-core/src/quant_core" / part).glob("*.py"))
    imported = {name for file in files for name in re.findall(r"^from \.\.([a-z]\w*)", file.read_text(), re.MULTILINE)}
    assert files
    assert [name for name in imported if LEVELS[name] > LEVELS[part]] == []


@pytest.mark.parametrize("package", [path.name for path in PACKAGES.iterdir() if path.name != "quant-core"])
def test_other_packages_never_import_the_core_or_include_torch(package):
    files = [file for file in (PACKAGES / package).rglob("*.*") if file.suffix in (".py", ".h", ".cpp", ".cu", ".cuh")]
    assert files
    assert [f for f in files if re.search(r"(import|from) quant_core|include <(torch|ATen|c10)", f.read_text())] == []
