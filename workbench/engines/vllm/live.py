"""Asks the workers of a live engine for digests of their weights, or to record their tensors."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from workbench.checkpoint.names import FUSED_PARTS
from workbench.checkpoint.parsing import Json
from workbench.engines.deployment import Deployment
from workbench.engines.held import EVERY_LAYER, HeldWeights, read_digests
from workbench.engines.tracing.recorded import recorded_trace
from workbench.engines.tracing.trace import LiveEngine, Request, Trace, TracedEngine
from workbench.engines.vllm import PACKAGE
from workbench.engines.vllm.launch import launch_line
from workbench.engines.vllm.worker.recording import record, weight_digests
from workbench.engines.vllm.workers import is_llm, model_name, workers_of
from workbench.engines.worker.exchange import Unsupported, summary
from workbench.errors import WorkbenchError
from workbench.intent.kv_cache import cache_dtype

FUSED = {name: list(parts) for name, parts in FUSED_PARTS.items()}
_SWITCH = "VLLM_ALLOW_INSECURE_SERIALIZATION"
_SAME_PROCESS = f"VLLM_ENABLE_V1_MULTIPROCESSING=0, or with {_SWITCH}=1"
_ASLEEP = 'the engine is asleep, so its weights cannot be read. Call `wake_up(tags=["weights"])` first'


def held_weights(live: Any, layout_only: bool = False, layers: range = EVERY_LAYER) -> HeldWeights | None:
    if (workers := workers_of(live)) is None:
        return None
    question = {"fused": FUSED, "layout": layout_only, "layers": [layers.start, layers.stop, layers.step]}
    try:
        answers = list(map(json.loads, workers.ask(json.dumps(question))))
        if failure := next((one["error"] for one in answers if "error" in one), None if answers else "none answered"):
            raise WorkbenchError(f"vLLM's workers could not read their weights ({failure}).")
        if any(one.get("asleep") for one in answers):
            return HeldWeights(workers.model, workers.version, [], {}, obstacle=_ASLEEP, asleep=True)
        held = read_digests(workers.model, workers.version, answers)
    except WorkbenchError:
        raise
    except Exception as error:  # an engine may fail in any way
        raise WorkbenchError(f"vLLM failed while it was asked for its weights ({summary(error)}).") from error
    return held._replace(silent_ranks=max(workers.ranks - len(answers), 0), launched_apart=workers.launched_apart)


def live_engine(llm: Any) -> LiveEngine | None:
    if not is_llm(llm):
        return None
    config = llm.llm_engine.vllm_config
    if not config.model_config.enforce_eager:
        raise WorkbenchError(
            "This engine is not in eager mode, and hooks do not run inside compiled code or CUDA graphs. "
            f"Start it with enforce_eager=True, and with {_SAME_PROCESS}."
        )
    if config.speculative_config or config.parallel_config.data_parallel_size > 1:
        raise WorkbenchError("To trace this engine, start it with no speculative decoding and no data parallelism.")
    return LiveEngine(model_name(config.model_config.model, config.model_config.revision), partial(_record, llm))


def trace_of(request: Request, answer: Json, digests: Callable[[], list[Json]]) -> Trace:
    """From what `record` gave."""
    facts = dict(answer["engine"])
    pp, overrides = facts.pop("pp"), facts["overrides"]
    deployment = Deployment(
        PACKAGE.name,
        None,
        tp=facts["ranks"],
        pp=pp,
        expert_parallel=bool(facts["expert_ranks"]),
        quantization=facts["quantization"],
        kv_cache_dtype=facts["kv_cache"],
        flags=(("dtype", facts["dtype"]),),
        other_words=("--enforce-eager",),
    )
    facts |= {
        "kv_cache": cache_dtype(facts["kv_cache"]),
        "overrides": json.dumps(overrides, default=str) if overrides else "",
        "launch": launch_line(deployment, "MODEL"),
        "unchecked": [("the effect of `hf_overrides`", "it is a function")] if overrides is None else [],
    }
    return recorded_trace(request, TracedEngine(PACKAGE.name, compiles=True, **facts), answer["batches"], digests)


def _record(llm: Any, request: Request) -> Trace:
    with _answering():
        answer = record(
            llm, request.prompts, request.layers, request.layer_count, FUSED, request.folder, request.progress
        )
    return trace_of(request, answer, _answering()(partial(weight_digests, llm, FUSED)))


@contextmanager
def _answering() -> Iterator[None]:
    try:
        with _passing_functions():
            yield
    except WorkbenchError:
        raise
    except Unsupported as error:
        raise WorkbenchError(f"This engine cannot be traced: {error}.") from None
    except Exception as error:  # an engine may fail in any way
        raise WorkbenchError(f"vLLM failed while it was being traced ({summary(error)}).") from error


@contextmanager
def _passing_functions() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        if _SWITCH not in str(error):
            raise
        said = f"vLLM passes no function to an engine in another process. Start it with {_SAME_PROCESS}."
        raise WorkbenchError(said) from None
