"""Asks a live SGLang's weight checker for the SHA-256 of each tensor. That changes nothing, and the answer is JSON."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from workbench.checkpoint.parsing import Json
from workbench.engines.held import HeldWeights
from workbench.engines.server import Denied, Server, version_in
from workbench.engines.sglang import PACKAGE
from workbench.engines.sglang.checksums import Checksums, Rank
from workbench.engines.sglang.worker.checksums import check_weights
from workbench.engines.worker.exchange import summary
from workbench.errors import WorkbenchError

_KEY = "SGLANG_ADMIN_API_KEY"  # as SGLang's own clients read it
_REQUEST = {"action": "raw_checksum", "selector": "target"}
# With any other, an update that skipped the kernel's rearrangement would have the very checksum that is looked for.
_PLAIN_RUNNERS = ("auto", "triton", "deep_gemm", "cutlass")
_UNRECOGNISED = (
    "SGLang gives only checksums, and theirs fit neither these weights nor those that it was started from. "
    "It holds other values, or has rearranged them"
)


def held_weights(live: Any) -> HeldWeights | None:
    if (way := _way_to(live)) is None:
        return None
    try:
        return _read(*way)
    except WorkbenchError:
        raise
    except Exception as error:  # an engine may fail in any way
        raise WorkbenchError(f"SGLang gave no checksums of its weights ({summary(error)}).") from error


def held_layout(live: Any) -> None:
    if _way_to(live):
        raise WorkbenchError("`digest` cannot serve SGLang, which gives only checksums. Give `verify` the weights.")


def _way_to(live: Any) -> tuple[Callable[[], Json | None], Callable[[Json], Json | None]] | None:
    """To its settings and to its weight checker. None if it is no engine of SGLang's."""
    if isinstance(live, str):
        if not live.startswith(("http://", "https://")) or (server := Server(live, "")).engine != PACKAGE.name:
            return None
        return partial(server.ask, "server_info"), partial(_ask_checker, server)
    if not (hasattr(live, "tokenizer_manager") and hasattr(live, "get_server_info")):
        return None
    if live.loop.is_running():
        raise WorkbenchError("This engine's event loop is running. Call `verify` outside it, or give a server's URL.")
    return live.get_server_info, partial(check_weights, live)


def _ask_checker(server: Server, request: Json) -> Json | None:
    try:
        return server.with_key(os.environ.get(_KEY, "").strip()).ask("weights_checker", request)
    except Denied:
        raise WorkbenchError(
            f"The server at {server.url} refused access to /weights_checker. Start it with --admin-api-key, "
            f"and set {_KEY} to that key here."
        ) from None


def _read(ask_settings: Callable[[], Json | None], ask_checker: Callable[[Json], Json | None]) -> HeldWeights:
    if (settings := ask_settings()) is None or (answer := ask_checker(_REQUEST)) is None:
        raise WorkbenchError(
            f"This server lacks /server_info or /weights_checker. `verify` needs SGLang {PACKAGE.tested}, "
            "and the engine's own address in place of a router's."
        )
    if not answer["success"]:
        raise WorkbenchError(f"SGLang's weight checker failed ({str(answer['message'])[:200]}).")
    model, version = str(settings["model_path"]), version_in(settings)
    ranks = [_rank(one, settings) for one in answer["ranks"]]
    if settings.get("pp_size", 1) > 1 or {rank.number for rank in ranks} != set(range(settings["tp_size"])):
        return HeldWeights(model, version, [], {}, obstacle="SGLang's weight checker does not answer for every rank")
    obstacle = _obstacle_to_experts(settings)
    checksums = Checksums(ranks, with_experts=not obstacle)
    why = f"{obstacle}. For any other, {_UNRECOGNISED}" if obstacle else _UNRECOGNISED
    return HeldWeights(model, version, checksums.placeholders, {}, recognise=checksums.recognise, why_unread=why)


def _rank(answer: Json, settings: Json) -> Rank:
    (place,) = answer["parallelism_info"]
    return Rank(place["tp_rank"], place["tp_size"], place["dp_size"], settings["ep_size"], dict(answer["checksums"]))


def _obstacle_to_experts(settings: Json) -> str:
    moved = settings.get("enable_eplb") or settings.get("ep_num_redundant_experts")
    if moved or settings.get("init_expert_location", "trivial") != "trivial":
        return "experts are not read under load balancing"
    runner, dispatcher = settings["moe_runner_backend"], settings.get("moe_a2a_backend", "")
    if runner not in _PLAIN_RUNNERS or "megamoe" in dispatcher:
        return (
            f"experts are not read under `{dispatcher if runner in _PLAIN_RUNNERS else runner}`, which rearranges them"
        )
    return ""
