"""Log-probabilities as a sampler leaves them. Letters: T tokens."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.runners.logits import Logits, Picker

_LIKELIEST = 256  # ids. A nucleus that has more holds almost exactly `top_p`


class Sampling(NamedTuple):
    temperature: float | None = None  # None leaves each token the one that was stated for it
    top_p: float = 1
    top_k: int = 0

    def logprobs(self, logits: Logits, ids: Tensor, stated: Tensor) -> Tensor:
        """Of `ids` [T], at the `stated` temperatures [T]. What top-k and then top-p keep is renormalised."""
        divisor = (stated if self.temperature is None else torch.full_like(stated, self.temperature)).to(logits.device)
        scaled = logits._replace(read=lambda rows, span: logits.read(rows, span) / divisor[rows, None])
        picker, truncates = Picker(scaled, ids[:, None]), self.top_p < 1 or self.top_k > 0
        top = torch.full((len(ids), _LIKELIEST if truncates else 0), -math.inf, device=logits.device)
        for rows, span in logits.tiles(len(ids)):
            tile = picker.read(rows, span)
            if truncates:
                top[rows] = torch.cat([top[rows], tile], 1).topk(_LIKELIEST).values
        logprobs = picker.logprobs[:, 0].double()
        if not truncates:
            return logprobs
        mass = (top - picker.log_total[:, None]).cpu().double().exp().cumsum(1)[:, : self.top_k or None]
        wanted = self.top_p * (mass[:, -1:] if self.top_k else torch.ones_like(mass[:, -1:]))
        last = (mass < wanted).sum(1, keepdim=True).clamp(max=mass.shape[1] - 1)
        return (logprobs - mass.gather(1, last).maximum(wanted)[:, 0].log()).clamp(max=0)
