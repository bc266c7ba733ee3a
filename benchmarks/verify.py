"""Times `verify` against the update that it checks, on Granite in a real `vllm.LLM` on a CPU.

Run by vLLM's Python, from the repository's root: `python -m benchmarks.verify GRANITE_FP8`.
"""

import os
import re
import statistics
import sys
import timeit
from pathlib import Path
from typing import Any

from benchmarks import GRANITE
from tests.engines.real_vllm import ROOT, use_cpu_engine


def main(served: Path) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    use_cpu_engine(served)
    import vllm
    from transformers import AutoModelForCausalLM

    import workbench

    llm, weights = vllm.LLM(str(served)), AutoModelForCausalLM.from_pretrained(GRANITE).state_dict()
    recipe: dict[str, Any] = {"served": served}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/sync.md").read_text(), re.DOTALL)[0], recipe)
    sent = list(recipe["quantize"](weights.items()))
    steps = {
        "the update": lambda: recipe["send"](llm, recipe["quantize"](weights.items())),
        "verify, given BF16": lambda: workbench.verify(llm, weights).status,
        "verify, given what was sent": lambda: workbench.verify(llm, sent).status,
    }
    for name, step in steps.items():
        print(f"| {name} | {step()} | {statistics.median(timeit.repeat(step, number=1, repeat=3)):.1f} s |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
