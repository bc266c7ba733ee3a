"""What each engine's release makes of published models: `python -m benchmarks.engines ENGINE...`."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import workbench
from benchmarks.speed import listing
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import locate
from workbench.checkpoint.sources import open_checkpoint
from workbench.jobs.demo import write_broken_model
from workbench.resources import DEMO_MODEL

LAYERS = 4  # every kind of layer is among the first four
LISTINGS = {
    "Qwen3-30B": "Qwen--Qwen3-30B-A3B-FP8",
    "GLM-4.5": "zai-org--GLM-4.5-FP8",
    "Qwen3-Next": "Qwen--Qwen3-Next-80B-A3B-Instruct-FP8",
    "MiniMax-M2.7": "MiniMaxAI--MiniMax-M2.7",
    "DeepSeek-V3.2": "deepseek-ai--DeepSeek-V3.2",
}


def first_layers(model: Checkpoint) -> Checkpoint:
    places = {name: locate(name, model.layer_count)[0] for name in model.tensors}
    kept = [name for name, place in places.items() if place.tower == "text" and (place.layer or 0) < LAYERS]
    lists = {key: v[:LAYERS] for key, v in model.config.items() if isinstance(v, list) and len(v) == model.layer_count}
    config = model.config | lists | {"num_hidden_layers": LAYERS}
    return replace(model, config=config, tensors={name: model.tensors[name] for name in kept})


def outcome(result: workbench.Result) -> str:
    if why := [*(found.message for found in result.errors), *map(str, result.coverage.open_gaps)]:
        print(f"{result.engine}, {result.model}: {why[0]}", file=sys.stderr)
    refused = any(found.code == "engine-refuses" for found in result.errors)
    return "refused" if refused else "wrong" if result.errors else result.status


def main(engines: list[str]) -> None:
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent)
        models = {title: first_layers(open_checkpoint(listing(name, folder))) for title, name in LISTINGS.items()}
        workbench.quantize(DEMO_MODEL, folder / "nvfp4", scheme="nvfp4")
        models["Demo in NVFP4"] = open_checkpoint(folder / "nvfp4")
        models["Demo's fault"] = open_checkpoint(write_broken_model(folder / "broken"))
        print(f"| Engine | {' | '.join(models)} |\n|{'---|' * (len(models) + 1)}")
        for engine in engines:
            results = [workbench.audit(model, engine=engine, gpu="h100") for model in models.values()]
            release = f"{results[0].engine.title} {results[0].engine.version}"
            print(f"| {release} | {' | '.join(map(outcome, results))} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
