"""A recorded reference, the limits on KL, and the model card."""

import errno
import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import yaml

import workbench
from tests import needs
from tests.models import edited, problems, reconfigured, tiny_model
from workbench.measure.regression import change_between
from workbench.runners.recording_file import read_recording

QUICK = {"engine": "rules", "tokens": 512, "device": "cpu"}
OLD_RECORDING = needs.ROOT / "tests/stored/2/reference.kl"


@pytest.fixture(scope="module")
def recording(demo_bf16, tmp_path_factory):
    path = tmp_path_factory.mktemp("record") / "reference.kl"
    workbench.record(demo_bf16, path, tokens=512, device="cpu")
    return path


@pytest.fixture(scope="module")
def baseline(demo_fp8, demo_bf16, tmp_path_factory):
    path = tmp_path_factory.mktemp("baseline") / "result.json"
    path.write_text(workbench.compare(demo_fp8, demo_bf16, **QUICK).to_json())
    return path


@pytest.fixture(scope="module")
def coarser(demo_bf16, tmp_path_factory):
    workbench.quantize(demo_bf16, out := tmp_path_factory.mktemp("coarser") / "int4", scheme="int4")
    return out


def test_a_recording_gives_the_figures_of_the_weights(demo_fp8, recording, baseline):
    recorded, direct = workbench.compare(demo_fp8, recording, **QUICK), workbench.load_result(baseline)
    assert recorded.status == "sound" and recorded.digests == direct.digests
    assert recorded.output.kl == pytest.approx(direct.output.kl, rel=0.02)
    for name in ("perplexity", "reference_perplexity", "top1_agreement"):
        assert getattr(recorded.output, name) == pytest.approx(getattr(direct.output, name), rel=0.01)


def test_a_recording_shows_a_fault_that_needs_a_reference(demo_fp8, recording, tmp_path):
    def change(tensors, _):
        for name in (name for name in tensors if name.endswith("down_proj.weight_scale_inv")):
            tensors[name] *= 2

    result = workbench.compare(edited(demo_fp8, tmp_path / "doubled", change), recording, **QUICK)
    assert list(problems(result)) == ["kl-out-of-range"]


def test_bad_recordings_get_one_message(demo_fp8, demo_bf16, recording, tmp_path):
    raw = recording.read_bytes()
    newer = raw.replace(b'"version":"2"', b'"version":"3"')
    for content, said in ((raw[:-9], "neither a checkpoint nor"), (b"", "neither"), (newer, "A newer")):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(workbench.WorkbenchError, match=f"bad .*{said}"):
            workbench.compare(demo_fp8, tmp_path / "bad", **QUICK)
    tiny_model("qwen3_moe", tmp_path / "other")
    with pytest.raises(workbench.WorkbenchError, match="recorded from another model"):
        workbench.compare(tmp_path / "other", recording, **QUICK)
    with pytest.raises(workbench.WorkbenchError, match="exists"):
        workbench.record(demo_bf16, recording)
    assert recording.read_bytes() == raw


@pytest.mark.parametrize("version", [1, 2])
def test_a_recording_with_a_hole_anywhere_is_refused_by_name(recording, tmp_path, version):
    raw = (recording if version == 2 else OLD_RECORDING).read_bytes()
    for start in [*range(0, len(raw) - 4096, len(raw) // 50), len(raw) - 4096]:
        (tmp_path / "holed.kl").write_bytes(raw[:start] + bytes(4096) + raw[start + 4096 :])
        with pytest.raises(workbench.WorkbenchError, match="holed.kl"):
            read_recording(tmp_path / "holed.kl", None)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "int4"])
@pytest.mark.slow
def test_a_recording_knows_what_each_4_bit_format_costs(demo_bf16, recording, tmp_path, scheme):
    def louder(tensors, _):
        tensors["model.norm.weight"] *= 2.5

    workbench.quantize(demo_bf16, tmp_path / "healthy", scheme=scheme)
    healthy = workbench.compare(tmp_path / "healthy", recording, **QUICK)
    assert healthy.status == "sound" and healthy.output.kl_expected == pytest.approx(healthy.output.kl, rel=0.25)
    faulty = workbench.compare(edited(tmp_path / "healthy", tmp_path / "faulty", louder), recording, **QUICK)
    assert list(problems(faulty)) == ["kl-out-of-range"] and not faulty.ok


def test_a_quantized_reference_is_recorded_with_what_4_bits_would_cost(demo_fp8, coarser, tmp_path):
    workbench.record(demo_fp8, tmp_path / "fp8.kl", tokens=256)
    assert workbench.compare(coarser, tmp_path / "fp8.kl", **QUICK).output.kl_expected > 0.01


def test_a_recording_of_version_1_leaves_open_what_it_does_not_hold(demo_fp8, coarser):
    for model, names in ((demo_fp8, {"config", "tokenizer"}), (coarser, {"config", "tokenizer", "outputs"})):
        result = workbench.compare(model, OLD_RECORDING, **QUICK)
        assert {check.name for check in result.coverage.checks if check.outcome == "not-run"} == names
        assert result.status == "undecided" and "run `record` again" in result.not_checked[0]


def test_a_recording_holds_no_path_of_the_machine_that_made_it(demo_bf16, tmp_path):
    workbench.record(reconfigured(demo_bf16, tmp_path / "m", _name_or_path="/home/me/m"), tmp_path / "m.kl", tokens=16)
    assert "/home/me" not in str(read_recording(tmp_path / "m.kl", None).reference.config)


