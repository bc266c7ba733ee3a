"""Where a trace comes from: a live engine, one that is started for it, or a folder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from workbench.checkpoint.model import Checkpoint
from workbench.engines import ENGINES, read_choice, read_launch
from workbench.engines.tracing.files import is_saved_trace, read_trace
from workbench.engines.tracing.trace import LiveEngine, Request, Trace
from workbench.errors import WorkbenchError
from workbench.inputs.prompts import read_prompts
from workbench.inputs.tokenizer import Tokenizer
from workbench.inputs.tokens import Tokens, tokenize
from workbench.options import Options
from workbench.progress import Progress

MAX_TOKENS = 32_768  # a layer's tensors are held whole, several times over
_BUILTIN_TOKENS = 64


def live_engine(live: object) -> LiveEngine:
    for engine in ENGINES.values():
        if found := engine.live_engine(live):
            return found
    raise WorkbenchError(f"`trace` takes a live engine or a transformers model, and not a {type(live).__name__}.")


def started_engine(line: str, checkpoint: Checkpoint, options: Options) -> Callable[[Request], Trace]:
    first, *others = options.engine_choices
    engine = read_launch(line, [read_choice(first)[0]])[0]
    chosen, version = read_choice(first, engine)
    if others or chosen is not engine:
        raise WorkbenchError(f"--launch starts {engine.package.title}. Give --engine once, with a release of that.")
    return engine.started(line, checkpoint, version)


def read_dump(folder: Path, checkpoint: Checkpoint, line: str | None, progress: Progress) -> Trace:
    if not folder.is_dir():
        raise WorkbenchError(f"--dump {folder}: no such folder.")
    if is_saved_trace(folder):
        if line:
            raise WorkbenchError(f"{folder} is from --save and says how its engine was started, so leave out --launch.")
        return read_trace(folder)
    for engine in ENGINES.values():
        if trace := engine.read_dump(folder, checkpoint, line, progress):
            if trace.count > MAX_TOKENS:
                raise WorkbenchError(f"A trace takes at most {MAX_TOKENS:,} tokens, and {folder} has {trace.count:,}.")
            return trace
    raise WorkbenchError(f"{folder} holds neither a trace from `--save` nor an engine's dump.")


@dataclass(frozen=True)
class Prompts:
    """The user's, and after them some built-in ones if a reproducer must do without the user's."""

    parts: list[Tokens]

    @staticmethod
    def of(checkpoint: Checkpoint, options: Options, add_builtin: bool) -> "Prompts":
        if options.tokens > MAX_TOKENS:
            raise WorkbenchError(f"A trace takes at most {MAX_TOKENS:,} tokens, and --tokens is {options.tokens:,}.")
        model = Tokenizer.find(checkpoint), checkpoint.size("vocab_size"), checkpoint.size("max_position_embeddings")
        parts = [tokenize(read_prompts(options.prompts), options.tokens, *model)]
        if add_builtin and options.prompts is not None:
            parts.append(tokenize(read_prompts(None), _BUILTIN_TOKENS, *model))
        return Prompts(
            [replace(part, builtin=part.builtin or options.prompts is None or at > 0) for at, part in enumerate(parts)]
        )

    @property
    def notes(self) -> list[str]:
        """It is no news that the built-in prompts are cut to `--tokens`."""
        first = self.parts[0]
        return [] if first.builtin and first.tokenizer else list(first.notes)

    def recorded(self, record: Callable[[Request], Trace], request: Request) -> Trace:
        trace = record(request._replace(prompts=[ids for part in self.parts for ids in part.sequences]))
        builtin = (part.builtin for part in self.parts for _ in part.sequences)
        return replace(
            trace, sequences=[replace(one, builtin=own) for one, own in zip(trace.sequences, builtin, strict=True)]
        )
