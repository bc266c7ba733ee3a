"""A kernel is emulated only if its name is one that we know. The names are held to the installed sources."""

import ast
import re
import runpy

import pytest

import workbench
from tests import needs
from workbench.engines import process
from workbench.engines.vllm import kernel_names
from workbench.errors import WorkbenchError

HOLDERS = runpy.run_path(needs.ROOT / "workbench/engines/vllm/worker/kernel_choice.py")["_HOLDERS"]
NOT_ON_NVIDIA = re.compile(r"(?i)aiter|rocm|rdna|flydsl|zen|cpu|xpu|tpu|xla|ipex|fake|^INCARK")
QUICK = {"tokens": 64, "device": "cpu"}


def holds_kernel(kind):
    """Whether it always sets an attribute that the probe reads the kernel from."""
    makers = (one for one in kind.body if getattr(one, "name", "") in ("__init__", "create_weights"))
    lines = (ast.unparse(line) for maker in makers for line in maker.body)
    return any(re.match(rf"\(?self\.({'|'.join(HOLDERS)})\b[^=\n]*= (?!None)", line) for line in lines)


def names_in_source(version):
    """All that the probe can report: a linear's kernel, an MoE's backend, or a quant method that holds neither."""
    (root,) = needs.vllm(version).parents[1].glob("lib/*/site-packages/vllm")
    folders = ("kernels/linear", "layers/fused_moe/oracle", "layers/quantization")
    files = [path for folder in folders for path in (root / "model_executor" / folder).rglob("*.py")]
    own = [path for path in root.glob("models/**/*.py") if "amd" not in path.parts]  # some models bring a method
    files += [path for path in own if re.search(r"(?m)^class .*Method", path.read_text())]
    classes = [(path, kind) for path in files for kind in ast.parse(path.read_text()).body]
    names = set()
    for path, kind in ((path, kind) for path, kind in classes if isinstance(kind, ast.ClassDef)):
        lineage = " ".join([kind.name, *map(ast.unparse, kind.bases)])
        is_method = "Method" in lineage and not re.search("KVCache|Unquantized", lineage) and not holds_kernel(kind)
        if path.parent.name == "oracle" and kind.name.endswith("Backend"):
            names |= {line.targets[0].id for line in kind.body if isinstance(line, ast.Assign)}
        elif is_method or (kind.name.endswith(("Kernel", "LinearOp")) and path not in own):
            names.add(kind.name)
    if version == needs.NEWEST_VLLM:
        names.remove("CompressedTensorsLinearMethod")  # each of its schemes holds a kernel
    return {name for name in names if not NOT_ON_NVIDIA.search(name)}


def test_the_known_names_are_those_of_the_installed_sources(newest, oldest):
    new, old = names_in_source(newest), names_in_source(oldest)
    assert (new, old - new) == (kernel_names.NAMES, kernel_names.EARLIER_NAMES)
    assert all(kernel_names.is_known(name, oldest) for name in old)


def renamed(monkeypatch, name):
    """The real probe's answers, with every quantized layer's kernel named anew."""
    ask = process.EngineProcess.ask

    def changed(*given):
        answer = ask(*given)
        for layer in answer["layers"].values():
            if layer["kernel"] and not layer["method"].startswith("Unquantized"):
                layer["kernel"] = name(layer)
        return answer

    monkeypatch.setattr(process.EngineProcess, "ask", changed)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (lambda layer: layer["kernel"].replace("DeepGEMM", "Fast"), "FlashInferFp8FastDynamicBlockScaledKernel"),
        (lambda layer: layer["method"], "Fp8MoEMethod"),  # the probe no longer finds where the kernel is held
    ],
    ids=["class", "attribute"],
)
def test_a_renamed_kernel_leaves_what_depends_on_it_undecided(newest, demo_fp8, demo_bf16, monkeypatch, name, shown):
    options = QUICK | {"engine": newest}
    assert workbench.compare(demo_fp8, demo_bf16, **options).status == "sound"
    renamed(monkeypatch, name)
    for result in (
        workbench.compare(demo_fp8, demo_bf16, **options),
        workbench.compare(demo_fp8, **options),
        workbench.diff(demo_fp8, demo_fp8, **options),
    ):
        assert (result.status, result.errors, result.output) == ("undecided", [], None)
        assert shown in result.not_checked[0]
    audit = workbench.audit(demo_fp8, engine=newest)
    assert audit.status == "sound" and any(shown in line for line in audit.not_checked)
    with pytest.raises(WorkbenchError, match=shown):
        workbench.generate(demo_fp8, "Hello", engine=newest)
