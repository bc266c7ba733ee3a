"""What `load_model` gives: a checkpoint in a deployment, with its tensors and its variants."""
