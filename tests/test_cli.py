import inspect
import json
import shlex
import shutil
import subprocess
import sys

import pytest
import typer

import workbench
from tests.faults import FAULTS
from tests.models import edited
from tests.public_surface import commands
from workbench import cli
from workbench.engines.gpus import H100
from workbench.jobs.command import COMMANDS
from workbench.options import Options

RULES = ("--engine", "rules")
ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(3)]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The exit status, and everything printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fp8-workbench", *map(str, words)])
        monkeypatch.setattr("gc.disable", lambda: None)
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, " ".join("".join(capsys.readouterr()).split())

    return run


@pytest.fixture(scope="module")
def broken(demo_fp8, tmp_path_factory):
    return edited(demo_fp8, tmp_path_factory.mktemp("cli") / "a broken model", FAULTS["list_hidden"].plant)


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_demo_goes_from_garbage_to_paris_and_never_overwrites(run, tmp_path):
    status, printed = run("demo")
    assert status == 0
    assert printed.index("!!!!!!!!") < printed.index("unquantized-in-fp8-module") < printed.index("Paris")
    assert "Paris" in (tmp_path / "fp8-demo" / "report.html").read_text()
    assert run("demo")[0] == 0 and (tmp_path / "fp8-demo" / "run-2" / "fixed" / "config.json").exists()


def test_json_is_strict_and_has_the_promised_names(run, broken, demo_bf16, tmp_path):
    assert run("compare", broken, "--reference", demo_bf16, "--tokens", 32, *RULES, "--json", "out/r.json")[0] == 1
    saved = strict_json(tmp_path / "out" / "r.json")
    assert (saved["schema_version"], saved["engine"]["name"], saved["engine"]["basis"]) == (1, "vllm", "predicted")
    assert {"name", "intent", "stored", "engine"} <= saved["modules"][0].keys()
    assert saved["findings"][0].items() >= {"code": "unquantized-in-fp8-module", "modules": ROUTERS}.items()
    assert {"index", "moe_error", "hidden_error", "routing_changed"} <= saved["layers"][0].keys()
    assert (saved["output"]["kl"], saved["output"]["top1_agreement"]) == (None, 0)


def test_saved_result_opens_whole_with_no_model(run, broken, demo_bf16, tmp_path):
    options = ("--reference", demo_bf16, "--tokens", 32, "--keep-bf16", 1, *RULES)
    assert run("fix", broken, "--dry-run", *options, "--json", "r.json")[0] == 0
    assert json.loads(workbench.load_result(tmp_path / "r.json").to_json()) == strict_json(tmp_path / "r.json")
    assert run("report", "r.json", "--html", "r.html", "--markdown", "r.md")[0] == 0
    assert all("unquantized-in-fp8-module" in (tmp_path / name).read_text() for name in ("r.html", "r.md"))


@pytest.mark.parametrize(
    "words",
    [
        ("audit", "--values", "--tp", 2),
        ("compare", "--tokens", 16, "--memory", "2GB"),
        ("fix", "--dry-run"),
        ("fix", "--dry-run", "--no-values"),
        ("matrix", "--gpu", "a100", "--gpu", "h100", "--tp", 1),
    ],
)
@pytest.mark.slow
def test_the_reported_command_reproduces_the_result(run, broken, tmp_path, words):
    run(words[0], broken, *words[1:], *RULES, "--json", "first.json")
    first = strict_json(tmp_path / "first.json")
    run(*shlex.split(first["reproduce"])[1:], "--json", "second.json")
    assert strict_json(tmp_path / "second.json") == first


@pytest.mark.parametrize("name", COMMANDS)
def test_every_keyword_is_a_flag_with_help(name):
    keywords = inspect.signature(getattr(workbench, name)).parameters.keys() - {"progress", "on_finding", "llm"}
    flags = {flag.name: flag for flag in typer.main.get_command(cli.app).commands[name].params}
    assert keywords <= flags.keys() and all(flag.help for flag in flags.values())


@pytest.mark.parametrize("function", [workbench.audit, workbench.diff, workbench.Workbench])
def test_another_commands_keyword_is_refused(function):
    with pytest.raises(TypeError, match=function.__name__):
        function(*["model"] * (2 if function is workbench.diff else 1), max_kl=1)


