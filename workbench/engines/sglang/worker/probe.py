"""Builds a model and loads its headers."""

from __future__ import annotations

from typing import Any

from workbench.engines.worker import forking

from . import fake_gpu


def serve(capability: str) -> None:
    forking.serve("sglang", _prepare, capability)


def _prepare(capability: list[int]) -> forking.Answerer:
    fake_gpu.install(capability)
    from workbench.engines.worker import loading

    from . import building

    def answer(question: forking.Question) -> dict[str, Any]:
        build = building.build(question.model, question.settings)
        loaded = loading.load(build.model, question) if build.model and question.settings["load"] else {}
        return {**build.describe(), **loaded, "post_load": {"refused": {}, "failed": {}}}

    return answer
