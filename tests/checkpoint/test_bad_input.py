"""A checkpoint as people really bring it gives the clean one's result, and a damaged one gives one message."""

import json
import os
import struct

import pytest

import workbench
from tests.checkpoint.listings import fp8_moe, shard_bytes, split_shard

INDEX, FIRST, SECOND = "model.safetensors.index.json", *(f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4000000000\n"


@pytest.fixture
def folder(tmp_path):
    listing = fp8_moe()
    listing.ignore_list().remove("model.layers.1.mlp.gate")  # so that there is a result to lose
    return listing.write(tmp_path / "modèle 模型", shards=2)


def outcome(source):
    result = workbench.audit(source, engine="rules")
    return result.findings, sorted(result.modules, key=lambda row: row.name)


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_header(path, change):
    header, data = split_shard(path)
    change(header)
    path.write_bytes(shard_bytes(header, data))


def ignoring(entry):
    return lambda f: edit_json(f / "config.json", lambda c: c["quantization_config"].update(ignored_layers=[entry]))


def indexing(shard):
    return lambda f: edit_json(f / INDEX, lambda index: index["weight_map"].update(stray=shard))


def only(name):
    def change(folder):
        for file in (INDEX, FIRST, SECOND):
            (folder / file).unlink()
        (folder / name).write_bytes(b"never read")

    return change


def into_blobs(folder):
    blobs = folder.with_name("blobs")
    blobs.mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")


HARMLESS = {
    "hub-cache links": into_blobs,
    "no index": lambda f: (f / INDEX).unlink(),
    "adapter beside an index": lambda f: (f / "adapter_model.safetensors").write_bytes(b"never read"),
    "Finder's shadow files": lambda f: (f / INDEX).rename(f / f"._{FIRST}"),
    "CRLF": lambda f: [rewrite(f / name, lambda raw: raw.replace(b"\n", b"\r\n")) for name in ("config.json", INDEX)],
}
# We read past these, and the engine does not.
UNLOADABLE = {
    "stale index": lambda f: rewrite(f / INDEX, lambda raw: raw.replace(b"of-00002", b"of-00009")),
    "adapter and no index": lambda f: (f / INDEX).rename(f / "adapter_model.safetensors"),
    "trailing bytes": lambda f: rewrite(f / SECOND, lambda raw: raw + bytes(16)),
    "BOM": lambda f: [rewrite(f / name, lambda raw: b"\xef\xbb\xbf" + raw) for name in ("config.json", INDEX)],
    "UTF-16 from PowerShell": lambda f: rewrite(f / "config.json", lambda raw: raw.decode().encode("utf-16")),
}


@pytest.mark.parametrize("oddity", HARMLESS)
def test_an_oddity_changes_nothing(folder, oddity):
    clean = outcome(folder)
    HARMLESS[oddity](folder)
    assert clean[0] and outcome(folder) == clean


@pytest.mark.parametrize("oddity", UNLOADABLE)
def test_a_file_that_the_engine_refuses_is_one_more_error_and_fix_mends_it(folder, oddity, tmp_path):
    findings, modules = outcome(folder)
    UNLOADABLE[oddity](folder)
    (first, *others), rows = outcome(folder)
    assert (first.code, first.severity, others, rows) == ("unloadable-file", "error", findings, modules)
    assert workbench.fix(folder, tmp_path / "fixed", values=False, engine="rules").status == "sound"
    assert outcome(tmp_path / "fixed")[0] == []


def test_a_consolidated_file_is_what_gets_audited_since_the_engine_prefers_it(folder):
    (folder / "consolidated.safetensors").write_bytes((folder / FIRST).read_bytes())
    assert "missing-tensor" in {found.code for found in outcome(folder)[0]}


def test_weights_in_mistrals_own_format_leave_the_verdict_open(tmp_path):
    fp8_moe().write(tmp_path, shards=2)
    (tmp_path / "consolidated.safetensors").write_bytes(b"never read")
    (tmp_path / "params.json").write_text("{}")
    result = workbench.audit(tmp_path, engine="rules")
    assert result.status == "undecided" and "consolidated.safetensors" in result.verdict


def test_any_file_of_the_folder_names_it(folder, monkeypatch):
    clean = outcome(folder)
    into_blobs(folder)
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder)
    for source in (folder / "config.json", folder / SECOND, f"~/{folder.name}/", ".", "config.json"):
        assert outcome(source) == clean


