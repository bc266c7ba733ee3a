"""What vLLM's flags and variables mean for a checkpoint. A test holds these to the real parser.

One does not matter if it leaves alone which weights are loaded, how they are split and rounded, and the tokenizer.
"""

from workbench.engines.flags import Vocabulary

SIZES = {"tensor-parallel-size": "tp", "pipeline-parallel-size": "pp", "data-parallel-size": "dp"}
NAMED = {"quantization": "quantization", "kv-cache-dtype": "kv_cache_dtype"}
KERNEL_FLAGS = ["moe-backend", "linear-backend", "all2all-backend", "dtype"]
EXPERT_PARALLEL, OVERRIDES, KERNEL_CONFIG = "enable-expert-parallel", "hf-overrides", "kernel-config"

_SWITCHES = """
    aggregate-engine-logging allow-credentials allow-deprecated-quantization async-scheduling cudagraph-metrics
    data-parallel-external-lb data-parallel-hybrid-lb disable-chunked-mm-input disable-custom-all-reduce
    disable-fastapi-docs disable-hybrid-kv-cache-manager disable-log-stats disable-nccl-for-dp-synchronization
    disable-uvicorn-access-log enable-auto-tool-choice enable-chunked-prefill enable-cumem-allocator
    enable-flashinfer-autotune enable-force-include-usage enable-log-deltas enable-log-outputs enable-log-requests
    enable-mfu-metrics enable-mm-embeds enable-offline-docs enable-per-request-metrics enable-prefix-caching
    enable-prompt-embeds enable-prompt-tokens-details enable-request-id-headers enable-return-routed-experts
    enable-server-load-tracking enable-sleep-mode enable-ssl-refresh enable-tokenizer-info-endpoint enforce-eager
    exclude-tools-when-tool-choice-none grpc headless interleave-mm-strings kv-cache-metrics language-model-only
    log-error-stack numa-bind return-tokens-as-token-ids skip-mm-profiling
    skip-tokenizer-init tokens-only trust-remote-code trust-request-chat-template use-tqdm-on-load
"""
_VALUED = """
    allowed-headers allowed-local-media-path allowed-methods allowed-origins api-server-count attention-backend
    block-size chat-template chat-template-content-format code-revision compilation-config cpu-offload-gb
    data-parallel-address data-parallel-backend data-parallel-rank data-parallel-rpc-port data-parallel-size-local
    data-parallel-start-rank default-chat-template-kwargs device-ids disable-access-log-for-endpoints
    distributed-executor-backend distributed-timeout-seconds download-dir generation-config gpu-memory-utilization
    grpc-port host kv-cache-memory-bytes kv-events-config kv-offloading-backend kv-offloading-size limit-mm-per-prompt
    log-level logging-config logprobs-mode long-prefill-token-threshold master-addr master-port
    max-cudagraph-capture-size max-log-len max-logprobs max-model-len max-num-batched-tokens max-num-queued-reqs
    max-num-seqs max-parallel-loading-workers media-io-kwargs middleware mm-encoder-attn-backend mm-encoder-tp-mode
    mm-processor-cache-gb mm-processor-cache-type mm-processor-kwargs model nnodes node-rank num-gpu-blocks-override
    optimization-level otlp-traces-endpoint override-generation-config performance-mode port prefix-caching-hash-algo
    profiler-config reasoning-config reasoning-parser reasoning-parser-plugin response-role root-path
    safetensors-load-strategy scheduling-policy seed shutdown-timeout ssl-ca-certs ssl-cert-reqs ssl-certfile
    ssl-ciphers ssl-keyfile stream-interval structured-outputs-config tool-call-parser tool-parser-plugin tool-server
    uds uvicorn-log-level
"""
_LISTS = "allowed-media-domains api-key collect-detailed-traces cudagraph-capture-sizes hf-token served-model-name"
_VARIABLES = """
    ALLOW_INSECURE_SERIALIZATION ALLOW_LONG_MAX_MODEL_LEN ALLREDUCE_USE_FLASHINFER ALLREDUCE_USE_SYMM_MEM API_KEY
    ASSETS_CACHE AUDIO_FETCH_TIMEOUT CACHE_ROOT CONFIGURE_LOGGING CONFIG_ROOT DEEP_GEMM_WARMUP DISABLE_COMPILE_CACHE
    DISABLE_LOG_LOGO DO_NOT_TRACK ENABLE_CUDA_COMPATIBILITY ENABLE_RESPONSES_API_STORE ENABLE_V1_MULTIPROCESSING
    ENGINE_READY_TIMEOUT_S EXECUTE_MODEL_TIMEOUT_SECONDS FLASHINFER_ALLREDUCE_BACKEND FLASHINFER_AUTOTUNE_CACHE_DIR
    FLASHINFER_WORKSPACE_BUFFER_SIZE HOST_IP HTTP_TIMEOUT_KEEP_ALIVE IMAGE_FETCH_TIMEOUT KEEP_ALIVE_ON_ENGINE_DEATH
    LOGGING_COLOR LOGGING_CONFIG_PATH LOGGING_LEVEL LOGGING_PREFIX LOGGING_STREAM LOG_STATS_INTERVAL LOOPBACK_IP
    MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS NCCL_SO_PATH NO_USAGE_STATS PORT PP_LAYER_PARTITION RPC_BASE_PATH
    SERVER_DEV_MODE SKIP_P2P_CHECK TRACE_FUNCTION TUNED_CONFIG_FOLDER USAGE_SOURCE USE_AOT_COMPILE
    USE_FLASHINFER_SAMPLER USE_MODELSCOPE USE_NCCL_SYMM_MEM USE_STANDALONE_COMPILE VIDEO_FETCH_TIMEOUT
    WORKER_MULTIPROC_METHOD
"""
_RETIRED_VARIABLES = "ATTENTION_BACKEND RPC_TIMEOUT USE_V1"
_DEEP_GEMM = ("USE_DEEP_GEMM", "MOE_USE_DEEP_GEMM", "USE_DEEP_GEMM_E8M0", "BLOCKSCALE_FP8_GEMM_FLASHINFER")

