"""What the reference's routed experts gave in earlier runs. They are most of its arithmetic, and no verdict is kept."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import load, save
from torch import Tensor

from workbench import cache
from workbench.engines.worker.dependencies import stamp
from workbench.measure.weights.pair import ModelPair
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.runner import Tensors
from workbench.runners.torch_private import HAS_BF16

_DIGEST = "digest"


@dataclass(eq=False)
class ReferenceCache:
    """An entry is found by the experts' input and the reference's files, and is held to its weights' digest.

    That digest comes of reading the layer, so it is known only afterwards, when `confirm` must be asked.
    """

    pair: ModelPair
    meta_model: MetaModel  # that runs the reference
    _key: str = ""
    _recalled_digest: str | None = None
    _outdated: str = ""  # the key of an entry that was made from other weights
    _used: int = 0  # bytes

    def recall(self, layer: int, inputs: Sequence[Tensor]) -> Tensors | None:
        """`inputs` are all that the experts are given."""
        self._key = self._key_of(layer, inputs) if self._applies(layer) else ""
        content = cache.recall(self._key) if self._key not in ("", self._outdated) else None
        if content is None:
            return None
        tensors, self._used = load(content), self._used + len(content)
        self._recalled_digest = tensors.pop(_DIGEST).numpy().tobytes().decode()
        return tensors

    def confirm(self, digest: str, computed: dict[str, Tensor]) -> bool:
        """Keeps what was computed. False if what was recalled came of other weights, so the layer must run again."""
        key, recalled, self._key, self._recalled_digest = self._key, self._recalled_digest, "", None
        if recalled not in (None, digest):
            self._outdated = key
            return False
        self._used += sum(tensor.nbytes for tensor in computed.values())
        # Past the limit, a run would push out its own first layers, and the next would find none.
        if key and digest and computed and self._used < cache.room():
            cache.keep(key, save(computed | {_DIGEST: torch.tensor(list(digest.encode()), dtype=torch.uint8)}))
        return True

    def _applies(self, layer: int) -> bool:
        """Not where the reference's weights depend on the model, nor on a card, which outruns the disk."""
        pair = self.pair
        if not cache.size_limit() or pair.self_referenced or self.meta_model.device.type != "cpu":
            return False
        return not pair.equivalent.recognised(pair.original.catalog.layers.get(layer, ()))

    def _key_of(self, layer: int, inputs: Sequence[Tensor]) -> str:
        reference = self.pair.original.checkpoint
        # Some pairs of flipped signs leave a digest as it was, so it is not trusted alone.
        stamps = [stamp(str(path)) for path in reference.stamps]
        files = reference.commit, stamps, reference.config, reference.side_config
        # These decide the order of sums, and a second run must give the figures of a first.
        cpu = torch.backends.cpu.get_cpu_capability(), HAS_BF16, torch.get_num_threads(), torch.backends.mkldnn.enabled
        libraries = torch.__version__, transformers.__version__
        facts = layer, files, self.meta_model.config.to_dict(), cpu, libraries
        given = save({str(at): tensor.contiguous() for at, tensor in enumerate(inputs)})
        return cache.key_of("reference", json.dumps(facts, default=repr), given)