def test_the_line_and_the_python_hold_what_was_given_and_no_key():
    options = Options(engine=["rules", "auto"], max_kl=0, launch="vllm serve m --api-key secret", gpu="b200")
    assert COMMANDS["compare"].line(options, model="a b", server="http://me:secret@127.0.0.1:8000/v1") == (
        "fp8-workbench compare 'a b' --server http://127.0.0.1:8000/v1 --max-kl 0 --engine rules --engine auto "
        "--gpu b200 --launch 'vllm serve MODEL'"
    )
    options = Options(engine="rules", tp=2, gpu="b200")
    assert COMMANDS["sync"].python(options, model="it's", trainer="t", measure=False) == (
        """workbench.sync("it's", 't', 'workbench', measure=False, engine='rules', gpu='b200')"""
    )


def test_this_machines_card_is_named_only_where_it_counts(monkeypatch):
    monkeypatch.setattr("workbench.options.present_gpu", lambda: H100)
    assert COMMANDS["audit"].line(Options(engine="rules"), model="m").endswith("--gpu h100")
    assert COMMANDS["record"].line(Options(), reference="m", out="r") == "fp8-workbench record m --out r"
    assert COMMANDS["matrix"].line(Options(), model="m") == "fp8-workbench matrix m"


def test_a_recording_names_no_engine_in_any_view(run, demo_bf16, tmp_path):
    status, printed = run("record", demo_bf16, "--out", "r.kl", "--tokens", 32, "--json", "r.json")
    result = workbench.load_result(tmp_path / "r.json")
    assert status == 0 and result.engine is None and (result.modules, result.layers, result.output) == ([], [], None)
    assert "vLLM" not in printed + result.to_markdown() + result.to_card() + result.to_html() + result._repr_html_()


@pytest.mark.slow
def test_a_diff_and_a_sync_ask_every_engine(demo_fp8, demo_bf16):
    engines = ["rules", "transformers"]
    changed = workbench.diff(demo_fp8, demo_fp8, engine=engines, tokens=16)
    synced = workbench.sync(demo_fp8, demo_bf16, engine=engines, tokens=32)
    assert [[one.name for one in result.engines] for result in (changed, synced)] == [["vllm", "transformers"]] * 2


def test_exit_status_follows_the_errors(run, broken, demo_bf16):
    assert run("audit", broken, *RULES)[0] == 1
    assert run("fix", broken, "--out", "fixed", *RULES)[0] == 0
    assert run("audit", "fixed", *RULES)[0] == 0
    assert run("quantize", demo_bf16, "--out", "fp8", "--scheme", "channel", "--ignore", "*.o_proj")[0] == 0
    assert run("sync", "fp8", "--trainer", demo_bf16, "--sender", "workbench", "--no-measure", *RULES)[0] == 0
    status, printed = run("generate", "fp8", "--prompt", "What is the capital of Japan?", *RULES)
    assert status == 0 and "Tokyo" in printed


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("compare", "--tokens", 0), "--tokens must be"),
        (("compare", "--device", "tpu"), "--device 'tpu'"),
        (("compare", "--memory", "lots"), "--memory 'lots'"),
        (("compare", "--kernel", "fast"), "--kernel 'fast'"),
        (("compare", "--prompts", "absent.txt"), "absent.txt"),
        (("audit", "--json", "."), "cannot be written"),
        (("audit", "--tp", 0), "tensor-parallel size"),
        (("fix",), "--out"),
        (("fix", "--out", "."), "already exists"),
        (("fix", "--dry-run", "--plan", "absent.json"), "absent.json"),
        (("fix", "--dry-run", "--keep-bf16", 1), "--reference"),
        (("generate", "--prompt", "Hi", "--max-tokens", 0), "--max-tokens"),
    ],
)
def test_bad_arguments_get_one_message(run, broken, words, said):
    status, printed = run(words[0], broken, *words[1:], *RULES)
    assert status == 2 and said in printed and "Traceback" not in printed


def test_output_never_replaces_a_file_of_the_checkpoint(run, broken):
    before = (broken / "config.json").read_bytes()
    assert run("audit", broken, *RULES, "--json", broken / "config.json")[0] == 2
    assert (broken / "config.json").read_bytes() == before


def imports_of(code, *arguments):
    script = f"import sys, workbench, workbench.cli; {code}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, check=True, text=True)
    return set(done.stdout.split())


def test_header_audit_imports_nothing_heavy(demo_fp8):
    assert not {"torch", "transformers"} & imports_of("workbench.audit(sys.argv[1], engine='rules')", demo_fp8)


