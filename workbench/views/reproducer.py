"""A reproducer's README, to paste into an issue. Whatever a checkpoint or an engine named stays text."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from workbench.diagnosis.finding import counted
from workbench.reproducer.case import Case
from workbench.reproducer.folder import SCRIPT, STEP, TENSORS
from workbench.result import JobResult
from workbench.views.markdown import code, grid, prose
from workbench.views.privacy import shareable

_STEP_NOTES = {
    "routing": "Both have a column for each expert: its routing weight, or zero.",
    "experts": "`topk_ids` and `topk_weights` are the routing that the experts were given.",
}


def render_readme(result: JobResult, case: Case) -> str:
    kernel = replace(result.traced, kernels={"": case.kernel}) if result.traced else None
    return "\n\n".join(filter(None, _paragraphs(shareable(replace(result, traced=kernel)), case))) + "\n"


def _paragraphs(result: JobResult, case: Case) -> Iterator[str]:
    assert result.traced and result.engine
    traced, engine = result.traced, f"{result.engine.title} {result.engine.version}"
    own = (one for one in result.errors if one.details.get("step") == case.step)
    found = next((one for one in own if case.layer in (one.details["layers"] or [None])), result.errors[0])
    yield f"# {prose(engine)}: wrong output of {code(case.module)} ({case.step})"
    yield prose(found.explanation)
    ranks = f"{traced.ranks}" + (", with expert parallelism" if traced.expert_parallel else "")
    facts = {
        "Model": result.model,
        "Launch line": traced.launch,
        "Kernel": traced.kernels[""],
        "Ranks": ranks if case.rank is None else f"{ranks}; wrong on rank {case.rank}",
        "dtype": traced.dtype,
        "KV cache": traced.kv_cache,
        "GPU": result.versions.get("the engine's gpu", "none recorded"),
    }
    versions = {name: version for name, version in result.versions.items() if name != "the engine's gpu"}
    rows = [[prose(name), code(value)] for name, value in (facts | versions).items() if value]
    yield grid(["Engine", f"{prose(engine)}, in eager mode"], rows)

    yield "## To reproduce"
    yield f"```\npython {SCRIPT}    # needs only torch and safetensors\n```"
    theirs, ours = (f"{error:.2%}" if math.isfinite(error) else "NaN or infinity" for error in case.errors)
    tokens = counted(len(case.tensors["actual"]), "token")
    if case.recipe:
        yield (
            f"It computes the step for {tokens} in float32. Against that, the engine's output is off by {theirs} "
            f"and the expected one by {ours}. Rounding explains up to {case.evidence.limit:.2%}."
        )
    else:
        yield (
            f"It does not compute this step, and only compares the stored outputs for {tokens}. "
            f"They differ by {theirs}, where rounding explains up to {case.evidence.limit:.2%}."
        )
    yield "It exits with 1 while they differ."

    yield "## Tensors"
    remarks = [
        f"In `{TENSORS}`, `actual` is what the engine gave, and `expected` is from fp8-workbench's emulation.",
        _STEP_NOTES.get(case.step, ""),
        "Both are less the rest of the block's output, such as a shared expert's." if case.is_net else "",
        "The ranks' shares are put together." if traced.ranks > 1 else "",
        f"Emulated, since the trace lacks it: {', '.join(map(code, case.emulated))}." if case.emulated else "",
        f"`{STEP}` has the settings, and the checkpoint's name for each weight.",
        "It also has the token ids up to each token." if case.tokens else "",
    ]
    yield " ".join(filter(None, remarks))
    yield grid(["Tensor", "dtype", "Shape"], list(_tensor_rows(case)))


def _tensor_rows(case: Case) -> Iterator[list[str]]:
    """The first expert's stand for all."""

    def expert(name: str) -> str:
        return name.split(".")[1] if name.startswith("experts.") else ""

    experts = [number for number, _ in groupby(sorted(filter(None, map(expert, case.tensors)), key=int))]
    for name, tensor in case.tensors.items():
        if expert(name) in ("", *experts[:1]):
            shown = f"experts.{{{','.join(experts)}}}.{name.split('.', 2)[2]}" if expert(name) else name
            yield [code(shown), str(tensor.dtype).removeprefix("torch."), code(str(list(tensor.shape)))]
