"""The quantized forward pass, and its layer-by-layer comparison with a reference."""
