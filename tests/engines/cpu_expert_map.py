"""A vLLM plugin that build_cpu_backend.py installs, so that expert parallelism runs on the CPU back end.

vLLM 0.35.0 ignores `expert_map` there: its kernel indexes the rank's own experts by global id, and crashes.
"""


def register():
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def apply_local_experts(self, *, topk_ids, topk_weights, expert_map, **others):
        if expert_map is not None:
            local_ids = expert_map[topk_ids]  # -1 for another rank's expert
            topk_ids, topk_weights = local_ids.clamp(min=0), topk_weights * (local_ids >= 0)
        apply(self, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=expert_map, **others)

    CPUUnquantizedExperts.apply = apply_local_experts
