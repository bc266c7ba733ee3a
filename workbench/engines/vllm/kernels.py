"""Predicts the kernel that vLLM 0.35.0 picks for a scheme on a card, and says how each kernel's arithmetic differs.

Tests hold the choice to vLLM's own on NVIDIA cards. AMD's is read from its source.
"""

from dataclasses import replace
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment
from workbench.formats import MXFP8_INPUTS, SCHEMES
from workbench.formats.scheme import Scheme

_BLOCK, _MX = (128, 128), (1, 32)
_FP8, _INT8 = SCHEMES["block"].format, SCHEMES["int8"].format
_MARLIN = "MarlinFP8ScaledMMLinearKernel"
_NO_DEEP_GEMM_ON_BLACKWELL = ("qwen3_5_text", "qwen3_5_moe_text")
_MXFP4_INPUTS = ("flashinfermxfp4linearkernel", "vllm_cutlass", "cutlass_mxfp4_mxfp4")
_TOO_OLD = "Quantization scheme is not supported for the current GPU. Min capability: 89."
_NO_BACKEND = "No FP8 MoE backend supports the deployment configuration."
# vLLM chooses CUTLASS on any NVIDIA card, but its wheel has INT8 kernels only up to Hopper. The words are the wheel's.
_NO_INT8 = "Int8 not supported on SM{}. Use FP8 quantization instead, or run on older arch (SM < 100)."
_MOE_BACKENDS = {"deep_gemm": "DEEPGEMM", "cutlass": "VLLM_CUTLASS"}  # the others are their flag's value in capitals


class Kernel(NamedTuple):
    name: str = ""  # empty where the rules cannot tell
    refusal: str = ""  # beside a name: vLLM starts with that kernel, which fails when it is first called


def arithmetic(kernel: str, scheme: Scheme, deployment: Deployment, experts: bool) -> Scheme:
    """The scheme as this kernel runs it. MI300's fnuz halves every code and doubles every scale, so changes nothing."""
    name = kernel.lower()
    if "marlin" in name or "humming" in name or "w4a16" in name or name.endswith("_bf16"):
        return replace(scheme, activations="none")
    if scheme.storage and scheme.power_of_two and name:  # MXFP4's kernels round inputs whatever the config says
        if "mxfp8" in name or "deepgemm" in name:
            return replace(scheme, activations="group", inputs=MXFP8_INPUTS)
        return replace(scheme, activations="group") if name in _MXFP4_INPUTS else scheme
    if "deepgemm" in name and scheme.block == _BLOCK and _switch(deployment, "VLLM_USE_DEEP_GEMM_E8M0", True):
        return replace(scheme, power_of_two=True, requantized=True)
    if not experts and scheme.activations == "tensor" and not deployment.gpu.amd:
        return replace(scheme, activations="token")
    return scheme


def _switch(deployment: Deployment, name: str, default: bool) -> bool:
    return dict(deployment.variables).get(name, str(int(default))).lower() in ("1", "true")


