"""vLLM: its real loader in a probe, the rules that predict it, and its fused-MoE kernel."""
