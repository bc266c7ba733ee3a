"""Find, explain and fix faults in FP8 mixture-of-experts checkpoints."""
