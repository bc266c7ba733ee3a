"""`record`: saves what a reference predicts, and all else that a later comparison needs of it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from workbench.checkpoint.architecture import architecture_settings
from workbench.checkpoint.digest import Digester, joined
from workbench.checkpoint.folder import GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.diagnosis.coverage import OUTPUTS, VALUES, not_run, ran
from workbench.diagnosis.measured import is_quantized
from workbench.diagnosis.tokenizer import OTHER_VOCABULARIES
from workbench.diagnosis.values import ValueScan
from workbench.engines import choose_engine
from workbench.engines.engine import Engine
from workbench.errors import WorkbenchError
from workbench.fixes.quantizing import quantized
from workbench.fixes.rewriting import rewrite
from workbench.formats import format_of
from workbench.inputs.auto_tokenizer import LOADED_FILES
from workbench.inputs.prompts import read_prompts
from workbench.inputs.tokenizer import OLD_TEMPLATE, TEMPLATE
from workbench.intent.weights import Weights
from workbench.jobs.compare_setup import naming, tokens_for
from workbench.jobs.outputs import check_outputs
from workbench.measure.kl import score
from workbench.options import Options
from workbench.paths import write_file
from workbench.progress import Progress
from workbench.result import Digests, JobResult, new_result, with_checks
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.runner import Emulation, runnable
from workbench.runners.recording import RECORDED_SCHEMES, Recording, sample_vocabulary
from workbench.runners.recording_file import recording_bytes
from workbench.runners.runner import run_layers
from workbench.thresholds import FEWEST_TOKENS


def record_reference(reference: Checkpoint, out: Path, options: Options, progress: Progress) -> JobResult:
    """It also runs the reference quantized, so that a later comparison knows what KL to expect."""
    check_outputs([out], [str(reference.folder)] if reference.folder else [], [], None)
    if out.exists():
        raise WorkbenchError(f"{out} exists. Name a new file.")
    runtime, prompts = make_runtime(options.device, options.memory), read_prompts(options.prompts)
    engine, scan = choose_engine("rules"), ValueScan(reference, progress)
    weights, rounded = Weights.of(reference).dequantized(), dict(_in_each_scheme(reference, engine))

    def checked_digest(layer: int | None) -> str:
        scan.tensors(reference.layer_tensors.get(layer, []))
        for found in (found for found in scan.findings([]) if found.severity == "error"):
            raise WorkbenchError(f"{reference.name} was not recorded. {found.explanation}")
        return digester.of_layer(reference, layer)

    with prefetched(layer_of(None, reference), progress), runtime.computing(), naming(reference):
        meta_model = runnable(weights, runtime)
        tokens = tokens_for(meta_model, prompts, options, runtime, reference, reference)
        own, *others = runners = [
            Emulation.start(one, meta_model, tokens, runtime) for one in (weights, *rounded.values())
        ]
        with Digester().listening(reference) as digester:
            digests = [checked_digest(None)]
            for layer, _ in run_layers(runners, range(len(meta_model)), progress, "Running layers", [reference]):
                digests.append(checked_digest(layer))
        own_scores, *usual = score(logits := own.logits(), [one.logits() for one in others], tokens)
        ids, logprobs, threshold = sample_vocabulary(logits, tokens.count)
    if not logprobs.isfinite().all():
        raise WorkbenchError(f"{reference.name} gives NaN or infinite logits, so nothing was recorded.")
    recording = Recording(
        name=str(out),
        tokens=tokens,
        ids=ids,
        logprobs=logprobs,
        threshold=threshold,
        loss=own_scores.loss.cpu(),
        vocabulary=meta_model.vocabulary,
        digest=joined(digests),
        scheme_kl={name: scores.kl.mean().item() for name, scores in zip(rounded, usual, strict=True)},
        is_quantized=is_quantized(reference),
        reference=_without_tensors(reference),
    )
    write_file(out, saved := recording_bytes(recording), replace=False)
    notes = f"The reference's perplexity is {own_scores.perplexity:.4g}. The file has {len(saved) / 1e6:.1f} MB."
    identity = Digests(tokens.digest, recording.digest, recording.digest)
    result = new_result("record", reference.name, out=str(out), notes=[*tokens.notes, notes], digests=identity)
    checks = [
        ran(VALUES, "The text model's values, for NaN and bad scales.", scan.findings([])),
        ran(OUTPUTS, f"The logits of {tokens.count:,} tokens, for NaN."),
    ]
    if tokens.count < FEWEST_TOKENS:
        checks.append(not_run(OUTPUTS, f"a comparison takes at least {FEWEST_TOKENS} tokens"))
    return with_checks(result, *checks, needs=(VALUES, OUTPUTS), scope="that the reference runs")


def _in_each_scheme(reference: Checkpoint, engine: Engine) -> Iterator[tuple[str, Weights]]:
    if is_quantized(reference):
        weights = Weights.of(reference)
        keys = (key for key, slot in weights.slots.items() if format_of(slot.module).quantized)
        plain = rewrite(weights, {key: partial(weights.stored, key) for key in keys}, quantize=False)
        reference = replace(plain, config=_plain_config(reference), side_config=None)
    for name in RECORDED_SCHEMES:
        with suppress(WorkbenchError):  # no matrix fits this scheme
            rounded = quantized(reference, engine, engine.package.tested, name)
            yield name, engine.loader(rounded, engine.predict(rounded)).weights


def _plain_config(reference: Checkpoint) -> dict[str, object]:
    """With no quantization, and no path of the machine that saved it."""
    named = {"model_type": reference.model_type, "architectures": [reference.architecture]}
    text = architecture_settings(reference) | {"model_type": reference.text_config.get("model_type")}
    if reference.text_config is reference.config:
        return text | named
    return named | {"text_config": text, "eos_token_id": reference.config.get("eos_token_id")}


def _without_tensors(reference: Checkpoint) -> Checkpoint:
    names = [GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, OLD_TEMPLATE]
    names += LOADED_FILES if reference.read_file(TOKENIZER) else OTHER_VOCABULARIES
    return Checkpoint(reference.name, _plain_config(reference), {}, files={n: reference.read_file(n) for n in names})
