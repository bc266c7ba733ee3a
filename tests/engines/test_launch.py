"""Launch lines as people paste them."""

import json
import shlex
from dataclasses import replace

import pytest

import workbench
from tests import needs
from tests.engines import tiny
from workbench.engines import gpus, read_launch
from workbench.options import Options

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
    f"VLLM_USE_DEEP_GEMM=0 vllm serve <your model> --api-key <YOUR_KEY> --hf-token=<a token> {FLAGS}",
    "VLLM_USE_DEEP_GEMM=0 vllm serve m \u2013tp 4 \u2014kv-cache-dtype fp8 \u2013-enable\u2011expert-parallel",
    '$env:VLLM_USE_DEEP_GEMM="0"\r\nvllm serve m `\r\n  -tp 4 `\r\n  -ep ` --kv-cache-dtype fp8',
    "set VLLM_USE_DEEP_GEMM=0\nvllm serve m ^\n-tp 4 ^\n-ep --kv-cache-dtype fp8",
    f"VLLM_USE_DEEP_GEMM=0 vllm serve m {FLAGS}\nvllm bench throughput -tp 1 --kv-cache-dtype auto\ncurl -q localhost",
    f"VLLM_USE_DEEP_GEMM=0 nohup vllm serve m </dev/null >log 2>&1 {FLAGS} &",
    f"VLLM_USE_DEEP_GEMM=0 vllm serve\n  m  # it's ours\n  # the cards\n  {FLAGS}",
    "#!/bin/bash\nset -euo pipefail\nsource .venv/bin/activate\npkill -f 'vllm serve'\necho vllm serve\n"
    "export VLLM_USE_DEEP_GEMM=0 VLLM_MLA_DISABLE=1\nunset VLLM_MLA_DISABLE\nVLLM_USE_DEEP_GEMM=1 python x.py\n"
    f'vllm serve "$MODEL" --host $HOST --chat-template "a;b|c" {FLAGS}',
    f"```bash\ndocker run -it -e VLLM_USE_DEEP_GEMM=0 rocm/vllm:latest\nvllm serve m {FLAGS}\n```",
    f"srun --export=ALL,VLLM_USE_DEEP_GEMM=0,A=1 bash -lc 'cd /x; vllm serve m {FLAGS}'",
    f"VLLM_USE_DEEP_GEMM=0 vllm serve m --no-enable-expert-parallel {FLAGS} -pcp 1 --load-format auto --swap-space 4",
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


@pytest.mark.parametrize("off", ["--no-enable-expert-parallel", "--disable-expert-parallel"])
def test_the_line_turns_off_what_the_file_or_an_earlier_flag_turned_on(tmp_path, off):
    (tmp_path / "x.yaml").write_text("enable-expert-parallel: true")
    for on in ("-ep", f"--config {tmp_path}/x.yaml"):
        assert Options(launch=f"vllm serve m {on} {off}").launch == "vllm serve MODEL"


def test_the_keys_of_a_config_file_are_sorted_as_flags_are(tmp_path):
    text = (
        f"enable-lora: false\nhf-overrides:\n  hidden_act: gelu\napi-key: [-{SECRETS[1]}, b]\ntensor-paralel-size: 2\n"
    )
    (tmp_path / "x.yaml").write_text(text)
    wanted = """vllm serve MODEL --hf-overrides '{"hidden_act": "gelu"}' --tensor-paralel-size ..."""
    assert Options(launch=f"vllm serve m --config {tmp_path}/x.yaml").launch == wanted