@pytest.mark.slow
def test_comparison_needs_nothing_that_a_bare_gpu_machine_lacks(demo_fp8):
    imported = imports_of("workbench.compare(sys.argv[1], engine='rules', tokens=8).to_json()", demo_fp8)
    assert "torch" in imported and not {"plotly", "ipywidgets", "anywidget", "jupyterlab", "vllm", "uv"} & imported


def test_strict_fails_what_is_undecided(run, demo_fp8):
    words = "compare", demo_fp8, "--reference", demo_fp8, "--tokens", 16, *RULES
    status, printed = run(*words)
    assert status == 1 and printed.startswith("undecided")
    assert run(*words, "--no-strict", "--json", "r.json")[0] == 0
    assert [run("report", "r.json", *flag)[0] for flag in ((), ("--strict",), ("--no-strict",))] == [1, 1, 0]
    assert run("audit", demo_fp8, "--strict", *RULES)[0] == 0


def test_no_strict_still_fails_what_is_broken(run, broken):
    assert run("audit", broken, "--no-strict", *RULES)[0] == 1


def test_every_command_with_a_result_has_the_shared_options():
    shared = {"--json", "--html", "--markdown", "--strict", "--no-strict", "--quote-prompts", "--verbose"}
    without = {name for name, flags in commands(typer.main.get_command(cli.app)).items() if not shared <= flags.keys()}
    assert without == {"lab", "generate", "engine install", "engine list"}


def test_kl_is_printed_with_its_error_bar(run, demo_fp8, demo_bf16):
    assert "±" in run("compare", demo_fp8, "--reference", demo_bf16, "--tokens", 16, *RULES)[1]


@pytest.mark.parametrize(
    "output", ["m/chat_template.jinja", "m/new.json", "link.json", "prompts.txt", "out/config.json"]
)
def test_no_output_lands_on_what_the_run_reads_or_exports(run, demo_fp8, tmp_path, output):
    shutil.copytree(demo_fp8, tmp_path / "m")
    (tmp_path / "prompts.txt").write_text("Hello")
    (tmp_path / "link.json").hardlink_to(tmp_path / "m/tokenizer.json")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    status, printed = run("fix", "m", "--out", "out", "--prompts", "prompts.txt", "--json", output, *RULES)
    assert status == 2 and output in printed
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_another_kind_of_file_is_refused_before_the_work(run, demo_bf16, tmp_path):
    (tmp_path / "serve.yaml").write_text("tensor-parallel-size: 1\n")
    status, printed = run("quantize", demo_bf16, "--out", "out", "--json", "serve.yaml")
    assert status == 2 and "serve.yaml holds" in printed and not (tmp_path / "out").exists()
    assert (tmp_path / "serve.yaml").read_text() == "tensor-parallel-size: 1\n"


def test_a_file_that_appears_during_the_work_is_kept_and_the_others_are_written(run, broken, tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "show_result", lambda *_: (tmp_path / "r.json").write_text("mine"))
    assert run("audit", broken, *RULES, "--json", "r.json", "--markdown", "r.md")[0] == 2
    assert (tmp_path / "r.json").read_text() == "mine" and (tmp_path / "r.md").exists()


def test_standard_output_gets_only_the_file(demo_fp8, tmp_path):
    words = [sys.executable, "-m", "workbench", "audit", demo_fp8, *RULES, "--json", "/dev/stdout"]
    assert json.loads(subprocess.run(words, capture_output=True, check=True).stdout)["status"] == "sound"
    (tmp_path / "log").write_text("earlier\n")
    with (tmp_path / "log").open("a") as log:
        subprocess.run([*words, "--html", "/dev/null"], stdout=log, check=True)
    assert (tmp_path / "log").read_text().startswith('earlier\n{"schema_version"')


def test_prompts_are_quoted_only_with_the_option(run, demo_fp8, demo_bf16, tmp_path):
    (tmp_path / "p.txt").write_text("QxQxQx one\nQxQxQx two\n")
    run("compare", demo_fp8, "--reference", demo_bf16, "--prompts", "p.txt", *RULES, "--json", "r", "--html", "r.html")
    assert "QxQx" not in (tmp_path / "r.html").read_text()
    run("report", "r", "--html", "r.html", "--quote-prompts")
    assert "QxQx" in (tmp_path / "r.html").read_text()
