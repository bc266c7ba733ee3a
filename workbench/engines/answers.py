"""A probe's answers, kept for the rest of the job and on disk.

The key is the question and how the process was started. An answer also names the files that the process read, and
holds only while none of them has changed.
"""

import json
import platform
import re
from contextlib import suppress

from workbench import cache
from workbench.checkpoint.parsing import Json
from workbench.engines.process import EngineProcess
from workbench.engines.worker.dependencies import unchanged
from workbench.progress import Progress

REMEMBERED = 4  # a fix is tried, chosen and checked, and asking about a large model takes most of a minute
# These differ from one terminal or command to the next. Any other variable may be read by a library of the engine's.
_OF_THE_SHELL = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|WINDOW(ID)?|STY|GPG_TTY|(SSH|TMUX|XDG_SESSION|I?TERM_SESSION|VSCODE|JPY)(_\w+)?"
)
# A loader can raise these as it raises a refusal, and the next try may go through.
_EXHAUSTED = re.compile(
    rb"MemoryError|bad_alloc|allocate memory|ut of memory|start new thread|Too many open files|No space left"
    rb"|Resource temporarily unavailable|\[Errno \d"
)


class Answers:
    def __init__(self, process: EngineProcess) -> None:
        self._process = process
        self._recent: dict[str, Json] = {}

    def to(self, files: dict[str, bytes], progress: Progress) -> Json:
        """Raises ProbeError if the probe fails."""
        question = cache.key_of(*(part for file in files.items() for part in file))
        answer = self._recent.pop(question, None) or json.loads(cache.recall(self._key(question)) or "{}")
        if not answer or not unchanged(answer["read"]):
            answer = self._process.ask(files, progress)
            if cache.size_limit() and self._will_hold(answer, content := json.dumps(answer).encode()):
                cache.keep(self._key(question), content)
        self._recent = dict([*self._recent.items(), (question, answer)][-REMEMBERED:])
        return answer

    def _key(self, question: str) -> str:
        process = self._process
        variables = sorted(pair for pair in process.variables.items() if not _OF_THE_SHELL.fullmatch(pair[0]))
        started = [platform.node(), str(process.python), process.worker.name, process.job, process.arguments, variables]
        return cache.key_of(json.dumps(started), question)

    def _will_hold(self, answer: Json, content: bytes) -> bool:
        if answer.get("post_load", {}).get("failed") or _EXHAUSTED.search(content):
            return False
        with suppress(OSError):  # a script that starts a Python, such as pyenv's, may start another one the next time
            return self._process.python.samefile(answer["python"])
        return False
