"""A runner takes token ids and yields named tensors. It judges nothing."""
