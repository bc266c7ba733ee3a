"""Builds a model, loads its headers, and prepares its kernels."""

from __future__ import annotations

from typing import Any

from workbench.engines.worker import forking

from . import fake_gpu


def serve(capability: str) -> None:
    forking.serve("vllm", _prepare, capability)


def _prepare(capability: list[int]) -> forking.Answerer:
    fake_gpu.install(capability)
    from vllm.config import set_current_vllm_config

    from workbench.engines.worker import loading

    from . import building, post_load

    def answer(question: forking.Question) -> dict[str, Any]:
        build = building.build(question.model, question.settings)
        if build.model is None:
            return build.describe()
        with set_current_vllm_config(build.config):
            loaded = loading.load(build.model, question) if question.settings["load"] else {}
        described = build.describe()  # before the next step, which rearranges the parameters
        question.report("preparing the kernels", 0, 0)
        return {**described, **loaded, "post_load": post_load.process(build)}

    return answer
