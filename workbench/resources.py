from pathlib import Path


def shipped(folder: str) -> Path:
    """`data` or `notebooks`: inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


DEMO_MODEL = shipped("data") / "tiny-qwen3-moe"
DEMO_PROMPT = "What is the capital of France?"