UNFOLLOWED = {
    "vllm serve m --trust-remote-code $EXTRA_ARGS": "$EXTRA_ARGS",
    'vllm serve m --api-key $KEY "${MORE[@]}"': "$MORE",
    'vllm serve "$@"': "$@",
    "vllm serve m --port 80 $(cat flags)": "$@",
    "vllm serve m\n$EXTRA_ARGS": "$EXTRA_ARGS",
    f"vllm serve m --tensor-paralel-size {SECRETS[2]}": "--tensor-paralel-size",
    f"vllm serve m --apikey={SECRETS[1]}": "--apikey",
    "vllm serve m --tp 2": "--tp",
    "vllm serve m -pcp 2": "--prefill-context-parallel-size 2",
    "vllm serve m --revision v2": "--revision",
    "vllm serve m --tokenizer other": "--tokenizer",
    "vllm serve m --enable-lora": "--enable-lora",
    f"vllm serve m --speculative-config.model {SECRETS[0]}": "--speculative-config",
    "vllm serve m --kernel-config.linear_backend_per_quant.fp8 marlin": "--kernel-config",
    f"""vllm serve m --hf-overrides '{{"api_key": "{SECRETS[1]}"}}'""": "--hf-overrides",
    'vllm serve m --hf-overrides "$JSON"': "--hf-overrides",
    "VLLM_STRICT_QUANT_SCHEME=1 vllm serve m": "VLLM_STRICT_QUANT_SCHEME",
    f"VLLM_NEW={SECRETS[1]} vllm serve m": "VLLM_NEW",
    "docker run -e VLLM_USE_DEEP_GEMM vllm/vllm-openai --model m": "VLLM_USE_DEEP_GEMM",
    "docker run --env-file .env vllm/vllm-openai sh -c 'vllm serve m'": "--env-file",
    f"""vllm serve m --hf-overrides '{{"a": {{"login": [1, "{SECRETS[1]}"]}}}}'""": "--hf-overrides",
    f"vllm serve m --hf-overrides.hf_auth {SECRETS[0]}": "--hf-overrides",
    "export $(cat .env | xargs)\nvllm serve m": "$@",
    "env A=1 $(cat prod.env) vllm serve m": "$@",
    'eval "$(cat prod.env)"\nvllm serve m': "$@",
    "EnvironmentFile=/etc/prod\nExecStart=/bin/vllm serve m": "--env-file",
    "vllm serve m --kv-cache-dtype fp8_e4m4": "--kv-cache-dtype fp8_e4m4",
    "sglang serve m --kv-cache-dtype banana": "--kv-cache-dtype banana",
    "SGLANG_FP8_IGNORED_LAYERS=mlp sglang serve m": "SGLANG_FP8_IGNORED_LAYERS",
    "sglang serve m --attn-dp-size 2": "--attn-dp-size 2",
    "sglang serve m --dp 2 --enable-dp-attention": "--attn-dp-size 2",
    "sglang serve m --moe-dense-tp-size 1": "--moe-dense-tp-size 1",
    "sglang serve m --moe-dp-size 2": "--moe-dp-size 2",
    "sglang serve m --quantization-param-path kv.json": "--quantization-param-path",
    "sglang serve m --fp8-gemm-backend deep_gemm": "--fp8-gemm-backend deep_gemm",
}
EVERYDAY = [
    "VLLM_LOGGING_LEVEL=DEBUG CUDA_VISIBLE_DEVICES=0,1 VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve org/m --host 0.0.0.0"
    " --port 8000 --served-model-name a b --max-model-len 32k --gpu-memory-utilization 0.9 --max-num-seqs 64 -O3"
    " --max_num_batched_tokens=8192 --trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes"
    " --reasoning-parser qwen3 --no-enable-prefix-caching --limit-mm-per-prompt.video 0 --dtype auto --seed -1"
    """ --disable-log-requests -cc '{"cudagraph_mode": "PIECEWISE"}' --distributed-executor-backend ray""",
    'eval "$(conda shell.bash hook)"\nexport PATH=$(pwd):$PATH\n#VLLM_MLA_DISABLE=1\n%env VLLM_LOGGING_LEVEL=INFO\n'
    "cd /x&&vllm serve /models/VLLM_TEST --port ${VLLM_MY_PORT} --api-key $VLLM_MY_KEY VLLM_KEY2 -tp 1 --max-model-len"
    " auto --served-model-name a model|tee -a log & sleep 9; curl -s localhost  # VLLM_MLA_DISABLE=1",
    "python -m sglang.launch_server --model org/m --host 0.0.0.0 --port 30000 --mem-frac 0.8 --context-length 128"
    " --trust-remote-code --tool-call-parser qwen25 --reasoning-parser qwen3 --disable-cuda-graph --dp 2",
]


