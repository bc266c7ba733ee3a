"""The largest values of a forward pass. It is emulated in BF16, which holds what would overflow in float16."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.runners.emulation.calls import main_output

FLOAT16_MAX = torch.finfo(torch.float16).max


class PeakMeter:
    """By module, in the order of running. It does nothing unless the model is served in float16."""

    def __init__(self, dtype: str) -> None:
        self._on = dtype == "float16"
        self._seen: list[tuple[str, Tensor]] = []

    def add(self, name: str, values: Tensor) -> Tensor:
        """NaN and infinity are left out: in BF16 they come from another fault."""
        if self._on and values.numel():
            self._seen.append((name, values.nan_to_num(0, 0, 0).abs().amax().float()))
        return values

    @contextmanager
    def watching(self, layer: nn.Module, prefix: str) -> Iterator[None]:
        """Every module's input, weights and output. An input is its parent's work, such as a sum or a product."""
        with ExitStack() as hooks:
            for name, module in layer.named_modules(prefix=prefix.rstrip(".")) if self._on else ():
                hooks.enter_context(module.register_forward_hook(partial(self._after, name)))
                if module is not layer:
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._before, name)))
            yield

    def peaks(self) -> dict[str, float]:
        """Those within a factor of two of the limit or beyond it, and the beyond ones first."""
        values = torch.stack([peak for _, peak in self._seen]).tolist() if self._seen else []
        seen = [(name, value) for (name, _), value in zip(self._seen, values, strict=True) if value > FLOAT16_MAX / 2]
        peaks: dict[str, float] = {}
        for name, value in sorted(seen, key=lambda one: one[1] <= FLOAT16_MAX):
            peaks[name] = max(peaks.get(name, 0), value)
        return peaks

    def _before(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._add_narrow(name.rpartition(".")[0], *args[:1])

    def _after(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._add_narrow(name, main_output(output), *module.parameters(recurse=False))

    def _add_narrow(self, name: str, *values: Any) -> None:
        """What the model keeps in float32 stays so in any dtype."""
        for value in values:
            if isinstance(value, Tensor) and value.dtype == torch.bfloat16 and not value.is_meta:
                self.add(name, value)
