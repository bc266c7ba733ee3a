"""How one module is quantized."""

from dataclasses import dataclass

from workbench.checkpoint.tensors import Shape


@dataclass(frozen=True)
class Scheme:
    kind: str  # fp8, plain or other
    format: str = "FP8"  # as people call it: FP8, BF16, NVFP4, AWQ
    block: tuple[int, int] = (0, 0)  # rows and columns that share a scale; 0 is the whole side
    activations: str = "none"  # group, token, tensor, static or none
    power_of_two: bool = False  # scales are UE8M0
    activation_limit: float | None = None  # fbgemm's cap on a token's largest value

    @property
    def granularity(self) -> str:
        return {(0, 0): "tensor", (1, 0): "channel"}.get(self.block, "block")

    def block_of(self, shape: Shape) -> tuple[int, int]:
        return self.block[0] or max(shape[-2], 1), self.block[1] or max(shape[-1], 1)

    def grid_of(self, shape: Shape) -> tuple[int, int]:
        rows, columns = self.block_of(shape)
        return -(-shape[-2] // rows), -(-shape[-1] // columns)

    def __str__(self) -> str:
        if self.kind != "fp8":
            return self.format
        block = self.granularity == "block"
        scales = f"block {self.block[0]}x{self.block[1]}" if block else f"per {self.granularity}"
        return f"{self.format} {scales}" + (", static" if self.activations == "static" else "")


PLAIN = Scheme("plain", "BF16")
BLOCK = Scheme("fp8", block=(128, 128), activations="group")
CHANNEL = Scheme("fp8", block=(1, 0), activations="token")
TENSOR = Scheme("fp8", activations="tensor")
MXFP8 = Scheme("fp8", "MXFP8", (1, 32), "group", power_of_two=True)


def unchecked(name: str) -> Scheme:
    return Scheme("other", name)
