import json
from dataclasses import replace
from pathlib import Path

import pytest

import workbench
from tests.views.hostile import with_markup
from workbench.views.saving import KINDS, check_replaceable, save

STORED = Path(__file__).parents[1] / "stored"
USERS_FILES = [
    b"model: org/m\napi-key: x\n",
    b"# My model\n",
    b"## Quantization\n\nWe chose FP8.\n",
    b"<!doctype html><title>Mine</title></html>",
    json.dumps(["a prompt"], indent=2).encode() + b"\n",
    json.dumps(["lm_head", "re:mine"], indent=2).encode() + b"\n",
    b'{"schema_version": 1}',
    (STORED / "2/reference.kl").read_bytes(),
]


@pytest.fixture(scope="module")
def result():
    return workbench.load_result(STORED / "2/results/plan.json")


@pytest.mark.parametrize("kind", KINDS)
def test_an_output_replaces_an_empty_file_or_its_own_kind_and_nothing_else(result, tmp_path, kind):
    (path := tmp_path / "file").touch()
    save(result, kind, path)
    save(result, kind, path)
    assert path.read_text() == KINDS[kind].text(result, False)
    others = [other.text(result, False).encode() for name, other in KINDS.items() if name != kind]
    for content in (*others, *USERS_FILES):
        path.write_bytes(content)
        with pytest.raises(workbench.WorkbenchError, match="file holds something other"):
            save(result, kind, path)
        assert path.read_bytes() == content


@pytest.mark.parametrize("kind", ["card", "markdown"])
def test_a_bullet_that_was_added_anywhere_is_kept(result, tmp_path, kind):
    lines = KINDS[kind].text(result, False).splitlines(keepends=True)
    for at in range(len(lines) + 1):
        (tmp_path / "file").write_text("".join([*lines[:at], "- We calibrated on our own data.\n", *lines[at:]]))
        with pytest.raises(workbench.WorkbenchError):
            check_replaceable(tmp_path / "file", kind)


def test_what_earlier_releases_wrote_is_recognised():
    for kind, pattern in (("json", "*/results/*.json"), ("plan", "*/plans/*.json")):
        assert all(KINDS[kind].recognises(path.read_text()) for path in STORED.glob(pattern))


@pytest.mark.parametrize("path", sorted(STORED.glob("*/results/*.json")), ids=lambda path: path.stem)
def test_the_summary_and_card_of_any_result_are_recognised(path):
    saved = workbench.load_result(path)
    for result in (saved, replace(with_markup(saved), versions=saved.versions)):
        kinds = ("markdown",) if result.traced else ("markdown", "card")
        assert all(KINDS[kind].recognises(KINDS[kind].text(result, True)) for kind in kinds)


def test_an_ignore_list_is_plain_json_and_is_kept_once_edited(result, tmp_path):
    save(result, "ignore_list", path := tmp_path / "ignore.json")
    assert json.loads(path.read_text()) == result.ignore
    path.write_text(path.read_text().replace("lm_head", "mine"))
    with pytest.raises(workbench.WorkbenchError):
        check_replaceable(path, "ignore_list")
