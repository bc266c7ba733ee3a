"""The arithmetic of cutting block-quantized weights into tensor-parallel slices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from workbench.checkpoint.catalog import weight_shape
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.tensors import byte_size
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import LoadReport, TpMisalignment
from workbench.formats.scheme import Scheme

_SIZES_TRIED = range(1, 65)
_SMALLEST_REFINED_BLOCK = 32
_SPLIT_BY_INPUT = ("o_proj", "down_proj", "out_proj", "attn.proj", "linear_fc2")
_NOT_SPLIT = ("gate", "q_a_proj", "kv_a_proj_with_mqa", "fused_qkv_a_proj", "wk", "wq_b")
Verdict = tuple[bool, str] | None  # on a slice that is not whole blocks: whether it is refused, and the detail


class Partition(NamedTuple):
    """One block-quantized module of the engine."""

    modules: Sequence[Module]  # the checkpoint's modules that it holds
    block: tuple[int, int]
    split: str  # the side that ranks share out: input, output, experts (their width), or none if empty
    sizes: tuple[int, ...]  # of that side, for each part
    heads: tuple[int, ...]  # for each part: its key-value heads, which are copied rather than cut; otherwise 0
    dp: int = 1  # experts are cut among these ranks too
    whole: bool = False  # experts, under expert parallelism

    def under(self, deployment: Deployment) -> "Partition":
        return self._replace(dp=deployment.dp, whole=deployment.expert_parallel) if self.split == "experts" else self

    def ranks(self, tp: int) -> int:
        return tp * self.dp if self.split and not self.whole else 1

    def slices(self, tp: int) -> list[int]:
        ranks = self.ranks(tp)
        return [size // min(ranks, heads or ranks) for size, heads in zip(self.sizes, self.heads, strict=True)]

    def broken_slice(self, tp: int) -> int | None:
        """The size of a slice that is not whole blocks."""
        rows, columns = self.block
        if self.split == "experts":
            step, checked = math.lcm(rows, columns if self.ranks(tp) > 1 else 1), self.slices(tp)
        elif tp > 1 and self.split:
            step, checked = columns if self.split == "input" else rows, self.slices(tp)
        else:  # uncut, only the joins inside a fused module must fall between blocks
            step, checked = rows, self.slices(1)[:-1]
        return next((size for size in checked if size % step), None)

    def fits(self, tp: int) -> bool:
        return self.broken_slice(tp) is None and not self.sizes[0] % self.ranks(tp)


def uncut_block(scheme: Scheme) -> tuple[int, int] | None:
    """What a rank's slice must be whole multiples of. Slices of the MX formats and NVFP4 are padded to fit."""
    in_words = scheme.storage and scheme.storage.packing.dtype == "I32"
    return scheme.block if scheme.format.quantized and scheme.block[1 if in_words else 0] > 1 else None


def partition_of(
    checkpoint: Checkpoint, modules: Sequence[Module], block: tuple[int, int], split: str, transposed: bool = False
) -> Partition:
    shapes = [weight_shape(checkpoint, module) for module in modules[: 1 if split == "experts" else None]]
    if split == "experts":
        projection, flipped = modules[0].place.projection, transposed and modules[0].fused_experts
        width = shapes[0][-1 if (projection == "down") != flipped else -2] // (2 if projection == "gate_up" else 1)
        return Partition(modules, block, split, (width,), (0,))
    if modules[0].name.endswith(".qkv") and split == "output":
        return Partition(modules, block, split, (shapes[0][-2] // 3,) * 3, (0,) * 3)
    order = sorted(range(len(modules)), key=lambda at: _part_order(modules[at].name))
    sizes = tuple(shapes[at][-1 if split == "input" else -2] for at in order)
    shared = checkpoint.size("num_key_value_heads")
    heads = tuple(shared if modules[at].name.endswith(("k_proj", "v_proj")) else 0 for at in order)
    return Partition(modules, block, split, sizes, heads)


def _part_order(name: str) -> bool:
    """Puts a fused module's last part last."""
    return name.endswith(("v_proj", "up_proj", "kv_a_proj_with_mqa", "in_proj_z", "in_proj_a"))


def uneven_heads(checkpoint: Checkpoint, tp: int) -> str:
    """Why the attention heads cannot be shared among this many ranks; empty if they can."""
    if (heads := checkpoint.size("num_attention_heads")) % tp:
        return f"{heads} attention heads cannot be shared among {tp} ranks."
    shared = checkpoint.size("num_key_value_heads")
    if shared % tp and tp % shared and not checkpoint.size("kv_lora_rank"):
        return f"{shared} key-value heads cannot be shared among {tp} ranks."
    return ""


def refined_block(partition: Partition, tp: int, hidden_size: int) -> int | None:
    """The side of the smaller blocks that an engine could turn the experts' scales into."""
    side = math.gcd(*(side for side in partition.block if side > 1), partition.slices(tp)[0], hidden_size)
    return side if partition.split == "experts" and side >= _SMALLEST_REFINED_BLOCK else None


def split_of(prefix: str) -> str:
    if prefix.endswith(".experts"):
        return "experts"
    if prefix.endswith(_SPLIT_BY_INPUT):
        return "input"
    return "" if prefix.rpartition(".")[2] in _NOT_SPLIT else "output"


def weight_bytes(checkpoint: Checkpoint, report: LoadReport, deployment: Deployment) -> int:
    """One rank's share of the matrices and their scales."""
    total, shared_heads = 0.0, checkpoint.size("num_key_value_heads") or deployment.tp
    for place, modules in checkpoint.places.items():
        built, tensors = report.built[modules[0].name], [checkpoint.tensors[name] for name in modules[0].tensor_names]
        if not built.served or place.tower == "draft":
            continue
        size = sum(byte_size(built.at_load.format.dtypes[0] if built.at_load else t.dtype, t.shape) for t in tensors)
        if place.role == "expert":
            ranks = deployment.expert_ranks
        elif place.part.endswith(("k_proj", "v_proj")):
            ranks = min(deployment.tp, shared_heads)
        else:
            ranks = deployment.tp if split_of(place.pattern) and place.role != "router" else 1
        total += len(modules) * size / ranks
    return round(total / deployment.pp)


def gather(checkpoint: Checkpoint, judged: list[tuple[Partition, Verdict]]) -> tuple[TpMisalignment, ...]:
    """One record for what is refused and one for the rest."""
    misaligned = [(partition, *verdict) for partition, verdict in judged if verdict]
    if not misaligned:
        return ()
    distinct = {partition[1:]: partition for partition, _ in judged}.values()
    sizes = (tp for tp in _SIZES_TRIED if not uneven_heads(checkpoint, tp))
    working = tuple(tp for tp in sizes if all(partition.fits(tp) for partition in distinct))
    found: dict[bool, tuple[list[str], str]] = {}
    for partition, refused, detail in misaligned:
        found.setdefault(refused, ([], detail))[0].extend(module.name for module in partition.modules)
    return tuple(TpMisalignment(tuple(names), refused, working, detail) for refused, (names, detail) in found.items())
