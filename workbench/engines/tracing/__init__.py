"""The tensors that an engine's modules took and gave, whichever engine it was and however they were recorded."""
