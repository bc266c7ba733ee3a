import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors import safe_open

import workbench
from tests import needs
from tests.faults import FAULTS
from tests.models import edited, tensors_of
from workbench.checkpoint import writer
from workbench.checkpoint.sources import open_checkpoint

KILLED_WHILE_WRITING = """
import os, signal, sys, workbench
def progress(task, done, total):
    if task == "Writing" and done > total // 2:
        os.kill(os.getpid(), int(sys.argv[3]))
workbench.quantize(sys.argv[1], sys.argv[2], progress=progress)
"""


def test_kill_in_mid_export_leaves_no_output_and_a_rerun_succeeds(demo_bf16, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, demo_bf16, tmp_path / "out", "9"])
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    assert workbench.quantize(demo_bf16, tmp_path / "out").ok
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_termination_in_mid_export_leaves_nothing(demo_bf16, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, demo_bf16, tmp_path / "out", "15"]).returncode
    assert list(tmp_path.iterdir()) == []


def test_writing_over_an_export_leaves_the_source_alone(demo_fp8, tmp_path):
    source = edited(demo_fp8, tmp_path / "source", FAULTS["list_hidden"].plant)
    before = {path.name: path.read_bytes() for path in source.iterdir()}
    workbench.fix(source, tmp_path / "fixed", engine="rules")
    for path in (tmp_path / "fixed").iterdir():
        path.write_bytes(b"as by cp")
    assert {path.name: path.read_bytes() for path in source.iterdir()} == before


def test_a_way_through_the_source_makes_no_folder_there(demo_fp8, tmp_path):
    source = shutil.copytree(demo_fp8, tmp_path / "source")
    workbench.fix(source, source / "new/../../out", engine="rules")
    assert (tmp_path / "out/config.json").exists() and not (source / "new").exists()


@pytest.mark.parametrize("out", ["/proc/nowhere/out", "~nosuchuser/x"])
def test_a_place_that_cannot_be_written_is_called_that(demo_fp8, out):
    with pytest.raises(workbench.WorkbenchError, match="be written|nosuchuser") as refusal:
        workbench.fix(demo_fp8, out, engine="rules")
    assert "another process" not in str(refusal.value)


def test_disk_filling_up_in_mid_export_leaves_nothing_and_a_rerun_succeeds(demo_bf16, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))  # writes past this fail as on a full disk
    try:
        with pytest.raises(workbench.WorkbenchError, match="could not be written.*Nothing was kept"):
            workbench.quantize(demo_bf16, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []
    assert workbench.quantize(demo_bf16, tmp_path / "out").ok


def test_free_space_is_checked_first(demo_bf16, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(workbench.WorkbenchError, match="free space"):
        workbench.quantize(demo_bf16, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_existing_folder_and_one_inside_the_source_are_refused(demo_fp8, tmp_path):
    source = edited(demo_fp8, tmp_path / "source", FAULTS["list_hidden"].plant)
    (tmp_path / "alias").symlink_to(source)
    for out, words in ((tmp_path, "already exists"), (source / "new", "inside"), (tmp_path / "alias/a/b", "inside")):
        with pytest.raises(workbench.WorkbenchError, match=words):
            workbench.fix(source, out, engine="rules")
    assert not any(path.is_dir() for path in source.iterdir())


def test_shards_have_a_true_index_and_the_tokenizer_comes_along(demo_bf16, demo_fp8, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1_000_000)
    workbench.quantize(demo_bf16, tmp_path / "out", pow2_scales=False)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    shards = sorted((tmp_path / "out").glob("*.safetensors"))
    assert len(shards) > 2
    assert index["weight_map"] == {name: s.name for s in shards for name in safe_open(s, "pt").keys()}  # noqa: SIM118
    written, whole = tensors_of(tmp_path / "out"), tensors_of(demo_fp8)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in written.values())
    assert all(torch.equal(written[name].float(), whole[name].float()) for name in whole)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (demo_bf16 / "tokenizer.json").read_bytes()


def test_linked_config_only_fix_of_deepseek_takes_next_to_no_disk(tmp_path):
    (listing,) = needs.shared("checkpoints").glob("*DeepSeek-V3.2*/tensors.tsv.gz")
    source = needs.sparse_checkpoint(listing.parent.name, tmp_path / "deepseek")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"]["modules_to_not_convert"] = ["model.layers.3.self_attn.o_proj"]
    (source / "config.json").write_text(json.dumps(config))
    result = workbench.fix(source, tmp_path / "fixed", engine="rules", link=True)
    assert result.ok and not result.before.ok
    assert sum(path.stat().st_size for path in (tmp_path / "fixed").iterdir()) > 600e9
    assert sum(path.stat().st_size for path in (tmp_path / "fixed").iterdir() if path.stat().st_nlink == 1) < 20e6
    assert open_checkpoint(tmp_path / "fixed").tensors.keys() == open_checkpoint(source).tensors.keys()


@pytest.mark.parametrize("failure", [None, OSError("not supported")])
def test_flushing_on_the_way_changes_no_byte(demo_bf16, tmp_path, monkeypatch, failure):
    workbench.quantize(demo_bf16, tmp_path / "at-once")
    monkeypatch.setattr(writer, "FLUSH_BYTES", 100_000)
    advise = mock.Mock(wraps=getattr(os, "posix_fadvise", None), side_effect=failure)
    monkeypatch.setattr(os, "posix_fadvise", advise, raising=False)
    workbench.quantize(demo_bf16, tmp_path / "flushed")
    assert advise.call_count > 5
    for path in (tmp_path / "at-once").iterdir():
        assert path.read_bytes() == (tmp_path / "flushed" / path.name).read_bytes()
