"""A module's reason comes from what the engine's own matchers were asked and answered."""

import json
import sys
import types
from dataclasses import replace

import pytest

import workbench
from tests import needs
from tests.engines import tiny
from tests.models import edited
from workbench.engines import choose_engine
from workbench.engines.process import EngineProcess
from workbench.engines.reasons import Matching
from workbench.engines.worker.ignore_lists import lists_read
from workbench.engines.worker.matchers import Matcher, Recorder
from workbench.intent import with_settings

LAYER = "model.layers.1"
Q, OUT, ROUTER = f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.gate"
EXPERTS, QKV = f"{LAYER}.mlp.experts", f"{LAYER}.self_attn.qkv_proj"
EXPERT = f"{EXPERTS}.2.up_proj"
ENGINES = ["oldest", "newest", "sglang", "transformers"]
KEYS = ("ignored_layers", "modules_to_not_convert")


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.slow) for name in ENGINES])
def engine(request):
    if request.param in ("oldest", "newest"):
        return request.getfixturevalue(request.param)
    return needs.sglang() if request.param == "sglang" else "transformers"


@pytest.fixture
def own(request, engine):
    """Picks this engine's from a value for each."""
    return lambda *values: values[ENGINES.index(request.node.callspec.params["engine"])]


def kept(*stems, dialect="block", entries=()):
    """The modules under `stems` are BF16, and `entries` are listed for them."""
    model = tiny.quantized("qwen3_moe", dialect, keep=lambda m: tiny.usually_plain(m) or m.name.startswith(stems))
    usual = [module.name for module in model.modules.values() if tiny.usually_plain(module)]
    return tiny.configured(model, dialect, [*usual, *entries])


def about(result, module):
    (found,) = (found for found in result.errors if module in found.modules)
    return found


def test_the_same_entries_have_each_engines_own_outcome(engine, own):
    model = kept(EXPERTS, f"{LAYER}.self_attn", "model.layers.0.self_attn.o_proj")
    built = choose_engine(engine).load(tiny.configured(model, "block", ["lm_head", EXPERTS, QKV, "o_proj"])).built
    assert [built[name].why.outcome for name in (EXPERT, Q, OUT, ROUTER)] == own(
        ["unconsulted", "unmatched", "unmatched", "unmatched"],
        ["ignored", "ignored", "unmatched", "unmatched"],
        ["ignored", "ignored", "ignored", "no-config"],
        ["ignored", "unmatched", "ignored", "left-plain"],
    )
    assert built[Q].why.asked_as == own(QKV, QKV, QKV, Q) and QKV in built[Q].why.entries
    assert built[OUT].why.entry == own("", "", "o_proj", "o_proj")
    assert built[OUT].why.matcher == own(*["is_layer_skipped"] * 3, "should_convert_module")


def test_a_release_that_never_asks_about_experts_is_not_told_to_list_them(oldest, newest):
    model = kept(EXPERTS, entries=[EXPERTS])
    found = about(workbench.audit(model, engine=oldest), EXPERT)
    assert (found.details["cause"], found.fix) == ("unconsulted-list", "quantize them.")
    assert "`Fp8MoEMethod` without asking `is_layer_skipped`" in found.message
    assert workbench.audit(model, engine=newest).errors == []


def test_an_entry_that_catches_too_much_is_named_as_the_config_has_it(engine, own):
    """Among entries that only look right, and though SGLang holds each with and without `model.`."""
    result = workbench.audit(kept(entries=[f"{OUT}.weight", OUT, f"{OUT}.bias"]), engine=engine)
    details = about(result, OUT).details
    assert (details["cause"], details["ignore_entry"], details["matcher"]["asked_as"]) == ("overlisted", OUT, OUT)
    assert details["matcher"]["entry"] == own(OUT, OUT, OUT.removeprefix("model."), OUT)


def test_compressed_tensors_has_its_own_matcher(release):
    entry = "re:.*1.self_attn.o_proj"
    model = tiny.configured(kept(dialect="compressed-channel"), "compressed-channel", ["re:.*gate$", entry])
    details = about(workbench.audit(model, engine=release), OUT).details
    assert (details["ignore_entry"], details["matcher"]["function"]) == (entry, "should_ignore_layer")


def test_only_the_newer_release_reads_modelopts_ignore(oldest, newest):
    model = kept(dialect="modelopt", entries=["1.self_attn.o_"])
    assert about(workbench.audit(model, engine=oldest), ROUTER).details["cause"] == "unread-list"
    details = about(workbench.audit(model, engine=newest), OUT).details
    assert (details["ignore_entry"], details["matcher"]["function"]) == ("1.self_attn.o_", "is_layer_excluded")


def test_a_module_outside_the_targets_is_told_as_that(newest):
    model = kept(dialect="compressed-channel")
    group = model.config["quantization_config"]["config_groups"]["group_0"] | {"targets": ["re:.*[^o]_proj$"]}
    result = workbench.audit(with_settings(model, {"config_groups": {"group_0": group}}), engine=newest)
    matcher = about(result, OUT).details["matcher"]
    assert (matcher["outcome"], matcher["function"]) == ("untargeted", "find_matched_target")