def audit(line, **options):
    engine = needs.sglang() if "sglang" in line else "rules"
    return workbench.audit(tiny.quantized("qwen3_moe"), launch=line, **{"engine": engine} | options)


@pytest.mark.parametrize(("line", "name"), UNFOLLOWED.items(), ids=UNFOLLOWED.values())
def test_what_is_not_followed_is_named_and_survives_the_rewriting_without_its_secret(line, name):
    result, kept = audit(line), Options(launch=line).launch
    assert result.status == "undecided" and any(f"`{name}" in gap for gap in result.not_checked)
    assert read_launch(kept) == read_launch(line) == read_launch(result.deployment.launch)
    assert shlex.split(result.reproduce)[-1] == kept and not any(secret in result.to_json() for secret in SECRETS)


@pytest.mark.parametrize("name", ["VLLM_STRICT_QUANT_SCHEME", "VLLM_USE_DEEP_GEMM"])
@pytest.mark.parametrize(
    "setting",
    [
        *("ENV {}=0", 'Environment="{}=0"', "%env {}=0", 'os.environ["{}"] = "0"', '$env:{} = "0"', "setenv {} 0"),
        *("set -x {} 0", "export APPTAINERENV_{}=0", "environment:\n  - {}=0", "environment:\n  {}: 0"),
        "#SBATCH --export=ALL,{}=0",
    ],
)
def test_a_variable_that_is_set_in_any_other_way_is_unfollowed(setting, name):
    for line in (f"{setting}\nvllm serve m", f"vllm serve m\n{setting}"):
        assert Options(launch=line.format(name)).launch == f"{name}=... vllm serve MODEL"


@pytest.mark.parametrize(
    ("line", "rope", "status"),
    [
        ("vllm serve m --max-model-len 128 -pp 2", None, "sound"),
        ("vllm serve m -pp 3", None, "undecided"),
        ("vllm serve m --max-model-len 129", None, "undecided"),
        ("VLLM_ALLOW_LONG_MAX_MODEL_LEN=0 vllm serve m --max-model-len 1k", None, "undecided"),
        ("vllm serve m --max-model-len 1K", "linear", "sound"),
        ("vllm serve m --max-model-len 1K", "yarn", "undecided"),
        ("--max-model-len 1K --hf-overrides.max_position_embeddings 1024", "yarn", "sound"),
        ("sglang serve m --context-length 129", None, "undecided"),
        ("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 sglang serve m --context-length 129", None, "sound"),
    ],
)
def test_more_positions_or_stages_than_the_model_has_are_undecided(line, rope, status):
    scaling = {"rope_scaling": {"rope_type": rope, "factor": 8.0}} if rope else {}
    model = replace(plain := tiny.quantized("qwen3_moe"), config=plain.config | scaling)
    result = workbench.audit(model, launch=line, engine=needs.sglang() if "sglang" in line else "rules")
    assert result.status == status


def test_what_is_not_followed_is_undecided_under_the_real_vllm_too(newest):
    assert audit("vllm serve m --enable-lora", engine=newest).status == "undecided"


@pytest.mark.parametrize("line", EVERYDAY, ids=["vllm", "script", "sglang"])
def test_an_everyday_line_is_sound(line):
    assert audit(line).status == "sound"


@pytest.mark.parametrize(
    "flag",
    [
        """--hf-overrides '{"rope_theta": 1e6}'""",
        """--hf-overrides '{"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}}'""",
        "--hf-overrides.num_experts_per_tok 1",
    ],
)
def test_compare_runs_the_overridden_config(demo_fp8, demo_bf16, flag):
    quick = {"engine": "rules", "tokens": 64, "device": "cpu"}
    plain, result = (workbench.compare(demo_fp8, demo_bf16, launch=line, **quick) for line in (None, flag))
    (found,) = result.errors
    assert found.code == "config-mismatch" and found.details["overridden"] and result.output.kl > 2 * plain.output.kl


