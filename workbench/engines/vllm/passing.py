"""Which of a launch line's flags and variables reach an engine that we start.

What loads code is refused. What cannot change the arithmetic is left out. The rest is passed on where its value cannot
name code, and otherwise left out and listed. No message repeats a value.
"""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.engines.flags import NOT_A_SETTING, given_flags
from workbench.engines.launch import ELIDED, UNEXPANDED, Command, Words
from workbench.engines.vllm.vocabulary import OVERRIDES, VOCABULARY
from workbench.errors import WorkbenchError


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns.split()))


# Each is matched against a whole name. These also hold for a key in JSON, with dashes for its underscores.
_CODE = _any_of(r"""
    trust-rem.* .*-cls .*-class .*-class-overrides .*plugins? logits-proc.* middleware .*connector .*module-path
    .*transfer-config ec-manager-config logging-config log-config-file auto-map inductor-passes .*-custom-p(re|ost)-pass
""")
_PICKLED_FORMATS = ("pt", "npcache", "tensorizer")
_EXECUTORS = ("mp", "uni")
_OTHER_MACHINES = ("ray", "external_launcher")
_IDLE = _any_of(r"""
    (?!.*-per-token).*(key|token|secret|password) model served-model-name code-revision
    download-dir tokenizer.* skip-tokenizer-init
    host port uds root-path grpc.* headless.* api-server-count ssl-.* allowed-.* uvicorn-.* sse-.* fingerprint-.*
    .*chat-template.* trust-request-.* response-role return-tokens-as-token-ids tokens-only cohere-.* anthropic-.*
    tool-.* exclude-tools-.* reasoning-.* guided-decoding-.* structured-outputs-config .*generation-config
    max-(log-len|logprobs|tokenize-tokens|num-queued-.*|seq-len-to-capture) logprobs-mode stream-interval swap-space
    media-io-kwargs mm-processor-cache-.* renderer-num-workers shutdown-timeout numa-bind.* use-tqdm-on-load
    log-.* aggregate-engine-logging otlp-.* collect-detailed-traces profiler-config (kv|ec)-events-config
    .*-metrics(-sample|-for-version)? custom-histogram-buckets master-(addr|port) .*-supervisor-.*
    data-parallel-(address|rpc-port|backend) allow-credentials help h11-.* mm-tensor-refs-config .*-late-interaction
    (en|dis)able-(log-.*|.*access-log.*|.*-docs|auto-tool-choice|force-include-usage|prompt-tokens-details|reasoning)
    (en|dis)able-(request-id-headers|server-load-tracking|ssl-refresh|tokenizer-info-endpoint|scale-out)
""")
_ONE_MACHINE = "a trace runs one engine, on one machine"
# Why each is left out, and the values at which it does nothing.
_UNTRACED = {
    r"data-parallel-.*|nnodes|node-rank|enable-(elastic-ep|fault-tolerance)": (_ONE_MACHINE, "0|1"),
    r"spec-.*|speculative-.*|num-speculative-.*": ("hooks cannot follow speculative decoding", "0"),
    r".*lora.*": ("adapters are not loaded", "0"),
    r"kv-offloading-.*": ("no connector is loaded", "0"),
    r"revision|hf-config-path": ("the engine is given MODEL", "main"),
}
_WORDS = _any_of(r"""
    .*-backend .*dtype.* .*-(mode|policy|strategy|algo|algorithm|params|format) quantization runner convert model-impl
    device-ids max-model-len
""")
_LOAD_FORMATS = VOCABULARY.usual["load-format"] + "|mistral"
_JSON = _any_of(rf"""
    {OVERRIDES} (attention|compilation|eplb|kernel|quantization)-config ir-op-priority limit-mm-per-prompt
""")
_ONLY_COMPILED = ("cache_dir", "debug_dump_path", "splitting_ops")  # keys of the compilation config
_NAMES_MODULES = re.compile(r"ignore.*|targets|.*layers|.*modules.*")  # keys whose values look like class paths

