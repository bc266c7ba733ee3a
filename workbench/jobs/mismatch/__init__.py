"""`mismatch`: the gap between a rollout engine's log-probabilities and a trainer's, and what it is made of."""
