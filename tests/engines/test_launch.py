"""Launch lines as people paste them."""

import json
import shlex

import pytest

import workbench
from tests.engines import tiny
from workbench.engines import gpus
from workbench.jobs.options import Options

SECRETS = "hf_" + "s" * 30, "sk-secret", "4242424242"
WANTED = "VLLM_USE_DEEP_GEMM=0 vllm serve MODEL --tensor-parallel-size 4 --kv-cache-dtype fp8 --enable-expert-parallel"
FLAGS = "--tensor-parallel-size 4 --kv-cache-dtype fp8 --enable-expert-parallel"
LINES = [
    f"VLLM_USE_DEEP_GEMM=0 HF_TOKEN={SECRETS[0]} vllm serve org/m {FLAGS} --api-key {SECRETS[1]} {SECRETS[2]}",
    "export VLLM_USE_DEEP_GEMM=0\r\n# the server\r\n"
    "/opt/bin/vllm serve 'my model' \\\r\n  -tp=4 \\ \r\n  -ep \\\r\n --kv_cache_dtype fp8  # it",
    f"docker run --name vllm --gpus all -v $(pwd)/vllm:/m -e VLLM_USE_DEEP_GEMM=0"
    f" --env HF_TOKEN={SECRETS[0]} -p 8000:8000"
    f" vllm/vllm-openai:v0.35.0 --model /m {FLAGS} --hf-token={SECRETS[0]}",
    f"cd /x && env VLLM_USE_DEEP_GEMM=0 python3 -m vllm.entrypoints.openai.api_server"
    f" --model m {FLAGS} 2>&1 | tee -tp 9",
    f"""docker run -e VLLM_USE_DEEP_GEMM="0" --entrypoint bash vllm/vllm-openai -c "vllm serve m {FLAGS}" """,
    "$ VLLM_USE_DEEP_GEMM=0 vllm serve m \\ -tp 2 \\ --tensor-parallel 4 --kv-cache-dtype “fp8” -ep &",
    f"VLLM_USE_DEEP_GEMM=0 VLLM_API_KEY={SECRETS[1]} {FLAGS} --api-key={SECRETS[2]}",
]


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_each_way_of_writing_a_line_gives_the_same_deployment_and_no_secret(line):
    assert Options(launch=line).launch == WANTED
    result = workbench.audit(tiny.quantized("qwen3_moe"), engine="rules", launch=line)
    assert {"engine": "vllm", "tp": 4, "expert_parallel": True}.items() <= json.loads(result.to_json())[
        "deployment"
    ].items()
    assert not any(secret in result.to_json() for secret in SECRETS)
    assert shlex.split(result.reproduce)[-1] == WANTED


def test_a_config_file_is_read_and_the_line_overrules_it(tmp_path):
    text = "\ufeffmodel: m\r\ntensor_parallel_size: 2\r\nkv-cache-dtype: fp8\r\nenable-expert-parallel: true\r\n"
    text += f"api-key: {SECRETS[1]}\r\n"
    (tmp_path / "x.yaml").write_bytes(text.encode())
    assert Options(launch=f"VLLM_USE_DEEP_GEMM=0 vllm serve -tp 4 --config {tmp_path}/x.yaml").launch == WANTED


@pytest.mark.parametrize(
    "flag", ["--kernel-config.moe_backend=triton", """--kernel-config '{"moe_backend": "triton"}'"""]
)
def test_a_backend_may_be_set_in_the_kernel_config(flag):
    assert Options(launch=f"vllm serve m {flag}").launch == "vllm serve MODEL --moe-backend triton"


@pytest.mark.parametrize(
    "form", ["vllm serve $({})", "vllm serve `{}`", "vllm serve m; {}", "{} | vllm serve m", "vllm serve m && {}"]
)
def test_nothing_in_a_line_is_run(tmp_path, form):
    result = workbench.audit(tiny.quantized("qwen3_moe"), engine="rules", launch=form.format(f"touch {tmp_path}/ran"))
    assert result.status == "sound" and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"gpu": "v100"}, "'v100' is not known. Give a100"),
        ({"gpu": "99.0"}, "is not known"),
        ({"launch": f"vllm serve m --api-key '{SECRETS[1]}"}, "quote that is never closed"),
        ({"launch": "vllm serve m -tp $(nvidia-smi -L | wc -l)"}, "--tensor-parallel-size is set from the shell"),
        ({"launch": "vllm serve m -tp four"}, "whole number"),
        ({"launch": "vllm serve m -tp 0"}, "from 1 to"),
        ({"launch": "vllm serve m -tp 2", "tp": 4}, "Give only one"),
        ({"launch": "vllm serve m --config absent.yaml"}, "absent.yaml"),
        ({"launch": "ollama run m"}, "starts no engine"),
        ({"launch": "x" * 200_000}, "limit"),
    ],
    ids=range(10),
)
def test_a_bad_card_or_line_gets_one_message(options, said):
    with pytest.raises(workbench.WorkbenchError, match=said) as refusal:
        workbench.audit(tiny.quantized("qwen3_moe"), engine="rules", **options)
    assert SECRETS[1] not in str(refusal.value)


@pytest.mark.parametrize(
    ("answer", "gpu", "said"),
    [
        ("NVIDIA A100-SXM4-40GB, 8.0, 40960", "a100", "this machine's"),
        ("NVIDIA GeForce RTX 5090, 12.0, 32607", "12.0", "this machine's"),
        ("NVIDIA-SMI has failed", "h100", "assumed"),
    ],
)
def test_the_card_that_is_present_is_used_and_named(tmp_path, monkeypatch, answer, gpu, said):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("workbench.jobs.options.present_gpu", gpus.present_gpu.__wrapped__)
    result = workbench.audit(tiny.quantized("qwen3_moe"), engine="rules")
    assert result.deployment.gpu == gpu and said in result.to_markdown()