_CODE_VARIABLES = _any_of(r"""
    LD_.* PYTHON(PATH|HOME|STARTUP|USERBASE|BREAKPOINT|WARNINGS|PLATLIBDIR|PYCACHEPREFIX) PATH BASH_ENV CC CXX
    CUDA_HOME CUDA_PATH CUDA_INJECTION.* .*_SO_PATH .*_PLUGINS? .*_PLUGIN_.* .*_COMPATIBILITY_PATH .*TRUST_REMOTE_CODE
    TRITON_(CACHE_MANAGER|REMOTE_CACHE_BACKEND|PTXAS.*PATH|LIB.*PATH|OVERRIDE_DIR) TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD
    VLLM_(LOGGING_CONFIG_PATH|ALLOW_INSECURE_SERIALIZATION|RUST_FRONTEND_PATH|LORA_RESOLVER_.*)
""")
_IDLE_VARIABLES = _any_of(r"""
    (?!.*_PER_TOKEN).*(KEY|KEY_ID|TOKEN|SECRET|PASSWORD|PASSWD|AUTH|CREDENTIALS?)
    (HF|HUGGING_?FACE|AWS|S3|OTEL|PROMETHEUS|RAY)_.* .*PROXY (.*_)?(HOST|PORT|ADDR|IP|IFNAME)
    .*_(CACHE_(ROOT|DIR|HOME)|(ASSETS|HUB|MEDIA)_CACHE) MODEL(_(NAME|ID|PATH|DIR))? PYTHONUNBUFFERED
    TOKENIZERS_PARALLELISM NCCL_(DEBUG.*|IB_.*) .*DO_NOT_TRACK .*_COLOR
    VLLM_(.*USAGE.*|.*LOGGING.*|LOG_.*|HTTP_.*|RPC_BASE_PATH|CONFIG_ROOT|SERVER_DEV_MODE|TRACE_FUNCTION|USE_MODELSCOPE)
    VLLM_(ENABLE_V1_MULTIPROCESSING|KEEP_ALIVE_ON_ENGINE_DEATH)
""")
_UNTRACED_VARIABLES = _any_of(r"VLLM_DP_.* VLLM_TEST_.* PYTHON.* .*(PATH|DIR|FOLDER|FILE|HOME|ROOT)")
_LIBRARIES = _any_of(r"(VLLM|CUDA|CUBLAS|NVIDIA|NCCL|(PY)?TORCH|TRITON|DG|FLASHINFER|HIP|ROCR|HSA|OMP)_.*")

_NUMBERS = re.compile(r"(?i)-?\d[\d.,]{0,40}(?:e-?\d+|[kmg])?|true|false")
_WORD = re.compile(r"[\w+,-]{0,400}")
_CLASS_PATH = re.compile(r"[A-Za-z_]\w*(?:\.\w+)*[.:](?!(?:json|jinja|ya?ml|txt)$)[A-Za-z_]\w*|.*\.(?:py|so)")
_FROM_SHELL = "its value comes from the shell, which is never run"
_MAY_NAME_CODE = "its value might name a file, code or a secret"


@dataclass
class Passed:
    flags: dict[str, Words] = field(default_factory=dict)  # without their dashes
    variables: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # why, by `--flag` or `VARIABLE`

    @property
    def line(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in sorted(self.variables.items())]
        flags = [word for name, values in self.flags.items() for word in (f"--{name}", *values)]
        return " ".join([*variables, shlex.join(["vllm", "serve", "MODEL", *flags])])

    @property
    def compiles(self) -> bool:
        plain = self.flags.get("optimization-level") == ["0"] and "compilation-config" not in self.flags
        return not (plain or "enforce-eager" in self.flags)


def passed_on(command: Command, inherited: Mapping[str, str]) -> Passed:
    """Raises WorkbenchError if it loads code. vLLM's `inherited` variables reach it anyway, and are shown."""
    unread = list(command.unread)
    flags = {name.lstrip("-"): values for name, values in given_flags(command, VOCABULARY, unread).items()}
    # A name in capitals with no value may be any word of the line.
    variables = {
        name: value
        for name, value in command.variables.items()
        if value != UNEXPANDED or _LIBRARIES.fullmatch(name) or _CODE_VARIABLES.fullmatch(name)
    }
    _refuse_code(flags, variables)
    passed = Passed(left_out={entry.split()[0]: "it is never read" for entry in unread})
    for name, values in flags.items():
        if not _IDLE.fullmatch(name.removeprefix("no-")):
            _sort_flag(name, values, passed)
    for name, value in inherited.items():
        if name.startswith(("VLLM_", "CUDA_VISIBLE_DEVICES")) and _is_plain(name, value):
            passed.variables |= {} if _IDLE_VARIABLES.fullmatch(name) else {name: value}
    for name, value in variables.items():
        if _IDLE_VARIABLES.fullmatch(name):
            continue
        if _is_plain(name, value):
            passed.variables[name] = value
        else:
            passed.left_out[name] = _FROM_SHELL if UNEXPANDED in value else _MAY_NAME_CODE
    return passed


