"""Records a live transformers model, one prompt at a time."""

import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoint.parsing import Json
from workbench.checkpoint.transformers_private import attention_wrapped
from workbench.engines.tracing.recorded import recorded_trace
from workbench.engines.tracing.trace import LiveEngine, Request, Trace, TracedEngine
from workbench.engines.transformers import PACKAGE
from workbench.engines.transformers.digests import digests
from workbench.engines.worker.module_tensors import hooked_logits, token_axis
from workbench.engines.worker.recorder import (
    DECODED_TOKENS,
    KEY,
    QUERY,
    TOPK_IDS,
    TOPK_WEIGHTS,
    Recorder,
    is_norm,
    named_once,
)
from workbench.errors import WorkbenchError, summary

_LOGITS_ROWS = 4  # or a few more, spread over a prompt, since each has the whole vocabulary


def live_engine(model: Any) -> LiveEngine | None:
    library = sys.modules.get("transformers")
    if type(model).__name__ == "OptimizedModule":
        raise WorkbenchError("This model is compiled, and hooks need eager mode. Give the one that was compiled.")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return None
    if model.get_output_embeddings() is None:
        raise WorkbenchError(f"{type(model).__name__} has no head. Load the model with AutoModelForCausalLM.")
    return LiveEngine(model.name_or_path, partial(_record, model))


class _Hooks(Recorder):
    def __init__(self, folder: Path, layers: list[int]) -> None:
        super().__init__(folder, 0, layers)
        self.running = range(0)  # the positions of the next step
        self.kernels: dict[str, str] = {}
        self.fused: set[str] = set()
        self._axes: dict[tuple[int | None, str], int] = {}
        self._hooked: set[nn.Module] = set()

    def hook_layer(self, layer: nn.Module, whole: bool) -> None:
        inside: set[nn.Module] = set()
        for name, module in named_once(layer) if whole else ():
            parent = layer.get_submodule(name.rpartition(".")[0])
            if module in inside:
                continue
            self._hooked.add(module)
            self.kernels[name] = type(module).__name__
            if name.endswith("experts") and module is getattr(parent, "experts", None):
                inside.update(module.modules())
                self.before(module, partial(self._experts, name))
            elif name.endswith((".gate", ".router")) and hasattr(parent, "experts") and not _is_linear(module):
                inside.update(module.modules())
                self.undo.enter_context(hooked_logits(module, partial(self._router, name)))
                continue
            elif is_norm(module) or isinstance(module, nn.Linear):
                self.keep_input(name, module)
            elif not any(module.children()):
                continue
            self.keep_output(name, module)

    def positions_of(self, arguments: list[Any]) -> list[int]:
        return list(self.running)

    def rows(self, name: str, tensor: Tensor) -> Tensor | None:
        """With a cache, some modules see the earlier tokens too. Prefill, which comes first, shows the axis."""
        count = len(self.running)
        axis = 2 if name in (QUERY, KEY) else self._axes.setdefault((self.layer, name), token_axis(tensor, count))
        if axis == 0:
            return tensor.reshape(count, -1) if tensor.ndim and len(tensor) % count == 0 else None
        return tensor.movedim(axis, 0)[-count:].reshape(count, -1) if tensor.shape[axis] >= count else None

    def attend(self, attend: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for name, tensor in zip((QUERY, KEY), args if module in self._hooked else (), strict=False):
            self.guarded(self.keep)(name, tensor)
        return attend(module, *args, **kwargs)

    def _router(self, name: str, logits: Tensor) -> Tensor:
        self.guarded(self.keep)(f"{name}.output", logits)
        return logits

    def _experts(self, name: str, arguments: list[Any]) -> None:
        if not arguments[2:]:  # Llama 4 gives every token to every expert
            self.fused.update((TOPK_IDS, f"{name}.output"))
        for key, tensor in zip(
            (f"{name}.input", TOPK_IDS, TOPK_WEIGHTS), arguments * (len(arguments) > 2), strict=False
        ):
            self.keep(key, tensor)


def _is_linear(router: nn.Module) -> bool:
    """Whether it only multiplies. A quantized one does so with a kernel of its own."""
    return type(router).__name__.endswith("Linear")


def _record(model: Any, request: Request) -> Trace:
    batches, recorder = [], None
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():  # dropout would be taken for a fault
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for number, prompt in enumerate(request.prompts):
            request.progress("Recording the engine", number, len(request.prompts))
            (folder := request.folder / str(number)).mkdir()
            recorder = _Hooks(folder, request.layers)
            ids = _run(model, recorder, prompt, request.layer_count)
            requests = [{"prompt": number, "ids": ids}]
            batches.append({"folder": folder.name, "positions": recorder.positions, "requests": requests})
    assert recorder
    method = getattr(getattr(model.config, "quantization_config", None), "quant_method", "")
    engine = TracedEngine(
        PACKAGE.name,
        sys.modules["transformers"].__version__,
        model.name_or_path,
        dtype=str(model.dtype).removeprefix("torch."),
        quantization=str(getattr(method, "value", method)),
        kernels=recorder.kernels,
        fused=sorted(recorder.fused),
        versions=dict(_versions(model)),
    )
    return recorded_trace(request, engine, batches, lambda: [digests(model)])


def _run(model: Any, recorder: _Hooks, prompt: list[int], layer_count: int) -> list[int]:
    """Gives the prompt with what was decoded after it."""
    ids: list[int] = list(prompt)
    state: Json = {}
    try:
        recorder.attach(model, layer_count)
        recorder.undo.enter_context(attention_wrapped(recorder.attend))
        for _ in range(DECODED_TOKENS + 1):
            recorder.running = range(recorder.running.stop if state else 0, len(ids))
            given = torch.tensor([ids[recorder.running.start :]], device=model.get_input_embeddings().weight.device)
            output = model(input_ids=given, use_cache=True, return_dict=True, **state)
            state = {name: cache for name, cache in output.items() if name in ("cache", "past_key_values")}
            rows = list(range(len(recorder.running)))[:: -max(len(recorder.running) // _LOGITS_ROWS, 1)]
            recorder.keep_logits(output.logits[0, rows], rows)
            ids.append(int(output.logits[0, -1].argmax()))
    except Exception as error:  # a model may fail in any way
        raise WorkbenchError(f"{type(model).__name__} failed while it was being traced ({summary(error)}).") from error
    finally:
        recorder.detach()
    if recorder.failure:
        raise WorkbenchError(f"The modules of {type(model).__name__} could not be recorded ({recorder.failure}).")
    return ids


def _versions(model: Any) -> Iterator[tuple[str, str]]:
    yield from (("python", platform.python_version()), ("torch", str(torch.__version__)))
    if model.device.type == "cuda":
        yield from (("cuda", str(torch.version.cuda)), ("gpu", torch.cuda.get_device_name(model.device)))