@pytest.mark.parametrize(
    ("flag", "overrides", "status"),
    [
        ("vllm serve m --hf-overrides", {"max_position_embeddings": 4096}, "sound"),
        ("vllm serve m --hf-overrides", {"moe_intermediate_size": 512}, "broken"),
        ("vllm serve m --hf-overrides", {"rope_theta": 1e6}, "undecided"),
        ("vllm serve m --hf-overrides", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "undecided"),
        ("vllm serve m --hf-overrides", {"top_kk": 1}, "undecided"),
        (
            "sglang serve m --json-model-override-args",
            {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
            "sound",
        ),
        ("sglang serve m --json-model-override-args", {"moe_intermediate_size": 512}, "broken"),
    ],
)
def test_an_override_counts_and_is_undecided_where_the_engine_may_take_it_otherwise(flag, overrides, status):
    assert audit(f"{flag} '{json.dumps(overrides)}'").status == status


def test_an_override_is_not_written_into_a_fixed_checkpoint(demo_fp8, tmp_path):
    launch = "--hf-overrides.max_position_embeddings 4096"
    workbench.fix(demo_fp8, tmp_path / "out", engine="rules", launch=launch, values=False)
    assert json.loads((tmp_path / "out/config.json").read_text())["max_position_embeddings"] == 1024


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
        ({"launch": "vllm serve m -tp <N>"}, "--tensor-parallel-size needs a plain value"),
        ({"launch": f"vllm serve m --api-key -{SECRETS[1]}"}, "--api-key needs a value"),
        ({"launch": "vllm serve m --api-key < KEY > -tp 2"}, "--api-key needs a value"),
        ({"launch": f"vllm serve m --api-key{SECRETS[1]}"}, "missing space"),
        ({"launch": f"vllm serve m --port 80 {SECRETS[1]}"}, "a word after --port"),
        ({"launch": "vllm serve m tp 2"}, "a word after the model"),
        ({"launch": "docker run vllm/vllm-openai 'vllm serve m -tp 2'"}, "a word after the model"),
        ({"launch": "vllm serve m & -tp 2"}, "ends the command"),
        *(({"launch": f"vllm serve m --api-key ab{sign}cd \\\n -tp 2"}, "ends the command") for sign in "&;|("),
        ({"launch": "vllm serve m\n[-tp 2]"}, "ends the command"),
        ({"launch": "# vllm serve m -tp 2"}, "outside a comment"),
        ({"launch": "# sglang serve m --tp 2 \\\n --port 80"}, "outside a comment"),
        ({"launch": "vllm serve m --served-model-name x tensor-parallel-size 2"}, "a word after --served-model-name"),
        ({"launch": "vllm serve m --api-key x tp 2"}, "a word after --api-key"),
        ({"launch": f"vllm serve m --api-key x -{SECRETS[1]}"}, "a flag or a secret"),
        ({"launch": f"vllm serve m --api-key x --{SECRETS[1]}1"}, "a flag or a secret"),
        ({"launch": "vllm serve m &\nvllm serve m -tp 2"}, "more than one server"),
        ({"launch": "vllm serve m &\nsglang serve m --tp 2"}, "more than one server"),
        ({"launch": "source env.sh; vllm serve m"}, "sources a file"),
        ({"launch": "vllm serve m --hf-overrides [1]"}, "not a JSON object"),
        ({"launch": "SGLANG_FP8_IGNORED_LAYERS=x"}, "starts SGLang"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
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
    monkeypatch.setattr("workbench.options.present_gpu", gpus.present_gpu.__wrapped__)
    result = workbench.audit(tiny.quantized("qwen3_moe"), engine="rules")
    assert result.deployment.gpu == gpu and said in result.to_markdown()
