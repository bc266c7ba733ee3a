"""What the engine builds from a checkpoint: observed in the real vLLM, or predicted by rules."""
