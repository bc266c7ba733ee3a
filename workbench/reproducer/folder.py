"""A case as files. The script is made only of our own source: whatever a checkpoint or an engine named is data."""

import inspect
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save

from workbench.checkpoint.writer import check_destination
from workbench.errors import WorkbenchError
from workbench.paths import cleaning_up_on_termination, real_path
from workbench.reproducer import plain
from workbench.reproducer.case import Case

README, SCRIPT, TENSORS, STEP = "README.md", "reproduce.py", "tensors.safetensors", "step.json"
_SCRIPT = '''\
"""{summary} It exits with 1 while they differ. See README.md."""

{imports}


{functions}

if __name__ == "__main__":
    here = Path(__file__).parent
    t, step = load_file(here / "{tensors}"), json.loads((here / "{step}").read_text())
    reference = {reference}
    actual = t["actual"]  # to try a fix, put the engine's new output here

    error = {measure}(actual.float(), reference{arguments})
    print(f"Error of the engine's output: {{error:.2%}}")
{ours}
    print(f"Rounding explains up to:      {{step['limit']:.2%}}")
    sys.exit(0 if error <= step["limit"] else 1)
'''
_OURS = """\
    ours = {measure}(t["expected"].float(), reference{arguments})
    print(f"Error of the expected output: {{ours:.2%}}")"""
_STORED = '    print("The step is not computed here. The reference is the stored `expected`, from an emulation.")'
_IMPORTS = {  # by a pattern for its use
    "import json\nimport sys\nfrom pathlib import Path": "",
    "from typing import Any": r"\bAny\b",
    "": "",
    "import torch": r"\btorch\.",
    "import torch.nn.functional as F": r"\bF\.",
    "from safetensors.torch import load_file\nfrom torch import Tensor": "",
}


def script_of(case: Case) -> str:
    recipe, measure = case.recipe, case.evidence.measure
    sources = [*(_sources(recipe.function) if recipe else ()), *_sources(measure)]
    functions = "\n\n".join(sources)
    call = {"measure": measure.__name__, "arguments": "".join(f', t["{name}"]' for name in case.evidence.arguments)}
    return _SCRIPT.format(
        summary=f"Holds the engine's output against {'plain torch' if recipe else 'a stored one'}.",
        imports="\n".join(line for line, use in _IMPORTS.items() if re.search(use, functions)),
        functions=functions,
        tensors=TENSORS,
        step=STEP,
        reference=f'{recipe.function.__name__}(t, step["config"])' if recipe else 't["expected"].float()',
        ours=_OURS.format(**call) if recipe else _STORED,
        **call,
    )


def _sources(function: Callable[..., Any]) -> Iterator[str]:
    """After those of the functions that it calls."""
    for name in function.__code__.co_names:
        if inspect.isfunction(called := getattr(plain, name, None)):
            yield from _sources(called)
    yield inspect.getsource(function)


def write_reproducer(case: Case, readme: str, out: Path) -> None:
    """The folder appears whole or not at all."""
    step = {
        "module": case.module,
        "step": case.step,
        "limit": case.evidence.limit,
        "config": case.recipe.settings if case.recipe else {},
        "stored_as": case.stored_as,
        "tokens": case.tokens,
    }
    entries = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in step.items())
    files = {README: readme, SCRIPT: script_of(case), STEP: f"{{\n{entries}\n}}\n"}
    target = real_path(out)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    with cleaning_up_on_termination():
        try:
            partial.mkdir(parents=True)
            for name, text in files.items():
                (partial / name).write_text(text, encoding="utf-8")
            (partial / TENSORS).write_bytes(save(case.tensors))
            check_destination(out)
            partial.rename(target)
        except OSError as error:
            raise WorkbenchError(f"{out} could not be written: {error.strerror or error}.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
