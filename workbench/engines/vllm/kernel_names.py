"""The kernels whose arithmetic we know, as the probe names them. A test holds the lists to vLLM's source.

`kernels.arithmetic` goes by words in a name, so it would take a renamed kernel for one that does as the config says.
"""

from packaging.version import Version

from workbench.engines.load_report import DEQUANTIZED, LoadReport
from workbench.engines.vllm.families import VERSION

# Linears' kernels, MoE backends, and the quant methods that have no choice of either.
_TESTED = """
    AutoAWQLinearMethod AutoGPTQLinearMethod B12X B12X_MXFP4_BF16 B12X_MXFP4_MXFP8 B12xFp8BlockScaledMMKernel
    B12xMxFp4LinearKernel B12xMxfp8LinearKernel B12xNvFp4LinearKernel B12xNvFp4W4A16LinearKernel
    B12xTensorFP8ScaledMMLinearKernel BATCHED_DEEPGEMM BATCHED_MARLIN BATCHED_TRITON BATCHED_VLLM_CUTLASS
    BaseAWQLinearMethod BlockWiseTorchFP8ScaledMMLinearKernel CUTLASS CUTLASS_MXFP4_MXFP4
    ChannelWiseTorchFP8ScaledMMLinearKernel CompressedTensorsEmbeddingWNA16Int CompressedTensorsLinearTransformMethod
    CompressedTensorsMoEMethod CompressedTensorsW4A8Fp8MoEMethod CompressedTensorsW4A8Int8MoEMethod
    CompressedTensorsW4A8Mxfp4MoEMethod ConchLinearKernel CutlassFP8ScaledMMLinearKernel CutlassFp8BlockScaledMMKernel
    CutlassInt8ScaledMMLinearKernel CutlassNvFp4LinearKernel CutlassW4A8LinearKernel DEEPGEMM DEEPGEMM_MXFP4
    DeepGemmFp8BlockScaledMMKernel DeepGemmMxfp8BmmLinearKernel DequantLinearMethod DraftLinearMethod
    Dynamic4bitLinearKernel EMULATION EmulationMxfp4LinearKernel EmulationMxfp6LinearKernel EmulationMxfp8LinearKernel
    EmulationNvFp4LinearKernel ExllamaLinearKernel FLASHINFER_B12X FLASHINFER_CUTEDSL FLASHINFER_CUTEDSL_BATCHED
    FLASHINFER_CUTLASS FLASHINFER_CUTLASS_MXFP4_BF16 FLASHINFER_CUTLASS_MXFP4_MXFP8 FLASHINFER_MOE_EP_CUTEDSL
    FLASHINFER_MOE_EP_DEEP_GEMM FLASHINFER_TRTLLM FLASHINFER_TRTLLM_MXFP4_BF16 FLASHINFER_TRTLLM_MXFP4_MXFP8
    FP8ScaledMMLinearKernel FbgemmNvFp4LinearKernel FlashInferB12xNvFp4LinearKernel FlashInferCudnnNvFp4LinearKernel
    FlashInferCuteDslNvFp4LinearKernel FlashInferCuteDslNvFp4W4A16LinearKernel FlashInferCutedslMxfp8LinearKernel
    FlashInferCutlassMxfp8LinearKernel FlashInferCutlassNvFp4LinearKernel FlashInferFP8ScaledMMLinearKernel
    FlashInferFp8BlockScaledMMKernel FlashInferFp8DeepGEMMDynamicBlockScaledKernel FlashInferMxFp4LinearKernel
    FlashInferTrtllmMxfp8LinearKernel FlashInferTrtllmNvFp4LinearKernel Fp8BlockExpertsAsMxfp4FusedMoE
    Fp8BlockScaledDynamicMMLinearKernel Fp8BlockScaledMMLinearKernel Fp8PerBlockOnlineMoEMethod
    Fp8PerTensorOnlineMoEMethod Fp8PtpcOnlineLinearMethod Fp8PtpcOnlineMoEMethod HPC HUMMING
    HummingFP8ScaledMMLinearKernel HummingHadamardNvFp4LinearKernel HummingInt8ScaledMMLinearKernel HummingLinearKernel
    HummingLinearMethod HummingMoEMethod HummingMxFp4LinearKernel HummingMxFp6LinearKernel HummingMxfp8LinearKernel
    HummingNvFP4HadamardLinearMethod HummingNvFp4LinearKernel INCLinearMethod InputHadamardLinearMethod
    Int4PerGroup32AsymLMHeadMethod Int8ScaledMMLinearKernel LinearKernel LutBOnlineMoEMethod MARLIN MMLinearKernel
    MOONEP MPLinearKernel MacheteLinearKernel MarlinFP8ScaledMMLinearKernel MarlinLinearKernel MarlinMxFp4LinearKernel
    MarlinMxfp4MoEMethod MarlinMxfp8LinearKernel MarlinNvFp4LinearKernel ModelOptBlockQuantLinearMethod
    ModelOptBlockQuantMoEMethod ModelOptInt8PbWoMoEMethod ModelOptNvFp4EmbeddingMethod MxFp4LinearKernel
    MxFp6LinearKernel Mxfp4MoEMethod Mxfp8LinearKernel NONE NemotronShortcutMoEMethod
    NemotronShortcutModelOptMxfp8MoEMethod NemotronShortcutModelOptNvFp4MoEMethod NvFp4LinearKernel OOT
    OnlineLMHeadMethodBase OnlineLinearBase OnlineMoEMethodBase PerTensorTorchFP8ScaledMMLinearKernel
    QuantizeMethodBase QuarkLinearMethod QuarkMoEMethod QuarkW4A8Fp8MoEMethod Qwen4ExpPLEEmbeddingMethod
    Qwen4ExpPLEFp8EmbeddingMethod Qwen4ExpPLENvFp4EmbeddingMethod RowWiseTorchFP8ScaledMMLinearKernel
    ScaledMMLinearKernel TRITON TRITON_MXFP8 TRITON_UNFUSED TorchAOLinearMethod TorchFP8ScaledMMLinearKernel
    TorchMxFp4LinearKernel TorchMxFp8LinearKernel TorchNvFp4LinearKernel TritonFP8ScaledMMLinearKernel
    TritonFp8BlockScaledMMKernel TritonInt8ScaledMMLinearKernel TritonW4A16LinearKernel VLLM_CUTLASS _CheckLoaded
    _MegaMoEMethod
"""
# In the tested release these methods hold a kernel, so their own name there means that the probe did not find it.
_EARLIER = """
    AWQLinearMethod AWQMarlinLinearMethod AWQMoEMethod AllSparkLinearKernel BitBLASLinearKernel BitBLASLinearMethod
    BitsAndBytesLinearMethod BitsAndBytesMoEMethod CompressedTensorsLinearMethod CompressedTensorsW4A4MoeMethod
    CompressedTensorsW8A8Fp8MoEMethod CompressedTensorsW8A8Int8MoEMethod CompressedTensorsWNA16MarlinMoEMethod
    CompressedTensorsWNA16MoEMethod CutlassScaledMMLinearKernel DeepSpeedFPLinearMethod ExpertsInt8MoEMethod
    Fp8LinearOp Fp8MoEMethod GGUFEmbeddingMethod GGUFLinearMethod GGUFMoEMethod GPTQLinearMethod
    GPTQMarlin24LinearMethod GPTQMarlinMoEMethod HQQMarlinMethod MarlinLinearMethod ModelOptFp8MoEMethod
    ModelOptNvFp4FusedMoE ModelOptNvFp4LinearMethod MoeWNA16Method QQQLinearMethod QuarkW4A4MXFp4MoEMethod
    QuarkW8A8Fp8MoEMethod RTNLinearMethod RTNMoEMethod TritonScaledMMLinearKernel
"""
NAMES, EARLIER_NAMES = frozenset(_TESTED.split()), frozenset(_EARLIER.split())


def is_known(kernel: str, version: str) -> bool:
    return kernel in NAMES or (kernel in EARLIER_NAMES and Version(version) < Version(VERSION))


def unknown_kernels(report: LoadReport) -> tuple[str, ...]:
    quantized = (one for one in report.built.values() if one.served and (one.format.quantized or one.at_load))
    kernels = {one.kernel for one in quantized} - {"", DEQUANTIZED}
    return tuple(sorted(kernel for kernel in kernels if not is_known(kernel, report.version)))
