"""What import-linter cannot see: knowledge of an engine or a format that needs no import."""

import ast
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


PRIVATE_HOMES = {"transformers": "checkpoint/transformers_private.py", "torch": "runners/torch_private.py"}
NOT_THEIRS = {"_replace", "_asdict", "_fields", "_field_defaults", "_repr_mimebundle_"}  # named tuples' and Jupyter's


def private_names(text):
    """Private attributes of other objects, modules of torch's with an underscore, and any module of transformers'."""
    nodes = list(ast.walk(ast.parse(text)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        attributes = []
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            attributes = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            attributes = [node.args[1].value] if isinstance(node.args[1], ast.Constant) else []
        elif isinstance(node, ast.Import | ast.ImportFrom):
            pattern = r"(?:from|import) (?:transformers\.|(?:torch|transformers)\b.*[. ]_[a-zA-Z])"
            yield from re.findall(pattern, ast.unparse(node))
        yield from (name for name in attributes if re.match("_[a-zA-Z]", name) and name not in own | NOT_THEIRS)


def test_each_librarys_private_names_are_in_one_file():
    """A worker runs in its engine's Python, with that engine's torch and transformers."""
    ours = {name: text for name, text in SOURCES.items() if name.endswith(".py") and "/worker/" not in name}
    found = {name: names for name, text in ours.items() if (names := list(private_names(text)))}
    assert all(found.pop(home) for home in PRIVATE_HOMES.values())
    assert found == {}