VOCABULARY = Vocabulary(
    followed=dict.fromkeys((*SIZES, *NAMED, *KERNEL_FLAGS, OVERRIDES, KERNEL_CONFIG), 1) | {EXPERT_PARALLEL: 0},
    switches=_SWITCHES.split(),
    valued=_VALUED.split(),
    lists=_LISTS.split(),
    dropped=dict.fromkeys(("disable-eplb", "disable-lora", "no-enable-eplb", "no-enable-lora", "enable-reasoning"), 0)
    | dict.fromkeys(("guided-decoding-backend", "max-seq-len-to-capture", "swap-space"), 1),
    usual={
        "config-format": "auto|hf",
        "convert": "auto|none",
        "decode-context-parallel-size": "1",
        "load-format": "auto|hf|safetensors|fastsafetensors|instanttensor|runai_streamer",
        "model-impl": "auto|vllm",
        "prefill-context-parallel-size": "1",
        "revision": "main",
        "runner": "auto|generate",
        "tokenizer-mode": r"auto|hf|slow|deepseek_v\d+",
    },
    unfollowed=("tokenizer",),
    aliases={f"-{short}": flag for flag, short in SIZES.items()}
    | {
        "-asc": "api-server-count",
        "-cc": "compilation-config",
        "-dcp": "decode-context-parallel-size",
        "-dpa": "data-parallel-address",
        "-dpb": "data-parallel-backend",
        "-dpl": "data-parallel-size-local",
        "-dpp": "data-parallel-rpc-port",
        "-dpr": "data-parallel-start-rank",
        "-ep": EXPERT_PARALLEL,
        "-n": "nnodes",
        "-pcp": "prefill-context-parallel-size",
        "-q": "quantization",
        "-r": "node-rank",
        "--device-memory-utilization": "gpu-memory-utilization",
    },
    model="model",
    length="max-model-len",
    lifts_length="VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    own_variables="VLLM_",
    harmless_variables=[f"VLLM_{name}" for name in (*_VARIABLES.split(), *_RETIRED_VARIABLES.split())],
    followed_variables={f"VLLM_{name}": "[01]" for name in _DEEP_GEMM}
    | {"VLLM_DISABLED_KERNELS": r"[\w,]{0,200}", "VLLM_ROCM_USE_AITER": "(?i)[01]|true|false"},
    negates=True,
)
