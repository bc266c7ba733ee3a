"""What import-linter cannot see: knowledge of an engine or a format that needs no import."""

import re

import pytest

from tests.needs import ROOT

PACKAGE = ROOT / "workbench"
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text()
    for path in PACKAGE.rglob("*")
    if path.suffix in (".py", ".html", ".js")
}


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"(?i)vllm", ("engines/vllm/", "engines/__init__.py")),
        (r"(?i)sglang", ("engines/sglang/", "engines/__init__.py")),
        (r"E4M3|float8_|\b448\b", ("formats/", "checkpoint/tensors.py", "engines/vllm/")),
        (r"\bw3\b|w\[123\]", ("checkpoint/names.py",)),
        (r"\b1\.7\b", ("thresholds.py",)),
    ],
)
def test_it_is_known_in_one_place(pattern, homes):
    found = [name for name, text in SOURCES.items() if re.search(pattern, text)]
    assert found and [name for name in found if not name.startswith(homes)] == []
