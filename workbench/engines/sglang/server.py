"""What a running SGLang states of itself, and its own API, which names every token by id."""

from typing import Any

from workbench.checkpoint.parsing import Json
from workbench.engines.completions import NO_PENALTIES, Completions, IdOf, Request, Row, Scored, finite
from workbench.engines.deployment import Deployment
from workbench.engines.gpus import Gpu
from workbench.engines.server import Server, version_in
from workbench.engines.serving import Serving
from workbench.intent.kv_cache import cache_dtype

# The flags that a suggestion depends on, by their names in `/server_info`.
_STATED = {
    "moe_runner_backend": "moe-runner-backend",
    "moe_a2a_backend": "moe-a2a-backend",
    "fp8_gemm_runner_backend": "fp8-gemm-backend",
    "disable_decode_cuda_graph": "disable-decode-cuda-graph",
    "disable_prefill_cuda_graph": "disable-prefill-cuda-graph",
    "max_running_requests": "max-running-requests",
}


class Generate(Completions):
    path = "generate"

    def body(self, request: Request, model: str, top: int) -> Json:
        return {
            "input_ids": request.prompt,
            "sampling_params": {"max_new_tokens": request.max_tokens, "temperature": 0, "ignore_eos": True}
            | NO_PENALTIES,
            "return_logprob": True,
            "logprob_start_len": 0 if request.echo else -1,
            "top_logprobs_num": top,
            "cache_salt": request.salt,
        }

    def read(self, request: Request, answer: Any, id_of: IdOf) -> Scored:
        said, prompt = answer["meta_info"], request.prompt
        rows = _rows(said, "input", 1) if request.echo else [{} for _ in prompt[1:]]
        made = [id for _, id, _ in said["output_token_logprobs"]] if request.max_tokens > 1 or not request.echo else []
        rows += _rows(said, "output", 0) if made else []
        return Scored([*prompt, *made], rows, len(made), said.get("cached_tokens"))


def read_server(server: Server, given: Deployment) -> None:
    """A gateway may pass on only the OpenAI API. The launch line then has to tell."""
    stated = server.document("server_info") or server.document("get_server_info")
    if (version := version_in(stated)) and not server.is_adapter:
        server.api = Generate()
    chunk, block = stated.get("chunked_prefill_size"), stated.get("page_size")
    no_cache = stated.get("disable_radix_cache", "--disable-radix-cache" in given.other_words or None)
    dtype = str(stated.get("kv_cache_dtype", "auto"))
    server.serving = Serving(
        version=version,
        chunk=max(chunk, 0) if isinstance(chunk, int) else given.number_after("--chunked-prefill-size"),
        usual_chunk=_usual_chunk(given.gpu),
        prefix_cache=None if no_cache is None else not no_cache,
        block=block if isinstance(block, int) and block > 0 else given.number_after("--page-size") or 1,
        quantized_cache=None if dtype == "auto" else bool(cache_dtype(dtype)),
        flags={flag: str(stated[name]) for name, flag in _STATED.items() if name in stated},
    )


def _usual_chunk(gpu: Gpu) -> int:
    """As `memory_hook.py` has it. Of a card whose memory is not known, the largest."""
    sizes = ((20, 2048), (60, 4096), (160, 8192))
    return next((chunk for gibibytes, chunk in sizes if 0 < gpu.memory < gibibytes << 30), 16384)


def _rows(said: Any, side: str, first: int) -> list[Row]:
    """Each entry is a log-probability, an id and a text."""
    own = said[f"{side}_token_logprobs"]
    tops = said.get(f"{side}_top_logprobs") or [None] * len(own)
    pairs = zip(own[first:], tops[first:], strict=True)
    return [{int(id): finite(value) for value, id, _ in (*(top or ()), token)} for token, top in pairs]
