"""What an update, which rounds to nearest, loses against GPTQ, on the demo model in INT4."""

import json
import subprocess
import tempfile
from pathlib import Path
from statistics import mean

from transformers import AutoTokenizer

import workbench
from workbench.resources import DEMO_MODEL, shipped

ROOT = Path(__file__).parent.parent


def main() -> None:
    prompts = [json.loads(line) for line in (shipped("data") / "prompts.jsonl").read_text().splitlines()]
    texts = [prompt["text"] for prompt in prompts if "text" in prompt]
    calibration = AutoTokenizer.from_pretrained(DEMO_MODEL)(texts[::2])["input_ids"]
    options = {"prompts": texts[1::2], "tokens": 2048, "engine": "rules", "device": "cpu"}
    with tempfile.TemporaryDirectory() as served:
        command = [ROOT / ".cache/llmcompressor/bin/python", ROOT / "benchmarks/run_gptq.py", DEMO_MODEL, served]
        subprocess.run(command, input=json.dumps(calibration), text=True, check=True)
        print(f"Calibrated on {sum(map(len, calibration)):,} tokens.")
        for name, command_of in (("GPTQ", workbench.compare), ("After an update", workbench.sync)):
            result = command_of(served, DEMO_MODEL, **options)
            output, error = result.output, mean(layer.moe_error for layer in result.layers)
            print(
                f"{name}: {result.status}, MoE error {error:.1%}, KL {output.kl:.2g} ± {output.kl_standard_error:.1g} "
                f"on {output.tokens:,} tokens"
            )


if __name__ == "__main__":
    main()
