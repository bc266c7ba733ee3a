"""Opening, auditing and comparing, as the command line, Python and the dashboard all do it.

What needs torch is imported when it is used, so a header audit never loads it.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import Access, free_disk
from workbench.checkpoint.sources import Source, open_checkpoint
from workbench.diagnosis.finding import OnFinding, ignore_finding
from workbench.engines.server import Server
from workbench.errors import WorkbenchError
from workbench.jobs.audit import Audit, audit_checkpoint
from workbench.options import Options
from workbench.progress import Progress, silent
from workbench.result import JobResult

if TYPE_CHECKING:
    from workbench.jobs.compare import Compared
    from workbench.measure.layer_cache import LayerCache
    from workbench.runners.recording import Recording


@dataclass
class Job:
    """One run: what was asked for, whom to tell how it goes, and what it opened."""

    options: Options
    progress: Progress = silent
    on_finding: OnFinding = ignore_finding
    reproduce: str = ""  # in place of the line that the arguments give
    _opened: list[Checkpoint] = field(default_factory=list, init=False)

    @property
    def bytes_read(self) -> int:
        return sum(checkpoint.traffic.bytes for checkpoint in self._opened)

    @property
    def commits(self) -> dict[str, str]:
        return {checkpoint.name: checkpoint.commit for checkpoint in self._opened if checkpoint.commit}

    def open(self, source: Source, *, values: bool = True, access: Access = "keep") -> Checkpoint:
        if self.options.reads_part and access != "download":
            access = "part"
        checkpoint = open_checkpoint(source, values=values, access=access)
        if checkpoint is not source:
            self._opened.append(checkpoint)
        return checkpoint

    def close(self) -> None:
        free_disk(*self._opened)

    def open_reference(self, source: Source, model: Checkpoint, *, access: Access = "keep") -> Checkpoint | Recording:
        from workbench.inputs.tokenizer import Tokenizer
        from workbench.runners.recording_file import is_recording, read_recording

        if not isinstance(source, str | os.PathLike) or not is_recording(path := Path(os.path.expanduser(source))):  # noqa: PTH111
            return self.open(source, access=access)
        if self.options.prompts is not None or self.options.reads_part:
            raise WorkbenchError(f"{path} is a recording, so it takes no --prompts, --sample or --layers.")
        return read_recording(path, Tokenizer.find(model))

    def audit(self, model: Checkpoint, values: bool = False) -> JobResult:
        if self.options.sample is not None:
            return self.sample("audit", model)
        return audit_checkpoint(model, self.options, values, self.progress, self.on_finding)

    def sample(self, command: str, model: Checkpoint, reference: Checkpoint | None = None) -> JobResult:
        from workbench.jobs.sample import sample_checkpoint

        audit = Audit.of(model, self.options, self.progress)
        return sample_checkpoint(command, audit, reference, self.options, self.progress)

    def compare(
        self,
        model: Checkpoint,
        reference: Checkpoint | Recording | None,
        server: Server | None = None,
        layer_cache: LayerCache | None = None,
    ) -> Compared:
        from workbench.jobs.compare import compare_checkpoint
        from workbench.jobs.server import check_server

        audit = Audit.of(model, self.options, self.progress)
        compared = compare_checkpoint(audit, reference, self.options, self.progress, layer_cache, self.on_finding)
        if server is None:
            return compared
        return replace(compared, result=check_server(server, audit.table, compared, self.options, self.progress))