class KernelRules:
    def __init__(self, checkpoint: Checkpoint, dialect: str, deployment: Deployment) -> None:
        self._config, self._dialect, self._deployment = checkpoint.text_config, dialect, deployment
        self._linear_backend, self._moe_backend = deployment.flag("linear-backend"), deployment.flag("moe-backend")
        self._variables = dict(deployment.variables)
        self._disabled = self._variables.get("VLLM_DISABLED_KERNELS", "").split(",")
        self._amd, (major, minor) = deployment.gpu.amd, deployment.gpu.capability
        self._sm = 10 * major + minor
        self._bf16 = deployment.flag("dtype") in ("auto", "bfloat16")
        self._deep_gemm = self._sm >= 90 and _switch(deployment, "VLLM_USE_DEEP_GEMM", True)
        self._shuns_deep_gemm = major > 9 and self._config.get("model_type") in _NO_DEEP_GEMM_ON_BLACKWELL
        self._aiter = _switch(deployment, "VLLM_ROCM_USE_AITER", False)

    def linear(self, scheme: Scheme, outputs: int, inputs: int) -> Kernel:
        """`outputs` and `inputs` are one rank's."""
        if scheme.storage:
            return Kernel(self._packed_linear(scheme, outputs, inputs) if self._by_default("linear-backend") else "")
        if scheme.format is _INT8:
            return self._int8_linear()
        return self._fp8_linear(scheme, outputs, inputs) if scheme.format is _FP8 else Kernel()

    def _int8_linear(self) -> Kernel:
        backend = self._linear_backend
        first = ("aiter", self._aiter) if self._amd else ("cutlass", True)
        offered = [name for name, works in (first, ("triton", True)) if works]
        if backend in ("aiter", "humming") and backend not in offered:
            return Kernel()
        # A backend that has no INT8 kernel is passed over.
        names = (f"{name.title()}Int8ScaledMMLinearKernel" for name in ([backend] if backend in offered else offered))
        name = next((name for name in names if name not in self._disabled), "")
        return Kernel(name, _NO_INT8.format(self._sm) if name.startswith("Cutlass") and self._sm >= 100 else "")

    def _fp8_linear(self, scheme: Scheme, outputs: int, inputs: int) -> Kernel:
        backend = self._linear_backend
        if self._dialect == "quark" and self._sm < 89:
            return Kernel(refusal=_TOO_OLD)
        offered = self._amd_linears(scheme) if self._amd else self._linears(scheme, outputs % 64 == inputs % 128 == 0)
        if backend not in ("auto", "cutlass", "deep_gemm", "flashinfer_cutlass", "marlin", "triton", "aiter"):
            return Kernel()
        asked = [kernel for kernel in offered if kernel[1] == backend] or offered
        name = next((name for name, _, works in asked if works and name not in self._disabled), "")
        if not name and backend != "auto":
            return Kernel(refusal="Failed to find a kernel that can implement the ScaledMM linear layer.")
        odd_blocks = scheme.granularity == "block" and scheme.block != _BLOCK and outputs != inputs
        unprepared = self._dialect == "modelopt" and scheme.granularity != "tensor"
        twice = self._dialect == "fbgemm_fp8" and self._sm < 89
        if name == _MARLIN and (odd_blocks or unprepared or twice):
            return Kernel(refusal=f"Its step after loading fails to prepare {scheme} weights for Marlin.")
        if name == _MARLIN and self._dialect == "none" and scheme.granularity == "channel":
            return Kernel(refusal="Per-channel quantization at load needs a kernel that rounds inputs, unlike Marlin.")
        return Kernel(name)

    def _by_default(self, flag: str) -> bool:
        """For packed weights the rules know only vLLM's own first choice."""
        return not self._amd and self._deployment.flag(flag) == "auto" and not self._variables

    def _packed_linear(self, scheme: Scheme, outputs: int, inputs: int) -> str:
        sm = self._sm
        if scheme.power_of_two:
            return "FlashInferMxFp4LinearKernel" if sm >= 100 else "MarlinMxFp4LinearKernel"
        if not scheme.has_global_scale:
            machete = sm == 90 and scheme.block[1] in (0, 64, 128) and outputs % 128 == inputs % 64 == 0
            return "MacheteLinearKernel" if machete else "MarlinLinearKernel"
        if scheme.activations == "none":
            return "FlashInferCuteDslNvFp4W4A16LinearKernel" if sm // 10 == 10 else "MarlinNvFp4LinearKernel"
        if sm < 100:
            return "MarlinNvFp4LinearKernel"
        return "FlashInferCuteDslNvFp4LinearKernel" if sm // 10 == 10 else "FlashInferCutlassNvFp4LinearKernel"

    def _packed_experts(self, scheme: Scheme) -> str:
        family = self._sm // 10
        if scheme.has_global_scale and scheme.activations == "static" and family >= 10:
            return "FLASHINFER_TRTLLM" if family == 10 else "FLASHINFER_CUTLASS"
        if scheme.power_of_two and self._dialect == "compressed-tensors":
            return "VLLM_CUTLASS" if family == 10 else "MARLIN"
        if scheme.power_of_two:
            quark = {9: "FLASHINFER_CUTLASS_MXFP4_BF16", 10: "CUTLASS_MXFP4_MXFP4"}.get(family, "MARLIN")
            return quark if self._dialect == "quark" and scheme.activations != "none" else ""
        return "MARLIN"

    def _linears(self, scheme: Scheme, aligned: bool) -> list[tuple[str, str, bool]]:
        """In vLLM's order: each kernel, its `--linear-backend`, and whether it can run this."""
        sm, marlin = self._sm, (_MARLIN, "marlin", True)
        if scheme.block == _MX:
            return [
                ("FlashInferCutedslMxfp8LinearKernel", "flashinfer_cutedsl", sm // 10 == 10),
                ("FlashInferCutlassMxfp8LinearKernel", "flashinfer_cutlass", sm >= 100),
                ("MarlinMxfp8LinearKernel", "marlin", True),
            ]
        if scheme.activations == "none" or (self._dialect == "compressed-tensors" and sm < 89):
            return [marlin]
        if scheme.granularity != "block":
            per_tensor = scheme.granularity == "tensor" and scheme.activations == "static"
            return [
                ("FlashInferFP8ScaledMMLinearKernel", "flashinfer_cutlass", sm >= 100 and per_tensor),
                ("CutlassFP8ScaledMMLinearKernel", "cutlass", sm >= 89),
                marlin,
            ]
        usual = scheme.block[0] == 128
        deep_gemm = usual and aligned and self._bf16 and self._deep_gemm
        flashinfer = sm == 90 and _switch(self._deployment, "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER", True)
        wanted = not self._shuns_deep_gemm or self._linear_backend == "deep_gemm"
        return [
            ("FlashInferFp8DeepGEMMDynamicBlockScaledKernel", "flashinfer_cutlass", deep_gemm and flashinfer),
            ("DeepGemmFp8BlockScaledMMKernel", "deep_gemm", deep_gemm and wanted),
            ("CutlassFp8BlockScaledMMKernel", "cutlass", usual and sm >= 90),
            marlin,
            ("TritonFp8BlockScaledMMKernel", "triton", True),
        ]

    def _amd_linears(self, scheme: Scheme) -> list[tuple[str, str, bool]]:
        if scheme.activations == "none" or scheme.block == _MX:
            return []
        if scheme.granularity == "block":
            return [
                ("AiterFp8BlockScaledMMKernel", "aiter", self._aiter),
                ("TritonFp8BlockScaledMMKernel", "triton", True),
            ]
        per_tensor = scheme.granularity == "tensor" and scheme.activations != "token"
        name = "ROCmFP8ScaledMMLinearKernel" if per_tensor else "RowWiseTorchFP8ScaledMMLinearKernel"
        return [(name, "", not self._aiter)]

    def experts(self, scheme: Scheme, refined: bool = False) -> Kernel:
        """`scheme` has the blocks that the experts are held in, after any refining."""
        if scheme.storage:
            name = "TRITON" if refined else self._packed_experts(scheme)
            return Kernel(name if self._by_default("moe-backend") else "")
        if scheme.format is _INT8:
            return self._int8_experts(scheme)
        return self._fp8_experts(scheme) if scheme.format is _FP8 else Kernel()

    def _int8_experts(self, scheme: Scheme) -> Kernel:
        if scheme.activations == "static":
            return Kernel(refusal="It has no fused MoE for INT8 weights with static inputs.")
        asked = self._moe_backend
        if asked not in ("auto", "triton", "humming"):
            return Kernel(refusal=f"moe_backend='{asked}' is not supported for Int8 MoE.")
        return Kernel("" if asked == "humming" else "TRITON")

    def _fp8_experts(self, scheme: Scheme) -> Kernel:
        compressed, inputs = self._dialect == "compressed-tensors", scheme.activations
        pairs = {"tensor": ("tensor", "static"), "channel": ("token",), "block": ("group", "static")}
        if compressed and inputs not in pairs[scheme.granularity]:
            how = "unquantized" if inputs == "none" else "static" if inputs == "static" else f"per-{inputs}"
            return Kernel(
                refusal=f"It has no fused MoE for {replace(scheme, activations='')} weights with {how} inputs."
            )
        if self._amd:
            return Kernel("" if scheme.block == _MX else "AITER" if self._aiter else "TRITON")
        works = self._moe_backends(scheme)
        asked = self._moe_backend
        switches = [name for name in ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM") if name in self._variables]
        if asked == "auto" and switches and scheme.block != _MX:
            asked = "deep_gemm" if all(_switch(self._deployment, name, True) for name in switches) else "auto"
        if asked != "auto":
            name = _MOE_BACKENDS.get(asked, asked.upper())
            refusal = f"FP8 MoE backend {name} does not support the deployment configuration."
            return Kernel() if name not in works else Kernel(name) if works[name] else Kernel(refusal=refusal)
        works["DEEPGEMM"] &= not switches and not self._shuns_deep_gemm
        order = list(works)
        if self._sm == 90 and scheme.block == _BLOCK:
            spread = self._deployment.expert_parallel and self._deployment.expert_ranks > 1
            order.insert(0, "FLASHINFER_CUTLASS" if spread else "TRITON")
        return next((Kernel(name) for name in order if works[name]), Kernel(refusal=_NO_BACKEND))

    def _moe_backends(self, scheme: Scheme) -> dict[str, bool]:
        """In vLLM's order, whether each can run this."""
        sm, block, mx = self._sm, scheme.block == _BLOCK, scheme.block == _MX
        static, compressed = scheme.activations == "static", self._dialect == "compressed-tensors"
        marlin_only = compressed and scheme.activations == "tensor"  # vLLM asks for input groups there
        cutlass = (compressed and static) or (
            scheme.granularity == "channel" and self._dialect in ("compressed-tensors", "none")
        )
        return {
            "FLASHINFER_TRTLLM": sm // 10 == 10 and (block or mx or (static and self._bf16 and self._renormalizes())),
            "FLASHINFER_CUTLASS": (static and sm >= 90) or (block and sm == 90),
            "DEEPGEMM": self._deep_gemm and (block or (mx and sm // 10 == 10)),
            "VLLM_CUTLASS": cutlass and sm // 10 in (9, 10),
            "TRITON": sm >= 89 and not mx and not marlin_only,
            "MARLIN": block or mx or scheme.granularity != "block",
        }

    def _renormalizes(self) -> bool:
        """TRT-LLM's per-tensor kernel does the routing itself, and knows only these kinds."""
        optional = str(self._config.get("model_type")).startswith(("qwen2", "qwen3_moe", "qwen3_vl", "deepseek_v2"))
        return bool(self._config.get("norm_topk_prob", not optional))
