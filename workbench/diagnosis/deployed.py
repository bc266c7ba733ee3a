"""Findings that the deployment makes harmless, or adds."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.diagnosis.coverage import LOADING, Check, not_run
from workbench.diagnosis.finding import Finding, claim, extended, finding
from workbench.diagnosis.module_table import ModuleTable


def as_deployed(table: ModuleTable, found: Finding) -> Finding:
    """The checks of stored values know no engine."""
    fault, report = found.details.get("fault"), table.report
    cache_is_plain = not report.kv_cache and table.engine.deployment.kv_cache_dtype != "auto"
    if found.code == "tiny-scale" and report.floors_tiny_scales:
        why = f"{table.release} raises them itself where a kernel needs it, so this matters only with older releases."
    elif (found.code, fault) == ("bad-scale", "cache") and cache_is_plain:
        why = "This deployment's cache is not quantized, so it does not use them."
    else:
        return found
    return replace(extended(found, why), severity="info")


def weights_too_large(table: ModuleTable) -> Iterator[Finding]:
    """It is an error only on a card that the user has named."""
    given, size = table.engine.deployment, table.engine.weight_bytes(table.checkpoint, table.report)
    gpu, offloads = given.gpu, any("offload" in word and "kv" not in word for word in given.other_words)
    if size > gpu.memory > 0:
        fault = claim(
            f"Each card would hold {size / 2**30:.0f} GiB of weights, and `{gpu.name}` has {gpu.memory >> 30} GiB"
        )
        severity = "error" if given.gpu_source == "given" and not offloads else "warning"
        yield finding("out-of-memory", severity, [], fault, "It starts only with offloading.", fix="use more cards.")


def beyond_the_model(table: ModuleTable) -> Iterator[Check]:
    """No error, since whether the engine starts turns on its release, the model's class and the user's shell."""
    given, checkpoint = table.engine.deployment, table.checkpoint
    limit = checkpoint.size("model_max_length", "max_position_embeddings")
    rope = checkpoint.text_config.get("rope_scaling") or checkpoint.text_config.get("rope_parameters")
    # Under the other kinds of scaling, such as YaRN, engines take the config's length as scaled already.
    if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("linear", "dynamic"):
        limit *= rope["factor"] if isinstance(rope.get("factor"), int | float) else 1
    if given.length > limit > 0:
        why = f"the config allows {limit:,.0f}, and an engine refuses more unless its variable for that is set"
        yield not_run(LOADING, why, f"whether it starts with a context of {given.length:,} tokens")
    if given.pp > checkpoint.layer_count > 0:
        why = f"there are {checkpoint.layer_count} layers, and some model classes refuse a stage that has none"
        yield not_run(LOADING, why, f"whether it starts with {given.pp} pipeline stages")
