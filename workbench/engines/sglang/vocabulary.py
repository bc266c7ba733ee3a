"""What SGLang's flags and variables mean for a checkpoint. A test holds these to the real parser.

One does not matter if it leaves alone which weights are loaded, how they are split and rounded, and the tokenizer.
"""

from workbench.engines.flags import Vocabulary

SIZES = {"tp-size": "tp", "pp-size": "pp"}  # its data-parallel ranks are whole copies
NAMED = {"quantization": "quantization", "kv-cache-dtype": "kv_cache_dtype"}
BACKENDS = {  # with the values under which experts are split, and matrices rounded, as they are emulated
    "moe-runner-backend": ("auto", "triton"),
    "moe-a2a-backend": ("none", "deepep"),
    "fp8-gemm-backend": ("auto", "triton"),
    "fp4-gemm-backend": ("auto",),
}
CACHES = {"kv-cache-dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")}
EXPERT_PARALLEL, OVERRIDES = "ep-size", "json-model-override-args"

_SWITCHES = """
    allow-auto-truncate disable-chunked-prefix-cache disable-cuda-graph-padding disable-custom-all-reduce
    disable-decode-cuda-graph disable-flashinfer-autotune disable-overlap-schedule disable-prefill-cuda-graph
    disable-radix-cache disable-shared-experts-fusion enable-cache-report enable-custom-logit-processor
    enable-dynamic-batch-tokenizer enable-dynamic-chunking enable-hierarchical-cache enable-memory-saver enable-metrics
    enable-metrics-for-all-schedulers enable-mfu-metrics enable-mixed-chunk enable-multimodal enable-nccl-nvls
    enable-p2p-check enable-priority-scheduling enable-request-time-stats-logging enable-return-hidden-states
    enable-return-routed-experts enable-ssl-refresh enable-symm-mem enable-tokenizer-batch-encode enable-torch-compile
    enable-trace incremental-streaming-output log-requests skip-server-warmup skip-tokenizer-init sleep-on-idle
    enforce-disable-flashinfer-allreduce-fusion enforce-shared-experts-fusion
    trust-remote-code trust-request-chat-template weight-loader-disable-mmap
"""
_VALUED = """
    admin-api-key api-key attention-backend base-gpu-id chat-template chunked-prefill-size completion-template
    context-length cpu-offload-gb crash-dump-folder cuda-graph-backend-decode cuda-graph-backend-prefill
    cuda-graph-config cuda-graph-max-bs-decode cuda-graph-max-bs-prefill decode-attention-backend decode-log-interval
    default-chat-template-kwargs dist-init-addr dist-timeout download-dir dp-size fastapi-root-path file-storage-path
    flashinfer-allreduce-fusion-backend gpu-id-step grammar-backend grpc-port hicache-io-backend hicache-mem-layout
    hicache-ratio hicache-size hicache-storage-backend hicache-write-policy host kv-events-config
    limit-mm-data-per-request load-balance-method log-level log-level-http log-requests-level mamba-full-memory-ratio
    max-mamba-cache-size max-prefill-tokens max-queued-requests max-running-requests max-total-tokens
    mem-fraction-static mm-attention-backend model-path nccl-port nnodes node-rank num-continuous-decode-steps
    otlp-traces-endpoint page-size port pp-max-micro-batch-size preferred-sampling-params prefill-attention-backend
    prefill-max-requests radix-eviction-policy random-seed reasoning-parser sampling-backend sampling-defaults
    schedule-conservativeness schedule-policy scheduler-recv-interval served-model-name ssl-ca-certs ssl-certfile
    ssl-keyfile ssl-keyfile-password stream-interval swa-full-tokens-ratio tokenizer-mode tokenizer-worker-num
    tool-call-parser tool-server torch-compile-max-bs warmups watchdog-timeout weight-version
"""
_VARIABLES = """
    ADMIN_API_KEY ALLOW_OVERWRITE_LONGER_CONTEXT_LEN CACHE_DIR DG_CACHE_DIR ENABLE_HEALTH_ENDPOINT_GENERATION
    ENABLE_TP_MEMORY_INBALANCE_CHECK JIT_CACHE_DIR JIT_DEEPGEMM_FAST_WARMUP JIT_DEEPGEMM_PRECOMPILE LOG_MS PORT
    SET_CPU_AFFINITY SKIP_P2P_CHECK SKIP_SGL_KERNEL_VERSION_CHECK TIMEOUT_KEEP_ALIVE TOOL_STRICT_LEVEL
    TORCH_PROFILER_DIR USE_MODELSCOPE WARMUP_TIMEOUT
"""

VOCABULARY = Vocabulary(
    followed=dict.fromkeys((*SIZES, *NAMED, *BACKENDS, "dtype", EXPERT_PARALLEL, OVERRIDES), 1)
    | {"enable-dp-attention": 0},
    switches=_SWITCHES.split(),
    valued=_VALUED.split(),
    lists=("allowed-media-domains", "cuda-graph-bs-decode", "cuda-graph-bs-prefill"),
    dropped=dict.fromkeys(("disable-cuda-graph", "enable-flashinfer-allreduce-fusion", "show-time-cost"), 0)
    | {"cuda-graph-max-bs": 1},
    usual=dict.fromkeys(("attn-cp-size", "attn-dp-size", "dcp-size", "moe-dp-size"), "1")
    | {
        "device": "cuda",
        "load-format": "auto|safetensors|fastsafetensors|instanttensor|runai_streamer",
        "model-impl": "auto|sglang",
        "moe-dense-tp-size": "None",
        "revision": "main",
    },
    unfollowed=(),
    aliases={
        "--attention-context-parallel-size": "attn-cp-size",
        "--attention-data-parallel-size": "attn-dp-size",
        "--data-parallel-size": "dp-size",
        "--dp": "dp-size",
        "--enable-hicache": "enable-hierarchical-cache",
        "--ep": EXPERT_PARALLEL,
        "--expert-parallel-size": EXPERT_PARALLEL,
        "--model": "model-path",
        "--moe-data-parallel-size": "moe-dp-size",
        "--nccl-init-addr": "dist-init-addr",
        "--pipeline-parallel-size": "pp-size",
        "--tensor-parallel-size": "tp-size",
        "--tp": "tp-size",
    },
    model="model-path",
    length="context-length",
    lifts_length="SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
    own_variables="SGLANG_|SGL_|FLASHINFER_NVFP4_|USE_TRITON_|USE_ROCM_|DEEP_NORMAL_",
    harmless_variables=[f"SGLANG_{name}" for name in _VARIABLES.split()],
)
