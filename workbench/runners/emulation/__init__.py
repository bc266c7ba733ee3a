"""transformers' own layers, run one at a time with the arithmetic of the engine's kernels."""
