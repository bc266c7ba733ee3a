"""A status is earned: a command names the checks that its claim needs, and `sound` takes a pass in each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from workbench.diagnosis.finding import Finding, counted

LOADING, VALUES, CONFIG, TOKENIZER, WEIGHTS = "loading", "values", "config", "tokenizer", "weights"
ACTIVATIONS, OUTPUTS, ENGINE, SENDER, FIXES, FILES = "activations", "outputs", "engine", "sender", "fixes", "files"
KL_LIMIT, DEPLOYMENTS, TASKS = "kl-limit", "deployments", "tasks"
CODES = "codes"
ROLLOUTS, TRAINER, GAP = "rollouts", "trainer", "gap"
PASSED, FAILED, NOT_RUN, NOT_ASKED = "passed", "failed", "not-run", "not-asked"
WRONG_REFERENCE = "wrong-reference"  # a finding's code

_SUBJECTS = {
    LOADING: "what the engine builds and loads",
    VALUES: "the stored values, for NaN weights and bad scales",
    CONFIG: "the config against the reference's",
    TOKENIZER: "the vocabulary and chat template against the reference's",
    WEIGHTS: "the weights against the BF16 original",
    ACTIVATIONS: "the range of the activations",
    OUTPUTS: "layer outputs and KL",
    ENGINE: "kernels, CUDA graphs and weight updates in a running engine",
    SENDER: "what the sender sends",
    CODES: "the trainer's own codes against the rollout's",
    FIXES: "the fixes' effect on the output",
    FILES: "the files beside the weights",
    KL_LIMIT: "KL against its limit",
    DEPLOYMENTS: "where the model starts",
    TASKS: "accuracy on the tasks",
    ROLLOUTS: "the rollouts' log-probabilities",
    TRAINER: "the trainer's log-probabilities",
    GAP: "what the gap is made of",
}
# Readers take these for granted, so a claim that leaves one out says so.
_HOW_TO_ASK = {
    VALUES: "not asked for (`audit --values`)",
    WEIGHTS: "not asked for (`compare --reference`)",
    ENGINE: "they leave no trace in a checkpoint (`compare --server URL`, `workbench.verify`)",
}
# Findings that are no error and yet leave a question open: what is open, and why.
_OPEN_QUESTIONS = {
    "not-checked": ("{modules} stored as {stored}", "that format is not supported"),
    "stands-out": ("the scales of {modules}", "they stand out, and only `--reference` can decide it"),
    WRONG_REFERENCE: ("the weights", "the reference is not the model that they were made from"),
    "kl-out-of-range": ("the cause of the high KL", "no known fault explains it"),
}
_WHY_BY_CAUSE = {
    (WRONG_REFERENCE, "swapped"): "the reference is quantized and the model is not, so the two seem to be swapped",
    (WRONG_REFERENCE, "not-finite"): "the reference has NaN or infinite weights",
}


@dataclass(frozen=True)
class Check:
    name: str  # one of the constants above. Several checks may share it, each for a part of its subject
    outcome: str
    what: str  # a sentence if it ran, and otherwise a phrase in lower case
    why: str = ""  # it did not run
    findings: Sequence[Finding] = field(default=(), repr=False, compare=False)  # saved as the result's, not here


def ran(name: str, what: str, findings: Iterable[Finding] = ()) -> Check:
    found = list(findings)
    return Check(name, FAILED if any(one.severity == "error" for one in found) else PASSED, what, findings=found)


def not_run(name: str, why: str, what: str = "") -> Check:
    """The claim needs it, so the run is undecided."""
    return Check(name, NOT_RUN, what or _SUBJECTS[name], why)


def not_asked(name: str, why: str, what: str = "") -> Check:
    """It is outside the claim."""
    return Check(name, NOT_ASKED, what or _SUBJECTS[name], why)


@dataclass(frozen=True)
class Gap:
    """A check that did not run, as results show it."""

    what: str
    why: str
    attempted: bool = False

    def __str__(self) -> str:
        return f"{self.what[:1].upper()}{self.what[1:]}: {self.why}." if self.why else self.what


@dataclass(frozen=True)
class Coverage:
    checked: list[str] = field(default_factory=list)  # this and the next are `checks`, in two parts
    unchecked: list[Gap] = field(default_factory=list)  # the attempted ones first
    scope: str = ""  # `checked` in a few words; empty in results saved by release 1
    needs: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    @property
    def open_gaps(self) -> list[Gap]:
        return [gap for gap in self.unchecked if gap.attempted]

    @property
    def status(self) -> str:
        outcomes = {check.outcome for check in self.checks}
        return "broken" if FAILED in outcomes else "sound" if outcomes - {NOT_ASKED} == {PASSED} else "undecided"

    def extended(self, checks: Sequence[Check], needs: Iterable[str], scope: str) -> "Coverage":
        """A check that is needed and that nobody ran or excused counts as not run."""
        needs = list(dict.fromkeys([*self.needs, *needs]))
        questions = (question for check in checks for question in open_questions(check.name, check.findings))
        made = [check for check in dict.fromkeys((*self.checks, *checks, *questions)) if check not in _STAND_INS]
        made += _stand_ins(needs, made)
        left = sorted((check for check in made if check.why), key=lambda check: check.outcome == NOT_ASKED)
        unchecked = [Gap(check.what, check.why, check.outcome == NOT_RUN) for check in left]
        return Coverage([check.what for check in made if not check.why], unchecked, scope or self.scope, needs, made)


def _stand_ins(needs: Iterable[str], checks: Sequence[Check]) -> list[Check]:
    answered = {check.name for check in checks if check.outcome != NOT_ASKED}
    absent = [not_run(name, "that check has not run") for name in needs if name not in answered]
    named = {check.name for check in (*checks, *absent)}
    return absent + [not_asked(name, how) for name, how in _HOW_TO_ASK.items() if name not in named]


_STAND_INS = {*_stand_ins(_SUBJECTS, ()), *_stand_ins((), ())}


def open_questions(name: str, findings: Iterable[Finding]) -> Iterator[Check]:
    for found in findings:
        if found.code in _OPEN_QUESTIONS:
            what, why = _OPEN_QUESTIONS[found.code]
            why = _WHY_BY_CAUSE.get((found.code, found.details.get("cause", "")), why)
            facts = {
                "modules": counted(len(found.modules), "module"),
                "stored": found.details.get("stored", "another format"),
            }
            yield not_run(name, why, what.format_map(facts))
