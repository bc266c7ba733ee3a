"""A model's weights against its reference's, with nothing run."""
