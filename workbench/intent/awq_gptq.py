"""AWQ and GPTQ. Their producers leave modules unquantized without listing them, and engines go by the stored dtype."""

from dataclasses import replace

from workbench.checkpoint.modules import Module
from workbench.checkpoint.packing import Packing
from workbench.formats import format_of
from workbench.formats.int4 import GROUPED, REORDERED_GROUPS
from workbench.formats.scheme import Scheme, Storage, unchecked
from workbench.formats.unquantized import PLAIN
from workbench.intent.matching import NameList
from workbench.intent.native import LEFT_OUT
from workbench.intent.record import Decision, Intent, Settings

_AWQ = Storage(Packing.AWQ, "qweight", "scales", zero_point="qzeros")
_GPTQ = Storage(Packing.GPTQ, "qweight", "scales", zero_point="qzeros", group_index="g_idx", zero_offset=1)


def read_awq(settings: Settings, config: Settings) -> Intent:
    scheme = _grouped(settings, "AWQ", _AWQ, symmetric=not settings.get("zero_point", bool, True))
    if (version := settings.get("version", str, "gemm").lower()) != "gemm":
        scheme = unchecked(f"AWQ in the {version} layout")
    return _intent("awq", settings, scheme, [])


def read_gptq(settings: Settings, config: Settings) -> Intent:
    dynamic, rules = settings.section("dynamic"), []
    for entry in dynamic.values:  # `-:` and a pattern leaves modules out. Any other changes their settings
        own = Settings(settings.values | dynamic.section(entry).values, settings.origin)
        pattern = NameList("dynamic", (f"re:{entry.removeprefix('-:').removeprefix('+:')}",), "exact", settings.origin)
        rules.append((pattern, Decision(PLAIN if entry.startswith("-:") else _gptq(own), f"`{entry}` in `dynamic`")))
    return _intent("gptq", settings, _gptq(settings), rules)


def _gptq(settings: Settings) -> Scheme:
    layout = settings.get("checkpoint_format", str, "gptq")
    if layout not in ("gptq", "gptq_v2"):
        return unchecked(f"GPTQ in the {layout} layout")
    if settings.get("desc_act", bool) and settings.get("group_size", int) != -1:
        return unchecked(REORDERED_GROUPS)
    return _grouped(
        settings, "GPTQ", _GPTQ._replace(zero_offset=int(layout == "gptq")), settings.get("sym", bool, True)
    )


def _grouped(settings: Settings, name: str, storage: Storage, symmetric: bool) -> Scheme:
    if (bits := settings.get("bits", int) or settings.get("w_bit", int, 4)) != 4:
        return unchecked(f"{bits}-bit {name}")
    size = settings.get("group_size", int) or settings.get("q_group_size", int, 128)
    return replace(GROUPED, block=(1, max(size, 0)), scale_dtype="F16", name=name, storage=storage, symmetric=symmetric)


def _intent(dialect: str, settings: Settings, scheme: Scheme, rules: list[tuple[NameList, Decision]]) -> Intent:
    unlisted = Decision(scheme, f"`quant_method: {dialect}`, and no ignore list covers it")

    def target(module: Module) -> Decision:
        ruled = (decision for pattern, decision in rules if pattern.match(module))
        return next(ruled, LEFT_OUT if format_of(module).plain else unlisted)

    lists = settings.ignore_lists("modules_to_not_convert")
    return Intent(dialect, settings.values, scheme, target, lists, targets_single_experts=bool(rules))