def _refuse_code(flags: dict[str, Words], variables: dict[str, str]) -> None:
    refused = [f"--{name}" for name, values in flags.items() if _loads_code(name, values)]
    in_shell = [name for name, value in variables.items() if _CODE_VARIABLES.fullmatch(name) and value not in ("", "0")]
    if names := [*refused, *in_shell]:
        it = "it" if len(names) == 1 else "them"
        advice = " A variable that the engine needs can be set in your own shell." if in_shell else ""
        raise WorkbenchError(
            f"--launch has {', '.join(names)}, which can load code or pickles, so nothing was started. Take {it} out, "
            f"or start the engine yourself and give it to `workbench.trace(llm)`.{advice}"
        )


def _loads_code(name: str, values: Words) -> bool:
    if name.startswith("no-") and not values:
        return False
    if _CODE.fullmatch(name) or (name == "load-format" and values[0].lower() in _PICKLED_FORMATS):
        return True
    if _IDLE.fullmatch(name):
        return False
    named = _WORDS.fullmatch(name) and not name.endswith("-params") and any(map(_CLASS_PATH.fullmatch, values))
    entries = _entries("", _settings(name, values))
    return bool(named) or any(
        (value and _CODE.fullmatch(key.replace("_", "-")))
        or (isinstance(value, str) and _CLASS_PATH.fullmatch(value) and not _NAMES_MODULES.fullmatch(key))
        for key, value in entries
    )


def _sort_flag(name: str, values: Words, passed: Passed) -> None:
    flag, text = f"--{name}", " ".join(values)
    for pattern, (why, idle) in _UNTRACED.items():
        if re.fullmatch(pattern, name.removeprefix("no-")):
            is_off = re.fullmatch(idle, text) or name.startswith(("no-enable-", "disable-"))
            passed.left_out |= {} if is_off else {flag: why}
            return
    if name == "distributed-executor-backend" and text not in _EXECUTORS:
        passed.left_out[flag] = _ONE_MACHINE if text in _OTHER_MACHINES else _MAY_NAME_CODE
    elif name == "load-format" and not re.fullmatch(_LOAD_FORMATS, text):
        passed.left_out[flag] = "the engine is given MODEL's safetensors files"
    elif _JSON.fullmatch(name) and (settings := _settings(name, values)) is not None and _are_plain(name, settings):
        passed.flags[name] = [json.dumps(settings)]
    elif name != "config" and all(_is_number(one) or (_WORDS.fullmatch(name) and _is_word(one)) for one in values):
        passed.flags[name] = values
    else:
        passed.left_out[flag] = _FROM_SHELL if UNEXPANDED in text else _MAY_NAME_CODE


def _settings(name: str, values: Words) -> dict[str, Any] | None:
    """Of a flag that is given a JSON object."""
    try:
        settings = json.loads(values[0]) if values else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(settings, dict):
        return None
    return {key: one for key, one in settings.items() if name != "compilation-config" or key not in _ONLY_COMPILED}


def _entries(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each value at any depth, with the key that it stands under."""
    waiting = [(key, value)]
    while waiting:
        yield (entry := waiting.pop())
        if isinstance(entry[1], dict):
            waiting += entry[1].items()
        elif isinstance(entry[1], list):
            waiting += [(entry[0], item) for item in entry[1]]


def _are_plain(name: str, settings: dict[str, Any]) -> bool:
    if name == OVERRIDES:
        return not NOT_A_SETTING.search(json.dumps(settings))
    return all(
        not _IDLE_VARIABLES.fullmatch(key.upper()) and _WORD.fullmatch(value)
        for key, value in _entries("", settings)
        if isinstance(value, str) and not _NAMES_MODULES.fullmatch(key)
    ) and UNEXPANDED not in json.dumps(settings)


def _is_number(value: str) -> bool:
    return bool(_NUMBERS.fullmatch(value))


def _is_word(value: str) -> bool:
    """One that the engine's parser would not take for a flag."""
    return bool(_WORD.fullmatch(value)) and not value.startswith("-") and value != ELIDED


def _is_plain(variable: str, value: str) -> bool:
    if _CODE_VARIABLES.fullmatch(variable):
        return value == "" or (value == "0" and variable.startswith(("VLLM_ALLOW", "TORCH_")))
    if _UNTRACED_VARIABLES.fullmatch(variable):
        return False
    if variable.endswith("_ALLOC_CONF"):
        return bool(re.fullmatch(r"[\w:,.]{0,200}", value))
    return _is_number(value) or bool(_LIBRARIES.fullmatch(variable) and _WORD.fullmatch(value))
