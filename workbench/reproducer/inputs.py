"""What went into a wrong step, for some of its tokens, and the functions of `plain` that may compute it.

Letters: T the kept tokens, C the tokens of their context.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.parsing import Json
from workbench.engines.tracing.trace import Trace
from workbench.engines.worker.recorder import KEY, LAYER_INPUT, NORM_OUTPUT, POSITIONAL_KEY, QUERY
from workbench.intent.weights import Weights
from workbench.measure.trace.naming import Names
from workbench.measure.trace.steps import Step
from workbench.reproducer import plain
from workbench.runners.emulation import points
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.traced import tensor_name

Tensors = dict[str, Tensor]
_ATTENDED = "attention.o_proj.input"


class Recipe(NamedTuple):
    function: Callable[[Tensors, Json], Tensor]
    settings: Json


class Model(NamedTuple):
    trace: Trace
    weights: Weights
    meta_model: MetaModel
    names: Names


def needs_context(step: Step) -> bool:
    return step.point.tensor == _ATTENDED


@dataclass
class Inputs:
    model: Model
    step: Step
    tokens: Tensor  # [T], their numbers among the trace's
    tensors: Tensors = field(default_factory=dict)
    stored_as: dict[str, str] = field(default_factory=dict)  # the checkpoint's name for each weight
    emulated: list[str] = field(default_factory=list)  # those of `tensors` that the trace does not have
    recipes: list[Recipe] = field(default_factory=list)  # none is known to be right until it is tried

    def gather(self, with_context: bool) -> None:
        step = self.step
        if step.point.step != points.EXPERTS:
            self._keep_weights(self.model.names.keys(step.layer, step.point.module, step.point.step))
        by_step = {
            points.NORM: self._norm,
            points.PROJECTION: self._projection,
            points.ROUTER: self._router,
            points.HEAD: self._head,
            points.ROPE: self._rope,
            points.ROUTING: self._routing,
            points.EXPERTS: self._experts,
            points.ACTIVATION: self._activation,
        }
        if needs_context(step) and with_context:
            self.recipes += self._attention()
        elif step.point.step in by_step:
            self.recipes += by_step[step.point.step]()

    def _keep_weights(self, keys: Iterable[Key]) -> None:
        weights = self.model.weights
        for key in keys:
            name = f"module.{key.part.rpartition('.')[2]}"
            if key.expert is not None:
                name = f"experts.{key.expert}.{key.part}.weight"
            elif self.step.point.step == points.EMBEDDING:
                continue  # its rows would say which tokens these are
            elif key.part.endswith("correction_bias"):
                name = "e_score_correction_bias"
            name = key.part if name in self.tensors else name
            weight = weights.stored(key)
            self.tensors[name], self.stored_as[name] = weight.data, weights.slots[key].label
            if weight.scale is not None:
                self.tensors |= {f"{name}_scale": weight.scale, f"{name}_block": torch.tensor(weight.block)}
            if (scale := weights.input_scale(key)) is not None:
                self.tensors[f"{name.rpartition('.')[0]}.input_scale"] = scale

    def _keep(self, name: str, *sources: str, tokens: Tensor | None = None) -> bool:
        """The first of these that the layer has: the engine's own where it was recorded."""
        replay, runs, tokens = self.step.replay, self.step.runs, self.tokens if tokens is None else tokens
        recorded = replay.traced.copies if replay else self.model.trace.read(None)
        for source in map(tensor_name, sources):
            if source in recorded:
                self.tensors[name] = recorded[source][0][tokens.to(recorded[source][0].device)]
                return True
            if runs and all(source in run.ours for run in runs):
                self.tensors[name] = torch.cat([run.ours[source] for run in runs])[tokens]
                self.emulated.append(name)
                return True
        return False

    def _setting(self, *names: str, default: Any) -> Any:
        values = (getattr(self.model.meta_model.config, name, None) for name in names)
        return next((value for value in values if value is not None), default)

    def _module(self) -> Any:
        return self.step.replay and self.step.replay.layer.module.get_submodule(self.step.point.module)

    def _routed(self, column: int) -> Tensor:
        return torch.cat([run.routing[column] for run in self.step.runs])[self.tokens]

    def _places(self) -> tuple[Tensor, Tensor]:
        """The sequence and the position of each of the trace's tokens."""
        sequences = self.model.trace.sequences
        places = [(number, at) for number, one in enumerate(sequences) for at in range(len(one.ids))]
        return torch.tensor(places, device=self.tokens.device).unbind(1)  # type: ignore[return-value]

    def _norm(self) -> Iterator[Recipe]:
        if self._keep("input", f"{self.step.point.module}.input" if self.step.replay else LAYER_INPUT):
            module, usual = self._module(), self._setting("rms_norm_eps", "norm_eps", "layer_norm_epsilon", default=0)
            eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None) or usual
            offset = int(self.model.weights.checkpoint.has_zero_centred_norms)
            yield from (Recipe(plain.rms_norm, {"eps": eps, "weight_offset": one}) for one in (offset, 1 - offset))

    def _projection(self) -> Iterator[Recipe]:
        if self._keep("input", f"{self.step.point.module}.input"):
            yield Recipe(plain.projection, {})

    def _router(self) -> Iterator[Recipe]:
        if all(run.routing for run in self.step.runs):
            self.tensors["input"] = self._routed(0)
            yield Recipe(plain.projection, {})

    def _head(self) -> Iterator[Recipe]:
        if self._keep("input", NORM_OUTPUT):
            scaling = self._setting("logits_scaling", default=1)
            yield Recipe(plain.head, {"vocab_size": self.model.meta_model.vocabulary, "logits_scaling": scaling})

    def _activation(self) -> Iterator[Recipe]:
        parent = self.step.point.module
        if self._keep("gate", f"{parent}.gate_up_proj.output", f"{parent}.input_linear.output"):
            self.tensors["gate"], self.tensors["up"] = self.tensors["gate"].tensor_split(2, 1)
            yield Recipe(plain.silu_and_mul, {})
        elif self._keep("up", f"{parent}.up_proj.output") and self._keep("gate", f"{parent}.gate_proj.output"):
            yield Recipe(plain.silu_and_mul, {})

    def _experts(self) -> Iterator[Recipe]:
        step = self.step
        self.tensors |= {name: self._routed(at) for at, name in enumerate(("input", "topk_ids", "topk_weights"))}
        chosen = self.tensors["topk_ids"].unique().tolist()
        self._keep_weights(self.model.names.keys(step.layer, step.point.module, step.point.step, chosen))
        for projection, biases in step.replay.layer.function.biases.items() if step.replay else ():
            self.tensors |= {f"experts.{expert}.{projection}.bias": biases[expert] for expert in chosen}
        yield Recipe(plain.experts, {})

    def _routing(self) -> Iterator[Recipe]:
        if not self._keep("router_logits", f"{self.step.point.module}.output"):
            return
        settings = {
            "top_k": self._routed(1).shape[1],
            "renormalize": bool(self._setting("norm_topk_prob", default=True)),
            "routed_scaling_factor": self._setting("routed_scaling_factor", default=1),
        }
        if "e_score_correction_bias" in self.tensors:
            groups = {name: self._setting(name, default=1) for name in ("n_group", "topk_group")}
            yield Recipe(plain.grouped_routing, settings | groups)
        else:
            yield from (Recipe(plain.routing, settings | {"scoring_func": one}) for one in ("softmax", "sigmoid"))

    def _rope(self) -> Iterator[Recipe]:
        made, rotary, module = self.step.point.tensor, self.model.meta_model.rotary, self._module()
        sources = {QUERY: ("q_norm", "q_b_proj", "q_proj"), KEY: ("k_norm", "k_proj")}.get(
            made, ("kv_a_proj_with_mqa",)
        )
        inv_freq, latent = getattr(rotary, "inv_freq", None), getattr(module, "qk_rope_head_dim", 0)
        if not self._keep("input", *(f"attention.{source}.output" for source in sources)) or inv_freq is None:
            return
        self.tensors |= {"positions": self._places()[1][self.tokens], "inv_freq": inv_freq.float()}
        start = getattr(module, "qk_nope_head_dim", 0) if made == QUERY else 0
        if made == POSITIONAL_KEY:
            self.tensors["input"] = self.tensors["input"][:, -latent:]
        settings = {
            "head_dim": start + latent if latent else getattr(module, "head_dim", 0),
            "rotary_start": start,
            "attention_factor": getattr(rotary, "attention_scaling", 1),
            "rope_parameters": self._setting("rope_parameters", default={}),  # what `inv_freq` was made from
        }
        for given, gives in product((True, False), repeat=2):
            yield Recipe(plain.rope, settings | {"neox_input": given, "neox_output": gives})

    def _attention(self) -> Iterator[Recipe]:
        module, (sequence, position) = self._module(), self._places()
        back = position[self.tokens, None] - position  # [T, all tokens]
        seen = (sequence[self.tokens, None] == sequence) & (back >= 0)
        window = getattr(module, "sliding_window", None)
        seen &= back < window if isinstance(window, int) else True
        context = seen.any(0).nonzero().flatten()  # [C]
        self.tensors["mask"] = seen[:, context]
        if cache := self.model.weights.kv_cache(self.step.layer or 0):
            self.tensors |= {f"{kind}_scale": scale for kind, scale in (cache.scales or {}).items()}
        found = self._keep("query", QUERY) and self._keep("key", KEY, tokens=context)
        if not found or not self._keep(
            "value", "attention.v_proj.output", "attention.kv_b_proj.output", tokens=context
        ):
            return
        heads = self._setting("num_attention_heads", default=1)
        kv_heads = heads * self.tensors["key"].shape[1] // self.tensors["query"].shape[1]
        if hasattr(module, "kv_b_proj"):  # each head's values follow its keys
            self.tensors["value"] = (
                self.tensors["value"].unflatten(1, (heads, -1))[..., -module.v_head_dim :].flatten(1)
            )
        if scale := getattr(module, "scaling", None):
            yield Recipe(plain.attention, {"num_heads": heads, "num_kv_heads": kv_heads, "scale": scale})