def test_a_listed_module_that_gets_no_config_is_not_blamed_on_the_list(release):
    model = tiny.quantized("mixtral")
    routers = [module for module in model.modules.values() if module.place.role == "router"]
    found = about(workbench.audit(tiny.stored_as_fp8(model, "block", routers), engine=release), routers[0].name)
    assert (found.details["cause"], found.details["matcher"]["outcome"]) == ("never-quantized", "no-config")


def test_the_list_that_hides_the_other_is_each_engines_own(engine, own):
    read, hidden = own(KEYS, KEYS, KEYS, KEYS[::-1])
    usual = kept().config["quantization_config"]["modules_to_not_convert"]
    found = about(workbench.audit(with_settings(kept(OUT), {read: usual, hidden: [OUT]}), engine=engine), OUT)
    assert found.details["cause"] == "shadowed-list"
    assert f"`{hidden}` lists it" in found.message and f"skips that because `{read}` is set" in found.message


def test_an_empty_list_hides_the_other_in_some_engines(engine, own):
    first, second = own(KEYS, KEYS, KEYS, KEYS[::-1])
    report = choose_engine(engine).load(with_settings(kept(OUT), {first: [], second: [OUT]}))
    assert report.unread_lists == own({}, {}, {second: first}, {second: first})
    assert report.built[OUT].why.outcome == own("ignored", "ignored", "unmatched", "unmatched")


@pytest.mark.parametrize("by_rules", [False, True])
def test_a_list_that_is_never_read_is_not_said_to_be_hidden(newest, by_rules):
    model = with_settings(kept(OUT, dialect="compressed-channel"), {"ignored_layers": [OUT]})
    assert about(workbench.audit(model, engine="rules" if by_rules else newest), OUT).details["cause"] == "unread-list"


def test_where_no_matcher_was_seen_the_reason_is_not_known_and_a_fix_is_still_found(
    newest, demo_fp8, tmp_path, monkeypatch
):
    def as_if_renamed(*given, ask=EngineProcess.ask):
        answer = ask(*given)
        return answer | {"matching": answer["matching"] | {"calls": {}, "lists": []}}

    monkeypatch.setattr(EngineProcess, "ask", as_if_renamed)
    broken = edited(demo_fp8, tmp_path / "broken", lambda _, config: config.update(modules_to_not_convert=["gate"]))
    result = workbench.fix(broken, dry_run=True, engine=newest)
    found = about(result.before, ROUTER)
    assert found.details["cause"] == "not-known" and "Why is not known" in found.message and result.ok
    assert all("not known" in row.engine_reason for row in result.before.modules if row.role == "router")


def test_the_reason_for_a_module_that_was_never_built_is_said_to_be_predicted(oldest):
    model = kept(OUT)
    del (settings := dict(model.config["quantization_config"]))["activation_scheme"]
    result = workbench.audit(replace(model, config=model.config | {"quantization_config": settings}), engine=oldest)
    found = about(result, OUT)
    assert "predicted by the rules" in found.message and "matcher" not in found.details


def watching(monkeypatch, function):
    module = types.ModuleType("some_engine")
    module.skips = function
    monkeypatch.setitem(sys.modules, module.__name__, module)
    recorder = Recorder()
    recorder.watch([Matcher("skips", "name", "entries")], (module.__name__,), object)
    return module, recorder


def record_of(recorder, names):
    record = {"matching": recorder.describe(dict.fromkeys(names)), "ignore_lists": {"read": [], "hidden_by": {}}}
    return json.dumps(record)


def test_a_long_list_is_kept_once_and_each_entry_is_found_in_few_calls(monkeypatch):
    asked = []
    module, recorder = watching(monkeypatch, lambda name, entries: asked.append(name) or f"{name}.up" in entries)
    layers, entries = [f"layers.{at}" for at in range(0, 4000, 20)], [f"layers.{at}.up" for at in range(4000)]
    assert all(module.skips(name, entries) for name in layers)
    record = record_of(recorder, layers)
    assert len(record) < len(json.dumps(entries)) + 100 * len(layers) and len(asked) < 30 * len(layers)
    matching = Matching(json.loads(record))
    assert [matching.why(name, quantized=False).entry for name in layers] == entries[::20]


def test_a_matcher_with_other_parameters_is_left_alone_and_gives_no_reason(monkeypatch):
    module, recorder = watching(monkeypatch, lambda layer, patterns: layer in patterns)
    assert module.skips("gate", ["gate"])
    assert Matching(json.loads(record_of(recorder, ["gate"]))).why("gate", False, "Linear").outcome == "not-known"


def test_lists_are_told_apart_though_the_engine_renames_every_entry():
    class Config:
        @classmethod
        def read(cls, settings):
            listed = settings.get("first") or settings["second"]
            return types.SimpleNamespace(whole=settings, skipped=[f"text.{entry}" for entry in listed])

    settings = {"first": ["a"], "second": ["a"], "third": ["a"]}
    found = lists_read(Config, "read", lambda: Config.read(settings), list(settings))
    assert found == {"read": ["first"], "hidden_by": {"second": "first"}} and settings["first"] == ["a"]
