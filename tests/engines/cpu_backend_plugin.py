"""A vLLM plugin that build_cpu_backend.py installs. It mends two things that would kill the engine."""


def register():
    map_experts()
    sample_with_torch()


def map_experts():
    """vLLM 0.35.0 ignores `expert_map` on a CPU: its kernel indexes the rank's own experts by global id."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def apply_local_experts(self, *, topk_ids, topk_weights, expert_map, **others):
        if expert_map is not None:
            local_ids = expert_map[topk_ids]  # -1 for another rank's expert
            topk_ids, topk_weights = local_ids.clamp(min=0), topk_weights * (local_ids >= 0)
        apply(self, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=expert_map, **others)

    CPUUnquantizedExperts.apply = apply_local_experts


def sample_with_torch():
    """Triton's interpreter cannot run the kernel for top-k and top-p, so vLLM takes its own fallback."""
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False
