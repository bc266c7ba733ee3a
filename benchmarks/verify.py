"""Times `verify` against the update that it checks, on Granite in a real `vllm.LLM` on a CPU, in CPU time.

Run by vLLM's Python, from the repository's root: `python -m benchmarks.verify GRANITE_FP8`.
"""

import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import GRANITE
from tests.engines.real_vllm import use_cpu_engine
from tests.engines.recipes import block


def main(served: Path) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")
    use_cpu_engine(served)
    import vllm
    from transformers import AutoModelForCausalLM
    from vllm.config import set_current_vllm_config

    import workbench

    llm, weights = vllm.LLM(str(served)), AutoModelForCausalLM.from_pretrained(GRANITE).state_dict()
    recipe: dict[str, Any] = {"served": served}
    exec(block("Updating a live vLLM"), recipe)
    quantize, (worker,) = recipe["quantize"], llm.collective_rpc(lambda worker: worker)

    def update(named_tensors: Iterable[Any]) -> Iterable[Any]:
        """Less the recipe's serializing, which a trainer that shares memory with its engine does not pay."""
        recipe["start"](worker)
        with set_current_vllm_config(worker.vllm_config):
            worker.get_model().load_weights(named_tensors)
        recipe["finish"](worker)
        return named_tensors

    def digested(layers: slice | None = None) -> Iterable[Any]:
        pairs = workbench.digest(llm, sent, layers=layers)
        deque(pairs, maxlen=0)
        return pairs

    sent = list(quantize(weights.items()))
    update(sent)
    taken = digested()
    steps = {
        "The update: quantize and reload": lambda: update(quantize(weights.items())),
        "`verify`, given what was sent": lambda: workbench.verify(llm, sent).status,
        "`digest`, as it is sent": digested,
        "`verify`, given that digest": lambda: workbench.verify(llm, taken).status,
        "Both, on every second layer": lambda: workbench.verify(llm, digested(slice(0, None, 2))).status,
        "`verify`, given BF16": lambda: workbench.verify(llm, weights).status,
    }
    times, statuses = defaultdict(list), {}
    for name, step in [*steps.items()] * 3:  # in turn, so that a busy spell of the machine falls on all alike
        start = time.process_time()
        answer = step()
        times[name].append(time.process_time() - start)
        statuses[name] = answer if isinstance(answer, str) else ""
    for name, taken_times in times.items():
        print(f"| {name} | {min(taken_times):.1f} to {max(taken_times):.1f} s | {statuses[name]} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
