"""vLLM undoes the rotations of `transform_config` only in its plain linear layers, with no bias, on one card."""

from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import OBSERVED, Advice, EngineModule, LoadReport, Refusal
from workbench.engines.vllm.families import Family, family_of
from workbench.formats.unquantized import PLAIN
from workbench.intent.transforms import matrix_suffixes, online_rotations

_ONE_CARD = "Online transforms with tensor parallelism is not supported"
_MATRIX = EngineModule(PLAIN.format, reason="it is a rotation's matrix")
_NO_BIAS = Advice("Its source shows that a rotated linear layer with a bias stops at the first request.")


def with_rotations(checkpoint: Checkpoint, report: LoadReport, deployment: Deployment) -> LoadReport:
    suffixes = matrix_suffixes(checkpoint)
    if not suffixes or not report.knows_architecture:
        return report
    rotations, family = online_rotations(checkpoint), family_of(checkpoint) or Family()
    matrices = {name: _MATRIX for name in checkpoint.modules if name.endswith(suffixes)}

    def is_undone(module: Module) -> bool:
        built, role = report.built[module.name], module.place.role
        if built.basis == OBSERVED and built.method:
            return "Transform" in built.method
        return family.quantizes_router if role == "router" else role not in ("expert", "head", "embedding")

    served = (module for module in checkpoint.modules.values() if report.built[module.name].served)
    served = (module for module in served if module.name not in matrices)
    rotated = [module for module in served if any(rotation.applies_to(module) for rotation in rotations)]
    undone, refusals = list(filter(is_undone, rotated)), list(report.refusals)
    if undone and deployment.tp > 1 and not any(_ONE_CARD in refusal.message for refusal in refusals):
        refusals.append(Refusal(_ONE_CARD, tuple(module.weight for module in undone), of_deployment=True))
    if biases := [name for module in undone if (name := f"{module.name}.bias") in checkpoint.tensors]:
        refusals.append(Refusal("assert bias is None", tuple(biases), _NO_BIAS))
    unrotated = frozenset(module.name for module in rotated if not is_undone(module))
    return replace(report, built={**report.built, **matrices}, refusals=tuple(refusals), unrotated=unrotated)
