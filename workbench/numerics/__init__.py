"""FP8 arithmetic and layer-by-layer measurement."""
