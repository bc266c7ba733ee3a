"""Builds vLLM's CPU back end from its source package, as an environment laid over the installed release.

Run `python -m tests.engines.build_cpu_backend FOLDER`, and FOLDER/bin/python is the engine. Its Python is the wheel's,
unedited. It differs from vLLM's own CPU build in these ways:

- Triton's interpreter stands in for triton-cpu, which is on no package index. It runs the model runner's kernels that
  lay out a batch and sample.
- There is no oneDNN, so linears take vLLM's fallback to torch. There is no NUMA binding.
- The kernels are unoptimised, for HEAD_SIZES only, and for AVX2 on any x86 processor.
- cpu_backend_plugin.py mends expert parallelism, top-k and top-p.
"""

import hashlib
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import urllib.request
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uv

from workbench.engines.vllm import PACKAGE

HEAD_SIZES = [32, 64, 128]
# VLLM_EXT_SRC_AVX2 in cmake/cpu_extension.cmake, less the bindings and oneDNN.
KERNELS = [
    "cpu_attn",
    "cpu_fused_moe",
    "cpu_isa",
    "utils",
    "activation",
    "layernorm",
    "mla_decode",
    "pos_encoding",
    "sampling_kernels",
    "fp8_quant",
    "spec_decode_utils",
    "mamba_cpu",
    "dynamic_4bit_int_moe_cpu",
    "sgl-kernels/fla",
]
FLAGS = ["-std=gnu++20", "-O0", "-w", "-fPIC", "-fopenmp", "-mf16c", "-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED"]
VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM finds no driver and switches Triton off
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding wants a NUMA node for each rank
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # even in eager mode vLLM compiles a few helpers, which takes half a minute
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# vLLM imports this in place of the AVX2 extension on a newer processor, where it would ask for kernels that we lack.
AS_AVX2 = """\
import torch

for feature in ("avx512", "avx512_bf16", "amx_tile"):
    setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)
torch.ops.load_library(__file__.rpartition("/")[0] + "/_C_AVX2.abi3.so")
"""


def download_source(work):
    """Returns its csrc/. uv finds the package on whichever index is configured."""
    name = f"vllm-{PACKAGE.tested}"
    command = [uv.find_uv_bin(), "pip", "compile", "-", "--quiet", "--no-deps", "--format", "pylock.toml"]
    lock = subprocess.check_output(command, input=f"vllm=={PACKAGE.tested}", text=True, cwd=work)
    sdist = tomllib.loads(lock)["packages"][0]["sdist"]
    archive, _ = urllib.request.urlretrieve(sdist["url"], work / f"{name}.tar.gz")
    if hashlib.sha256(archive.read_bytes()).hexdigest() != sdist["hashes"]["sha256"]:
        sys.exit(f"{archive.name} does not have the hash that the index gives.")
    with tarfile.open(archive) as files:
        files.extractall(work, (file for file in files if file.name.startswith(f"{name}/csrc/")), filter="data")
    return work / name / "csrc"


def compile_extension(source, torch):
    generate = runpy.run_path(str(source / "cpu/generate_cpu_attn_dispatch.py"))["generate_header_file"]
    generate.__globals__.update(HEAD_DIMS_32=HEAD_SIZES, HEAD_DIMS_16=[])
    (source / "cpu/cpu_attn_dispatch_generated.h").write_text(generate())
    # As one file, since torch's headers take far longer to compile than any kernel.
    (source / "kernels.cpp").write_text("".join(f'#include "cpu/{name}.cpp"\n' for name in KERNELS))
    includes = [source, torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include")]

    def gxx(arguments):
        subprocess.run(["g++", *FLAGS, *(f"-I{folder}" for folder in includes), *arguments], cwd=source, check=True)

    # Without -mavx2 the bindings leave out the oneDNN operators.
    with ThreadPoolExecutor() as pool:
        list(pool.map(gxx, [["-c", "kernels.cpp", "-mavx2"], ["-c", "cpu/torch_bindings.cpp"]]))
    gxx(["-shared", "-s", "kernels.o", "torch_bindings.o", f"-L{torch}/lib", "-ltorch_cpu", "-lc10", "-o", "_C.so"])
    return source / "_C.so"


def lay_over(installed, extension, folder):
    venv.create(folder, clear=True, symlinks=True)
    packages = site_packages(folder)
    (packages / "vllm").mkdir()
    for entry in (installed / "vllm").iterdir():
        if entry.name != "__pycache__":  # or our two modules would be cached in the installed release
            (packages / "vllm" / entry.name).symlink_to(entry)
    shutil.copy(extension, packages / "vllm/_C_AVX2.abi3.so")
    for name in ("_C.py", "_C_AVX512.py"):
        (packages / "vllm" / name).write_text(AS_AVX2)
    defaults = "".join(f"; os.environ.setdefault({name!r}, {value!r})" for name, value in VARIABLES.items())
    (packages / "vllm_cpu.pth").write_text(f"import os, site{defaults}; site.addsitedir({str(installed)!r})\n")


def add_plugin(name, packages):
    shutil.copy(Path(__file__).with_name(f"{name}.py"), packages)
    info = packages / f"{name}-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{name} = {name}:register\n")


def site_packages(environment):
    return next(environment.glob("lib/*/site-packages"))


def main(folder):
    installed = site_packages(PACKAGE.python_for(PACKAGE.tested).parent.parent)
    with tempfile.TemporaryDirectory() as work:
        lay_over(installed, compile_extension(download_source(Path(work)), installed / "torch"), folder)
    add_plugin("cpu_backend_plugin", site_packages(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
