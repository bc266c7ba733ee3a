"""How to make SGLang write a dump that can be traced. `docs/trace.md` has the same."""

VARIABLES = "DUMPER_ENABLE=1 DUMPER_NON_INTRUSIVE_MODE=all DUMPER_ENABLE_OUTPUT_CONSOLE=0 DUMPER_DIR=dump"
# Hooks do not run in a graph, a cached prefix is not computed, and a norm that is fused with the sum is never called.
FLAGS = (
    "--disable-decode-cuda-graph --disable-prefill-cuda-graph --disable-radix-cache "
    "--enforce-disable-flashinfer-allreduce-fusion --skip-server-warmup"
)
LAYERS_FILTER = "layer_id in (None, 1) or search('input_layernorm', name)"
REQUEST = '{"text": "A PROMPT OF 64 TOKENS OR MORE", "sampling_params": {"max_new_tokens": 5}}'
RECIPE = (
    f"Put `{VARIABLES}` before your launch line, and `{FLAGS}` after it. Send `{REQUEST}` to the server's /generate, "
    "and stop the server. Then run `fp8-workbench trace MODEL --dump dump --launch LINE`. "
    f'To record only some layers, also set `DUMPER_FILTER="{LAYERS_FILTER}"`.'
)