def test_a_failed_recording_leaves_nothing_and_of_two_at_once_one_is_refused(demo_bf16, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(workbench.WorkbenchError, match="m.kl .*No space"):
        patch.setattr(os, "fsync", full)
        workbench.record(demo_bf16, tmp_path / "m.kl", tokens=16)
    assert not list(tmp_path.iterdir())
    with pytest.raises(workbench.WorkbenchError, match="exists"):
        workbench.record(
            demo_bf16, tmp_path / "m.kl", tokens=16, progress=lambda *_: (tmp_path / "m.kl").write_text("first")
        )
    assert (tmp_path / "m.kl").read_text() == "first"


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: saved["output"]["token_kl"].__setitem__(3, None),
        lambda saved: saved["output"]["token_kl"].__setitem__(3, -1),
        lambda saved: saved["output"]["token_kl"].__setitem__(3, 1000),
        lambda saved: saved["output"]["token_kl"].pop(),
        lambda saved: saved["findings"].append(
            {"code": "scale-gain", "severity": "error", "modules": [], "message": "x"}
        ),
    ],
)
def test_a_damaged_or_broken_baseline_is_refused_by_name(demo_fp8, recording, baseline, tmp_path, damage):
    damage(saved := json.loads(baseline.read_text()))
    (tmp_path / "old.json").write_text(json.dumps(saved))
    with pytest.raises(workbench.WorkbenchError, match="old.json cannot be a baseline"):
        workbench.compare(demo_fp8, recording, baseline=tmp_path / "old.json", **QUICK)


def test_a_rerun_passes_and_a_worse_model_fails(demo_fp8, coarser, recording, baseline):
    assert workbench.compare(demo_fp8, recording, baseline=baseline, max_kl=1, **QUICK).findings == []
    result = workbench.compare(coarser, recording, baseline=baseline, max_kl=0.001, **QUICK)
    assert {found.code for found in result.errors} == {"kl-regression", "kl-above-limit"}


def test_a_baseline_of_other_tokens_or_another_reference_is_refused(demo_fp8, demo_bf16, baseline, tmp_path):
    with pytest.raises(workbench.WorkbenchError, match="other tokens"):
        workbench.compare(demo_fp8, demo_bf16, baseline=baseline, **QUICK | {"tokens": 64})
    other = edited(demo_bf16, tmp_path / "other", lambda tensors, _: tensors["model.norm.weight"][:1].mul_(1.01))
    with pytest.raises(workbench.WorkbenchError, match="another reference"):
        workbench.compare(demo_fp8, other, baseline=baseline, **QUICK)
    with pytest.raises(workbench.WorkbenchError, match="give --reference"):
        workbench.compare(demo_fp8, max_kl=0.1, **QUICK)


def test_noise_is_rarely_called_a_regression():
    draw, alarms = np.random.default_rng(0), 0
    for _ in range(500):
        before, after = np.exp(draw.normal(-5, 1, 2048) + draw.normal(0, 1, (2, 2048)))
        for side in (before, after):  # in each, chance spoils one prompt
            side[draw.integers(32) * 64 :][:64] *= draw.uniform(1, 5)
        change = change_between(before, after)
        alarms += change.deviations > 0 and not change.is_noise
    assert alarms <= 5
    assert not change_between(before, 1.1 * before * np.exp(draw.normal(0, 0.5, 2048))).is_noise


@pytest.mark.slow
def test_the_documented_job_gates_and_writes_a_card(demo_fp8, coarser, recording, baseline, tmp_path):
    (job,) = re.findall(r"```yaml\n(.*?)```", (needs.ROOT / "docs" / "releases.md").read_text(), re.S)
    (line,) = (s["run"] for s in yaml.safe_load(job)["jobs"]["gate"]["steps"] if " compare " in s.get("run", ""))
    (tmp_path / "reference.kl").symlink_to(recording)
    (tmp_path / "baseline.json").symlink_to(baseline)
    for model, status in ((coarser, 1), (demo_fp8, 0)):
        words = shlex.split(line.replace("$MODEL", str(model)))[1:]
        done = subprocess.run([sys.executable, "-m", "workbench", *words, "--engine", "rules"], cwd=tmp_path)
        assert done.returncode == status
    card, output = (tmp_path / "card.md").read_text(), json.loads((tmp_path / "result.json").read_text())["output"]
    assert all(
        words in card for words in ("FP8", "router (3)", "±", f"{output['perplexity']:.3g}", "the reference has")
    )
    assert demo_fp8.parent.name not in card and "| `reference.kl`, a recording |" in card and "baseline" not in card


def test_a_card_never_replaces_other_text(demo_fp8, tmp_path):
    (card := tmp_path / "README.md").write_text("# My model\n")
    done = subprocess.run([sys.executable, "-m", "workbench", "compare", demo_fp8, "--card", card])
    assert (done.returncode, card.read_text()) == (2, "# My model\n")


def test_a_card_follows_what_is_quantized_at_load(demo_bf16):
    card = workbench.compare(demo_bf16, launch="--quantization fp8 --kv-cache-dtype fp8", **QUICK).to_card()
    assert all(words in card for words in ("FP8, at load", "| KV cache | fp8", "KL from the reference"))


def test_a_model_against_its_own_recording_or_sample_is_undecided(demo_fp8, tmp_path):
    workbench.record(demo_fp8, tmp_path / "own.kl", tokens=64)
    assert workbench.compare(demo_fp8, tmp_path / "own.kl", **QUICK).status == "undecided"
    assert workbench.compare(demo_fp8, demo_fp8, sample="20%", **QUICK).status == "undecided"
    with pytest.raises(workbench.WorkbenchError, match="is a recording"):
        workbench.diff(tmp_path / "own.kl", demo_fp8)
