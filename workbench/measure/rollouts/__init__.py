"""The gap between an RL run's rollout engine and its trainer."""
