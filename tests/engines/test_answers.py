"""An answer is given again only while all that it came from is the same.

Most tests ask a toy engine in an environment of its own, through the real probe. It numbers each answer that it makes.
"""

import shutil
import sysconfig
import venv
from dataclasses import replace
from pathlib import Path

import pytest

import workbench
from tests import needs
from tests.engines import tiny
from workbench.checkpoint.model import Checkpoint
from workbench.engines import choose_engine, process
from workbench.engines.deployment import Deployment
from workbench.engines.gpus import GPUS
from workbench.engines.installs import Package
from workbench.engines.process import EngineProcess, ProbeError
from workbench.engines.vllm.probe import VllmProbe
from workbench.progress import silent

TOY = Package("toy", "Toy", "1.0")
MODEL = Checkpoint("model", {"hidden_size": 8}, {"lm_head.weight": tiny.header("BF16", 4, 8)})
PLAIN = Deployment("toy", None)
SERVE = """
import importlib, os, sys
sys.path.insert(0, os.getcwd())
from workbench.engines.worker import forking
forking.serve("toy", lambda capability: importlib.import_module("toy").answer, sys.argv[-1])
"""
ENGINE = """
import importlib.metadata, importlib.util, json, os, pathlib, tempfile
import library
SAID = "one"
generated = pathlib.Path(tempfile.mkdtemp(), "generated.py")
generated.exists() or generated.write_text("")
generated.read_text()
try:
    import optional
except ImportError:
    pass
def answer(question):
    from toy import model
    importlib.metadata.entry_points(group="toy.plugins")
    os.path.exists(pathlib.Path(__file__).parents[2] / "settings.conf")
    table = json.loads(pathlib.Path(__file__).with_name("table.json").read_text())
    return {"number": os.urandom(8).hex(), "said": [SAID, model.SAID, library.SAID], **table}
"""
FINDER = """
import importlib.machinery, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [{source!r}]) if name == "toy" else None
sys.meta_path.append(Finder)
"""


class Toy:
    """Installed as setuptools installs an editable package: its source is on no path, and a hook finds it."""

    def __init__(self, root):
        venv.create(root / "env", symlinks=True)
        self.root, self.python, self.source = root, root / "env/bin/python", root / "checkout/toy"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(root / "env")}))
        self.processes = set()
        write(self.source / "__init__.py", ENGINE)
        write(self.source / "model.py", 'SAID = "one"')
        write(self.source / "table.json", "{}")
        write(self.packages / "toy_finder.py", FINDER.format(source=str(self.source.parent)))
        write(self.packages / "toy.pth", "import toy_finder")
        write(self.packages / "toy-1.0.dist-info/METADATA", "Name: toy\nVersion: 1.0")
        write(self.packages / "library.py", 'SAID = "one"')
        write(self.packages / "optional/__init__.py", "raise ImportError")
        (root / "on-path").mkdir()

    def probe(self, deployment=PLAIN):
        probe = VllmProbe(TOY, self.python, deployment)
        self.processes.add(probe.process)
        return probe

    def ask(self, model=MODEL, deployment=PLAIN, **how):
        """As a new cell of a notebook does: the process may be there already."""
        return self.probe(deployment)._answer(model, deployment, silent, **how)

    def run(self, *given, **how):
        """As a new command does."""
        self.close()
        return self.ask(*given, **how)

    def close(self):
        for one in self.processes:
            one.close()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def edit(path):
    path.write_text(path.read_text().replace('"one"', '"another"'))


def swap_unseen(path):
    """For another file of the same size and time of modification, as `rsync -a` or an image's layer can."""
    other = path.with_name(".other")
    other.write_text(path.read_text().replace("one", "two"))
    shutil.copystat(path, other)
    other.replace(path)


@pytest.fixture
def toy(tmp_path, monkeypatch, cache_folder):
    monkeypatch.setattr(process, "_BOOTSTRAP", SERVE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "on-path"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "")
    toy = Toy(tmp_path)
    yield toy
    toy.close()