DAMAGE = {
    "cut download": (lambda f: rewrite(f / SECOND, lambda raw: raw[:-1]), SECOND, "cut short"),
    "cut in the header": (lambda f: rewrite(f / SECOND, lambda raw: raw[:40]), SECOND, "cut short"),
    "LFS pointer": (lambda f: (f / FIRST).write_bytes(POINTER), FIRST, "git lfs pull"),
    "LFS pointer for the index": (lambda f: (f / INDEX).write_bytes(POINTER), INDEX, "git lfs pull"),
    "empty shard": (lambda f: (f / FIRST).write_bytes(b""), FIRST, "empty"),
    "empty config": (lambda f: (f / "config.json").write_text("\n"), "config.json", "empty"),
    "no config": (lambda f: (f / "config.json").unlink(), "config.json", "has no"),
    "error page": (lambda f: (f / FIRST).write_text("<!doctype html>"), FIRST, "not a safetensors file"),
    "no shards": (lambda f: [(f / name).unlink() for name in (FIRST, SECOND)], FIRST, "all missing"),
    "tensor twice": (lambda f: (f / SECOND).write_bytes((f / FIRST).read_bytes()), SECOND, "in two shards"),
    "broken JSON": (lambda f: (f / "config.json").write_text('{\n"a": 1,\n}'), "config.json", "line "),
    "deep JSON": (lambda f: (f / "config.json").write_text('{"a":' * 10**5), "config.json", "nested past the limit"),
    "pickles only": (only("pytorch_model.bin"), "pytorch_model.bin", "never loaded"),
    "GGUF only": (only("model-q8.gguf"), "model-q8.gguf", "GGUF"),
    "index upward": (indexing("../other.safetensors"), INDEX, "outside"),
    "index absolute": (indexing("/other.safetensors"), INDEX, "outside"),
    "huge header": (lambda f: (f / FIRST).write_bytes(struct.pack("<Q", 10**8 + 1)), FIRST, "limit of 100 MB"),
    "unknown dtype": (
        lambda f: edit_header(f / FIRST, lambda header: header["model.embed_tokens.weight"].update(dtype="F9")),
        FIRST,
        "unknown dtype",
    ),
    "pipe": (lambda f: [(f / FIRST).unlink(), os.mkfifo(f / FIRST)], FIRST, "not a regular file"),
    "invalid pattern": (ignoring("re:mlp.(gate"), "config.json", "not a valid regular expression"),
    "runaway pattern": (ignoring(r"re:(.|..|\w)*(.*)*(\2\1)*\d{9}"), "config.json", "runs away"),
    "entry that is no name": (ignoring(7), "config.json", "list of names"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_gets_a_message_with_the_file_and_the_cause(folder, damage):
    change, file, cause = DAMAGE[damage]
    change(folder)
    with pytest.raises(workbench.WorkbenchError) as raised:
        outcome(folder)
    assert file in str(raised.value) and cause in str(raised.value)


def test_the_parent_of_a_checkpoint_gets_a_pointer(folder):
    with pytest.raises(workbench.WorkbenchError, match=f"Did you mean .*{folder.name}"):
        outcome(folder.parent)


def test_a_models_own_code_is_never_run(folder):
    own = {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoConfig": "own.Config"}}
    edit_json(folder / "config.json", lambda config: config.update(own))
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    with pytest.raises(workbench.WorkbenchError, match="config.json needs remote code"):
        workbench.compare(folder, engine="rules")
    assert not (folder / "ran").exists()
