"""Sizes in the config that the tensors contradict."""

import json
from collections import defaultdict
from collections.abc import Iterator

from workbench.checkpoint.catalog import is_transposed, weight_shape
from workbench.checkpoint.model import EXPERT_COUNT_KEYS, Checkpoint
from workbench.diagnosis.finding import Claim, Finding, about, claim, finding
from workbench.diagnosis.module_table import ModuleTable, Row

_CONSEQUENCE = "The engine cannot run that."
_READS_HIDDEN = ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa", "gate_proj", "up_proj")

Implied = tuple[str, tuple[float, ...]]  # a config field, and the values of it that would fit one tensor


def contradicted_sizes(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    checkpoint, known = table.checkpoint, table.engine.knows_family(table.checkpoint)
    for field in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"):
        if isinstance(given := checkpoint.text_config.get(field), str | float | int) and not checkpoint.size(field):
            fault = claim(f"The config's `{field}` is {json.dumps(given)[:40]}, which is not a size")
            yield _wrong_config(fault, {field: None})
    top_k, experts = checkpoint.size("num_experts_per_tok"), checkpoint.expert_count
    by_field: dict[str, list[tuple[Row, tuple[float, ...]]]] = defaultdict(list)
    for row in table.rows if known else ():  # others may mean other things by a field
        if row.place.tower == "text" and row.format.supported and row.built.served and row.first.name not in blamed:
            for field, values in _implied_sizes(checkpoint, row):
                if checkpoint.size(field):
                    by_field[field].append((row, values))

    wrong: dict[str, tuple[float, Row]] = {}  # fields that no tensor fits: the value that would, and an example
    for field, implied in by_field.items():
        misfits = [(values[0], row) for row, values in implied if checkpoint.size(field) not in values]
        names = [name for _, row in misfits for name in row.names]
        if len(misfits) == len(implied):
            wrong[field] = misfits[0]
        elif not blamed.issuperset(names):
            rest = f", which is {checkpoint.size(field)}: {_shape(misfits[0][1])}."
            fault = about(names, "has", "have", f"a shape that does not fit `{field}`", rest)
            yield finding("size-mismatch", "error", names, fault, _CONSEQUENCE, fields={})
    if {"num_attention_heads", "num_key_value_heads"} <= wrong.keys():  # one wrong width explains both
        (heads, row), _ = wrong.pop("num_attention_heads"), wrong.pop("num_key_value_heads")
        wrong["head_dim"] = checkpoint.size("head_dim") * heads / checkpoint.size("num_attention_heads"), row
    for field, (value, row) in wrong.items():
        stated = f"The config's `{field}` is {checkpoint.size(field)}, but the tensors have {value:.10g}"
        yield _wrong_config(claim(stated, f": {_shape(row)}."), {field: int(value) if value == int(value) else None})
    if top_k > experts > 0 and wrong.keys().isdisjoint(EXPERT_COUNT_KEYS):
        fault = claim(f"The config's `num_experts_per_tok` is {top_k}, but there are only {experts} experts")
        yield _wrong_config(fault, {"num_experts_per_tok": None})
    groups, chosen = checkpoint.size("n_group"), checkpoint.size("topk_group")
    if known and groups and experts and not wrong and (experts % groups or chosen > groups):
        stated = f"The config's `topk_group` and `n_group` choose {chosen} of {groups} groups of {experts} experts"
        yield _wrong_config(claim(stated), {"n_group": None, "topk_group": None})


def _wrong_config(fault: Claim, fields: dict[str, int | None]) -> Finding:
    """`fields` has the right value of each, where that is known."""
    return finding("size-mismatch", "error", [], fault, _CONSEQUENCE, fix="correct the config.", fields=fields)


def _shape(row: Row) -> str:
    return f"`{row.first.weight}` is {list(row.shape)}" + (", unpacked" if row.first.packing else "")


def _implied_sizes(checkpoint: Checkpoint, row: Row) -> Iterator[Implied]:
    place, leaf = row.place, row.place.part.rpartition(".")[2]
    if len(row.shape) != (3 if row.first.fused_experts else 2):
        return
    outputs, inputs = row.shape[:-3:-1] if is_transposed(checkpoint, row.first) else row.shape[-2:]
    if place.role in ("embedding", "head") and place.layer is None:
        yield "vocab_size", (outputs,)
        yield "hidden_size", (inputs,)
    elif place.role == "router":
        yield from ((key, (outputs,)) for key in EXPERT_COUNT_KEYS)
    elif place.projection:
        field = "moe_intermediate_size" if checkpoint.size("moe_intermediate_size") else "intermediate_size"
        yield field, ({"down": inputs, "gate_up": outputs / 2}.get(place.projection, outputs),)
    elif place.role == "mlp" and leaf == "up_proj":
        yield "intermediate_size", (outputs,)
    elif leaf == "q_a_proj":
        yield "q_lora_rank", (outputs,)
    elif leaf == "kv_b_proj":
        yield "kv_lora_rank", (inputs,)
    elif leaf in ("q_proj", "k_proj", "v_proj") and not checkpoint.size("kv_lora_rank"):
        yield from _implied_heads(checkpoint, row, leaf, outputs)
    if leaf in _READS_HIDDEN:
        yield "hidden_size", (inputs,)


def _implied_heads(checkpoint: Checkpoint, row: Row, leaf: str, outputs: int) -> Iterator[Implied]:
    # Hybrid families put an output gate in q_proj, which doubles it.
    factors = (2, 1) if checkpoint.size("linear_num_key_heads") else (1,)
    if width := checkpoint.size("head_dim"):
        if leaf == "q_proj":
            yield "num_attention_heads", tuple(outputs / width / factor for factor in factors)
        else:
            yield "num_key_value_heads", (outputs / width,)
    elif leaf != "q_proj" and (query := checkpoint.modules.get(row.first.name.replace(leaf, "q_proj"))):
        # The default width differs by family, but q and k share it.
        heads, rows = checkpoint.size("num_attention_heads"), weight_shape(checkpoint, query)[0]
        if heads and rows:
            yield "num_key_value_heads", tuple(heads * factor * outputs / rows for factor in factors)