def test_a_second_run_starts_no_process_even_in_another_terminal(toy, monkeypatch):
    first = toy.run()
    for name in ("OLDPWD", "SSH_TTY", "TMUX_PANE"):
        monkeypatch.setenv(name, "another")
    assert toy.run() == first and toy.probe().process.pid is None


QUESTIONS = {
    "config": {"model": replace(MODEL, config={"hidden_size": 16})},
    "code": {"model": replace(MODEL, config=MODEL.config | {"auto_map": {}})},
    "side config": {"model": replace(MODEL, side_config={})},
    "name": {"model": replace(MODEL, tensors={"head.weight": tiny.header("BF16", 4, 8)})},
    "dtype": {"model": replace(MODEL, tensors={"lm_head.weight": tiny.header("F16", 4, 8)})},
    "shape": {"model": replace(MODEL, tensors={"lm_head.weight": tiny.header("BF16", 8, 4)})},
    "card": {"deployment": replace(PLAIN, gpu=GPUS["b200"])},
    "ranks": {"deployment": replace(PLAIN, tp=2)},
    "flag": {"deployment": replace(PLAIN, flags=(("moe-backend", "triton"),))},
    "variable": {"deployment": replace(PLAIN, variables=(("VLLM_USE_DEEP_GEMM", "0"),))},
    "layers": {"layers": 1},
    "no loading": {"load": False},
}


def test_each_part_of_the_question_matters(toy):
    numbers = [toy.ask(**question)["number"] for question in ({}, *QUESTIONS.values())]
    assert len(set(numbers)) == len(numbers)
    assert [toy.run(**question)["number"] for question in ({}, *QUESTIONS.values())] == numbers


