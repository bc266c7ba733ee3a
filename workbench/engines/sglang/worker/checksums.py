"""Runs beside a live `sglang.Engine`, which has no method for its weight checker."""

from __future__ import annotations

from typing import Any


def check_weights(engine: Any, request: dict[str, str]) -> dict[str, Any]:
    """What its server answers at `/weights_checker`."""
    from sglang.srt.managers.io_struct import CheckWeightsReqInput

    asked = engine.tokenizer_manager.check_weights(CheckWeightsReqInput(**request), None)
    success, message, ranks, *_ = engine.loop.run_until_complete(asked)
    return {"success": success, "message": message, "ranks": ranks}
