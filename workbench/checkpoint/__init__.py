"""Checkpoints: a config and a lazy mapping from names to tensors. Reading headers imports no torch."""