CHANGES = {
    "edited source": lambda toy: edit(toy.source / "__init__.py"),
    "source that only this model needs": lambda toy: edit(toy.source / "model.py"),
    "data file": lambda toy: write(toy.source / "table.json", '{"more": 1}'),
    "file that it looked for": lambda toy: write(toy.root / "settings.conf", ""),
    "edited library": lambda toy: edit(toy.packages / "library.py"),
    "same size and time": lambda toy: swap_unseen(toy.packages / "library.py"),
    "library that failed to import": lambda toy: write(toy.packages / "optional/__init__.py", ""),
    "upgrade": lambda toy: (toy.packages / "toy-1.0.dist-info").rename(toy.packages / "toy-1.1.dist-info"),
    "new package": lambda toy: write(toy.packages / "plugin-1.0.dist-info/METADATA", "Name: plugin"),
    "new entry point": lambda toy: write(toy.packages / "toy-1.0.dist-info/entry_points.txt", "[toy.plugins]\na = b"),
    "file that hides a library": lambda toy: write(toy.root / "on-path/library.py", 'SAID = "another"'),
    "path file": lambda toy: write(toy.packages / "toy.pth", "import toy_finder\n/elsewhere"),
    "hook that finds it": lambda toy: write(hook := toy.packages / "toy_finder.py", hook.read_text() + "\n"),
    "environment's settings": lambda toy: write(cfg := toy.root / "env/pyvenv.cfg", cfg.read_text() + "\n"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_what_the_engine_read_is_asked_about_again(toy, change):
    first = toy.run()
    CHANGES[change](toy)
    second = toy.run()
    assert second["number"] != first["number"] and toy.run() == second


def test_the_variables_the_machine_and_the_python_matter(toy, monkeypatch):
    numbers = [toy.run()["number"]]
    monkeypatch.setenv("SOME_LIBRARYS_SWITCH", "1")
    numbers.append(toy.run()["number"])
    monkeypatch.setattr("platform.node", lambda: "shares-the-home-folder")
    numbers.append(toy.run()["number"])
    toy.python = shutil.copytree(toy.root / "env", toy.root / "copy", symlinks=True) / "bin/python"
    numbers.append(toy.run()["number"])
    assert len(set(numbers)) == 4


def test_a_live_process_does_not_answer_with_code_that_has_been_edited(toy, monkeypatch):
    probe = toy.probe()
    probe._answer(MODEL, PLAIN, silent)
    pid = probe.process.pid
    assert toy.ask(layers=1)["said"] == ["one"] * 3 and probe.process.pid == pid
    edit(toy.source / "model.py")  # by now the process has imported it for all later questions
    assert probe._answer(MODEL, PLAIN, silent)["said"] == ["one", "another", "one"]
    write(toy.root / "patched/library.py", 'SAID = "patched"')
    monkeypatch.setenv("PYTHONPATH", str(toy.root / "patched"))
    assert toy.ask()["said"] == ["one", "another", "patched"]


def test_an_answer_is_kept_under_the_variables_that_its_process_had(toy, monkeypatch):
    toy.ask(layers=1)
    monkeypatch.setenv("SOME_LIBRARYS_SWITCH", "1")
    assert toy.ask()["number"] != toy.run()["number"]


def test_an_answer_does_not_outlive_an_edit_made_while_it_was_being_made(toy):
    write(toy.source / "model.py", 'SAID = "one"\nopen(__file__, "w").write("SAID = 2")')
    assert [toy.run()["said"][1] for _ in range(2)] == ["one", 2]


def test_a_failure_is_not_kept_and_ends_when_the_engine_is_mended(toy, cache_folder):
    for broken in (toy.source / "model.py", toy.packages / "library.py"):
        write(broken, "mistyped(")
        toy.close()
        with pytest.raises(ProbeError, match="SyntaxError"):
            toy.ask()
    assert not cache_folder.exists()
    for broken in (toy.source / "model.py", toy.packages / "library.py"):
        write(broken, 'SAID = "mended"')
    assert toy.ask()["said"] == ["one", "mended", "mended"]


@pytest.mark.parametrize(
    ("table", "kept"),
    [
        ('{"refusal": "ValueError: Unknown quantization method"}', True),
        ('{"refusals": [["RuntimeError: can\'t start new thread", [0]]]}', False),
        ('{"refusal": "RuntimeError: DefaultCPUAllocator: can\'t allocate memory"}', False),
        ('{"post_load": {"refused": {}, "failed": {"lm_head": "TypeError: meta"}}}', False),
    ],
)
def test_a_refusal_is_kept_unless_the_machine_or_the_probe_may_be_its_cause(toy, table, kept):
    write(toy.source / "table.json", table)
    assert (toy.run() == toy.run()) == kept


def test_a_script_in_place_of_a_python_is_always_asked(toy):
    write(script := toy.root / "shim", f'#!/bin/sh\nexec "{toy.python}" "$@"')
    script.chmod(0o700)
    toy.python = script
    assert toy.run()["number"] != toy.run()["number"]


def test_a_damaged_entry_is_computed_again(toy, cache_folder):
    first = toy.run()
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b'"one"', b'"two"'))
    second = toy.run()
    assert second["number"] != first["number"] and second["said"] == first["said"] and toy.run() == second


@pytest.fixture(params=["newest", "oldest", "sglang", "transformers"])
def engine(request):
    if request.param in ("newest", "oldest"):
        return request.getfixturevalue(request.param)
    needs.only_in_all()
    return needs.sglang() if request.param == "sglang" else request.param


def test_a_real_engines_second_audit_is_the_first_and_does_not_ask_it(engine, cache_folder, monkeypatch):
    healthy = tiny.quantized("qwen3_moe")
    models = healthy, healthy.with_tensors({"model.layers.1.mlp.experts.2.up_proj.weight_scale_inv": None})
    fresh = [workbench.audit(model, engine=engine) for model in models]
    assert [result.status for result in fresh] == ["sound", "broken"]
    monkeypatch.setattr(EngineProcess, "ask", lambda *given: pytest.fail("the engine was asked"))
    assert [workbench.audit(model, engine=engine) for model in models] == fresh


def test_the_real_vllms_answer_names_its_source_and_its_libraries(newest):
    engine = choose_engine(newest)
    read = engine._probe._answer(tiny.quantized("qwen3_moe"), engine.deployment, silent)["read"]
    endings = ("/vllm/model_executor/models/qwen3_moe.py", "/vllm/model_executor/layers/quantization/fp8.py")
    endings += ("/compressed_tensors/__init__.py", "/transformers/__init__.py", "/libtorch_cpu.so", "/site-packages")
    assert [ending for ending in endings if not any(path.endswith(ending) for path in read)] == []
