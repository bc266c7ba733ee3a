"""Rollouts of an RL run: sampled tokens with their log-probabilities."""
