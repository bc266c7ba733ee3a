"""The ways to a live engine's workers: through an `LLM`, an `AsyncLLM` or a server."""

import asyncio
import json
import pkgutil
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from workbench.engines.server import Server, version_in
from workbench.engines.vllm import PACKAGE
from workbench.engines.vllm.worker.extension import MARK, WorkerExtension, answer
from workbench.errors import WorkbenchError

Made = TypeVar("Made")
_METHOD = WorkerExtension.workbench_digests.__name__
_EXTENSION = "workbench.WorkerExtension"
_SWITCH = "VLLM_ALLOW_INSECURE_SERIALIZATION"


class Workers(NamedTuple):
    model: str  # the folder or hub id that the engine was started from
    version: str
    ranks: int  # in the whole engine; fewer may answer
    launched_apart: bool  # under `external_launcher`, where each process reaches its own
    ask: Callable[[str], list[str]]  # what `WorkerExtension` answers on each


def workers_of(live: Any) -> Workers | None:
    """None if it is no engine of vLLM's."""
    if isinstance(live, str):
        return _of_server(Server(live, "")) if live.startswith(("http://", "https://")) else None
    if not is_llm(live) and not _is_async(live):
        return None
    config = (live.llm_engine if is_llm(live) else live).vllm_config
    parallel = config.parallel_config
    named, apart = parallel.worker_extension_cls, parallel.distributed_executor_backend == "external_launcher"
    # Calling a method that is absent would put an engine of several ranks out of step.
    if named and hasattr(pkgutil.resolve_name(named), _METHOD):
        ask = partial(_ask_llm if is_llm(live) else _ask_async, live)
    elif is_llm(live):
        ask = partial(_pass_function, live, named)
    else:
        raise _lacks_extension(named)
    return Workers(
        model=model_name(config.model_config.model, config.model_config.revision),
        version=sys.modules["vllm"].__version__,
        ranks=parallel.world_size if apart else parallel.world_size * parallel.data_parallel_size,
        launched_apart=apart,
        ask=ask,
    )


def is_llm(live: Any) -> bool:
    return hasattr(live, "apply_model") and hasattr(live, "llm_engine")


def model_name(model: str, revision: str | None) -> str:
    return f"{model}@{revision}" if revision and not Path(model).exists() else model


def awaitable(live: Any, work: Callable[[], Made]) -> Awaitable[Made] | None:
    """An `AsyncLLM` answers only while its event loop runs, so within a loop the work goes to a thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return None
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def on_callers_card() -> Made:  # a trainer's iterator gathers on the thread's current one
        with torch.cuda.device(card):
            return work()

    async def run() -> Made:
        if _loop_of(live) is None:
            await live.is_sleeping()  # any first call ties the engine to this loop
        return await asyncio.to_thread(on_callers_card)

    return run() if _is_async(live) else None


def _lacks_extension(named: str) -> WorkbenchError:
    both = f"a subclass of both `{named}` and `{_EXTENSION}`"
    wanted = both if named else f"`{_EXTENSION}`, or to a subclass of that and any class that it has already"
    return WorkbenchError(f"This engine's workers cannot be asked. Set its `worker_extension_cls` to {wanted}.")


def _ask_llm(llm: Any, question: str) -> list[str]:
    return llm.collective_rpc(_METHOD, args=(question,))


def _pass_function(llm: Any, named: str, question: str) -> list[str]:
    """With no extension, as where a trainer builds the engine in its own process."""
    engine = llm.llm_engine
    executor = getattr(engine, "model_executor", None)  # only in this process; it tells weights from the KV cache
    if "weights" in executor.sleeping_tags if executor else engine.is_sleeping():
        return [json.dumps({"asleep": True})]
    try:
        return llm.apply_model(partial(answer, question=question))
    except TypeError as error:
        if _SWITCH not in str(error):
            raise
        raise _lacks_extension(named) from None


def _is_async(live: Any) -> bool:
    return hasattr(live, "vllm_config") and hasattr(getattr(live, "engine_core", None), "collective_rpc_async")


def _loop_of(llm: Any) -> asyncio.AbstractEventLoop | None:
    """That of the task which reads the engine's answers."""
    task = llm.engine_core.resources.output_queue_task
    return task and task.get_loop()


def _ask_async(llm: Any, question: str) -> list[str]:
    async def ask() -> list[str]:
        # With data parallelism `collective_rpc` gives only the first replica's answers.
        if every := getattr(llm.engine_core, "call_utility_all_async", None):
            return [
                one for replica in await every("collective_rpc", _METHOD, None, (question,), None) for one in replica
            ]
        return await llm.collective_rpc(_METHOD, args=(question,))

    loop = _loop_of(llm)
    if loop is None or loop.is_closed():
        return _in_own_loop(llm.engine_core, ask())
    return (
        asyncio.run_coroutine_threadsafe(ask(), loop).result() if loop.is_running() else loop.run_until_complete(ask())
    )


def _in_own_loop(client: Any, call: Coroutine[Any, Any, list[str]]) -> list[str]:
    """The client stays tied to the first loop that uses it, and queues an error when that ends. Both are undone."""
    before = client.resources.output_queue_task, client.outputs_queue
    client.resources.output_queue_task, client.outputs_queue = None, asyncio.Queue()
    try:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # this leaves the thread's own loop alone
            return runner.run(call)
    finally:
        client.resources.output_queue_task, client.outputs_queue = before


def _of_server(server: Server) -> Workers | None:
    if server.engine != PACKAGE.name:
        return None
    size = server.ask("get_world_size")
    if size is None:
        raise WorkbenchError(
            f"The server at {server.url} gives no way to its workers. On a private address, start it with "
            f"VLLM_SERVER_DEV_MODE=1 and `--worker-extension-cls {_EXTENSION}`."
        )

    def call(method: str, *args: str) -> list[str]:
        return (server.ask("collective_rpc", {"method": method, "args": args}) or {}).get("results", [])

    try:
        if set(call("__getattr__", "__doc__")) != {MARK}:  # every worker has this, so the call cannot fail
            raise _lacks_extension("")
        name = model_name(**json.loads(call(WorkerExtension.workbench_model.__name__)[0]))
        count = int(size["world_size"])
    except (LookupError, TypeError, ValueError):
        raise WorkbenchError(f"The server at {server.url} does not answer as vLLM does.") from None
    return Workers(name, version_in(server.document("version")), count, False, partial(call, _METHOD))
