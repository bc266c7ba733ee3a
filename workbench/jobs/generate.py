"""`generate`: greedy decoding from a model as the engine would load it."""

from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.errors import WorkbenchError
from workbench.inputs.prompt_rows import Chat
from workbench.inputs.tokenizer import Tokenizer, stop_tokens
from workbench.inputs.tokens import random_ids
from workbench.intent.weights import Weights
from workbench.jobs.audit import Audit
from workbench.jobs.compare_setup import naming, size_obstacle
from workbench.options import Options
from workbench.progress import Progress
from workbench.result import Generation
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.generation import Decoder
from workbench.runners.emulation.meta_model import why_not_runnable
from workbench.runners.emulation.runner import runnable


def generate_as_loaded(
    checkpoint: Checkpoint, prompt: str, max_tokens: int, raw: bool, options: Options, progress: Progress
) -> Generation:
    audit = Audit.of(checkpoint, options, progress)
    checked, weights = audit.result("audit"), audit.table.loader().weights
    if obstacle := size_obstacle(checkpoint.name, checked.findings):
        raise WorkbenchError(f"{obstacle}. {checked.errors[0].message}")
    made = generate_text(weights, prompt, max_tokens, raw, options, progress)
    emulated = f"{weights.format_name} arithmetic emulated, as loaded by {checked.engine}."
    faults = [] if checked.ok else [f"From the audit: {checked.verdict}"]
    return replace(made, notes=[emulated, *made.notes, *faults])


def generate_text(
    weights: Weights, prompt: str, max_tokens: int, raw: bool, options: Options, progress: Progress, *others: Checkpoint
) -> Generation:
    """`others` may lend a tokenizer."""
    checkpoint, runtime = weights.checkpoint, make_runtime(options.device, options.memory)
    if max_tokens < 1:
        raise WorkbenchError(f"--max-tokens must be at least 1, not {max_tokens}.")
    if obstacle := why_not_runnable(checkpoint):
        raise WorkbenchError(f"{obstacle}.")
    with naming(checkpoint):
        meta_model = runnable(weights, runtime)
    tokenizer, vocabulary = Tokenizer.find(checkpoint, *others), meta_model.config.vocab_size
    if tokenizer is None:
        ids = random_ids(8, vocabulary)[0]
        notes = ["There is no tokenizer.json: seeded ids in, ids out."]
    else:
        chat = tokenizer.chat_template and not raw
        ids, notes = tokenizer.encode(Chat([{"role": "user", "content": prompt}]) if chat else prompt, ask=True), []
    if not ids or max(ids) >= vocabulary:
        raise WorkbenchError("The prompt is empty, or tokenizer.json gives it ids beyond the model's vocabulary.")
    with runtime.computing(), naming(checkpoint):
        decoder = Decoder(weights, meta_model, runtime)
        made = decoder.generate(ids, max_tokens, stop_tokens(checkpoint, tokenizer), progress)
    return Generation(prompt, tokenizer.decode(made) if tokenizer else " ".join(map(str, made)), notes=notes)
