"""The class that vLLM mixes into each worker, so that `verify` can call it by name and send no code."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import wraps
from typing import Any

MARK = "This worker has workbench.WorkerExtension."


class WorkerExtension:
    """Give it as `worker_extension_cls`. An engine takes one class, so to keep another, give a subclass of both."""

    _workbench_asleep = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        make: Any = super().__new__
        worker = make(cls) if make is object.__new__ else make(cls, *args, **kwargs)
        # A server's client must know that we are here before it calls, and can safely ask only for what all have.
        worker.__doc__ = MARK
        # A worker does not note that its weights are unmapped, and reading them then kills it. vLLM lets no extension
        # override a method, so these are wrapped on the instance.
        for name, asleep in (("sleep", True), ("discard", True), ("wake_up", False)):
            if hasattr(cls, name):
                setattr(worker, name, _noting(worker, getattr(worker, name), asleep, takes_tags=name != "sleep"))
        return worker

    def workbench_model(self: Any) -> str:
        return json.dumps({"model": self.model_config.model, "revision": self.model_config.revision})

    def workbench_digests(self: Any, question: str) -> str:
        """Both are JSON, as a server passes only strings."""
        if self._workbench_asleep:
            return json.dumps({"asleep": True})
        return answer(self.get_model(), question)


def answer(model: Any, question: str) -> str:
    """It never raises: after one rank's error vLLM leaves the others' answers unread, and takes them for later ones."""
    try:
        from .digests import digests, layout

        asked = json.loads(question)
        if asked["layout"]:
            return layout(model, asked["fused"])
        return digests(model, asked["fused"], range(*asked["layers"]))
    except Exception as error:
        return json.dumps({"error": f"{type(error).__name__}: {str(error)[:200]}"})


def _noting(worker: Any, method: Callable[..., Any], asleep: bool, takes_tags: bool) -> Callable[..., Any]:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = method(*args, **kwargs)
        tags = kwargs.get("tags", args[0] if args else None) if takes_tags else None
        if tags is None or "weights" in tags:
            worker._workbench_asleep = asleep
        return given

    return call
