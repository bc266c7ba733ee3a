"""Repairs, as lazy edits of a checkpoint."""
