"""What a terminal shows first, what a format costs, and the card."""

import re
import shlex
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from typer.testing import CliRunner

import workbench
from tests import needs
from tests.faults import FAULTS
from tests.hub import COMMIT, point_at, serving
from tests.models import edited
from workbench.cli import app
from workbench.diagnosis.finding import claim, finding
from workbench.result import EngineInfo
from workbench.views import terminal
from workbench.views.outline import Outline
from workbench.views.templating import fragment

QUICK = {"engine": "rules", "tokens": 64}
STORED = sorted((needs.ROOT / "tests/stored").glob("[23]/results/*.json"))


@pytest.fixture
def shown(capsys, monkeypatch):
    """The lines on a terminal of 80 columns, and the same as one run of words."""
    monkeypatch.setenv("COLUMNS", "80")

    def show(result, **options):
        terminal.show_result(result, **options)
        out = capsys.readouterr().out
        assert out.startswith(f"{result.status}: ") and out.splitlines()[-1] == result.verdict
        folded = [line[at : at + 80] for line in out.splitlines() for at in range(0, len(line) or 1, 80)]
        return folded, " ".join(out.split())

    return show


@pytest.fixture(scope="module")
def healthy(demo_fp8, demo_bf16):
    return workbench.compare(demo_fp8, demo_bf16, **QUICK)


@pytest.fixture(scope="module")
def alone(demo_fp8):
    return workbench.compare(demo_fp8, **QUICK)


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def test_a_sound_run_gives_the_answer_and_all_that_qualifies_it_in_20_lines(healthy, shown):
    lines, text = shown(healthy)
    assert len(lines) <= 20 and lines[1].startswith(f"KL {healthy.output.kl:.3g} ± ")
    qualifiers = "covered 1 of 29 prompts", "predicted by the built-in rules", "H100 (assumed", "a second time"
    assert all(words in text for words in (*qualifiers, "arithmetic emulated", "Next: "))
    assert all(gap.what in text for gap in healthy.coverage.unchecked) and "worst expert" not in text
    _, everything = shown(healthy, verbose=True)
    assert all(words in everything for words in ("worst expert", *healthy.checked, *healthy.not_checked))


def test_so_does_every_other_command(demo_fp8, demo_bf16, mended, alone, shown, tmp_path):
    results = [
        mended,
        alone,
        workbench.audit(demo_fp8, engine="rules"),
        workbench.quantize(demo_bf16, tmp_path / "int4", scheme="int4"),
        workbench.diff(demo_fp8, tmp_path / "int4", **QUICK),
        workbench.sync(demo_fp8, demo_bf16, **QUICK),
        workbench.compare(demo_fp8, demo_bf16, sample="20%", engine="rules"),
        *(one for one in map(workbench.load_result, STORED) if one.ok and one.command not in ("matrix", "plan")),
    ]
    assert {one.command for one in results} == {"fix", "compare", "audit", "quantize", "diff", "sync", "record"}
    for result in results:
        lines, text = shown(replace(result, model="my-fp8", out=result.out and "out"))
        assert result.ok and len(lines) <= 20 and "Next: " in text, "\n".join(lines)
        assert all(gap.what in text for gap in result.coverage.unchecked)
        assert all(note.split(". ")[0] in text for note in result.notes)


def test_what_does_not_fit_shrinks_and_never_vanishes(healthy, shown):
    warnings = [finding(f"risk-{n}", "warning", [], claim(f"Risk {n} is there"), "More words. " * 9) for n in range(3)]
    notes = ["`a. b` was dropped. " + "Here is why. " * 30, "Short. Both stay."]
    crowded = replace(healthy, model="my-fp8", findings=warnings, notes=notes)
    lines, text = shown(crowded, followed_by=["Wrote a", "Wrote b"])
    assert len(lines) <= 18 and "Here is why" not in text
    assert all(words in text for words in ("3 warnings: Risk 0", "Risk 2", "`a. b` was dropped. Short. Both stay."))
    many = [f"Note {number} qualifies the verdict, at some length." for number in range(40)]
    _, text = shown(replace(crowded, notes=many))
    assert all(note in text for note in many) and "risk-0, risk-1, risk-2" in text


@pytest.mark.parametrize(("command", "heading"), [("matrix", "GiB a card"), ("plan", "added size")])
def test_a_table_that_is_the_answer_stays(shown, command, heading):
    _, text = shown(workbench.load_result(needs.ROOT / f"tests/stored/2/results/{command}.json"))
    assert heading in text and "position in the prompt" not in text


def test_a_broken_run_leads_with_its_errors_and_gives_a_command_that_mends_them(broken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = invoke("audit", broken, "--engine", "rules", "--gpu", "b200")
    body = done.stdout.partition(str(broken))[2].strip()
    assert done.exit_code == 1 and body.startswith("error unquantized-in-fp8-module") and "Fix: merge" in body
    (line,) = re.findall(r"(?m)^  fp8-workbench (.*)", done.stdout)
    assert "--gpu b200" in line and invoke(*shlex.split(line), "--no-values").exit_code == 0
    assert workbench.audit("fixed", engine="rules", gpu="b200").ok
    assert "config says" in invoke("audit", "fixed", "--engine", "rules", "--verbose").stdout


def test_fix_is_not_offered_where_no_edit_helps(demo_fp8, shown):
    result = workbench.audit(demo_fp8, engine="rules", tp=2)
    assert [found.code for found in result.errors] == ["block-vs-tp"] and "workbench fix" not in shown(result)[1]


def test_an_undecided_run_leads_with_what_is_open(demo_fp8, shown):
    lines, text = shown(replace(workbench.compare(demo_fp8, demo_fp8, **QUICK), model="my-fp8"))
    assert lines[1].startswith("Open: The weights") and "the same folder" in text and "--no-strict" in text
    assert "What FP8 costs is not known" in text and "correct FP8" not in text


def test_every_view_says_what_a_correct_quantization_gives_and_costs(healthy, demo_fp8, demo_bf16, shown, tmp_path):
    wrong = edited(demo_fp8, tmp_path / "wrong", FAULTS["gate_and_up_swapped"].plant)
    faulty, sound = workbench.compare(wrong, demo_bf16, **QUICK), healthy.output
    control = faulty.output.perplexity_change_expected
    assert control == sound.perplexity_change != faulty.output.perplexity_change
    assert control.value == pytest.approx(sound.perplexity / sound.reference_perplexity - 1, abs=2e-3)
    said = f"A correct FP8 quantization gives KL {sound.kl:.3g} ± {sound.kl_standard_error:.2g}. The format costs "
    said += f"{control.value:+.2%} (95% interval {control.low:+.2%} to {control.high:+.2%}) in perplexity."
    pages = faulty.to_html(), faulty._repr_html_(), fragment("verdict", faulty, "")
    banners = [BeautifulSoup(page, "html.parser").select_one(".verdict").get_text() for page in pages]
    for text in (shown(faulty)[1], shown(faulty, verbose=True)[1], faulty.to_markdown(), faulty.to_card(), *banners):
        assert said in text
    assert (
        f"These weights are a correct FP8 quantization, which gives KL {sound.kl:.3g} ± "
        in Outline(healthy).format_cost
    )


def test_a_cost_is_not_claimed_without_a_correct_run(healthy, alone):
    assert Outline(alone).format_cost == "What FP8 costs is not known without a reference."
    recorded = Outline(replace(healthy, against="a recording")).format_cost
    assert "recording's estimate" in recorded and "This model costs" in recorded and "format costs" not in recorded
    assert Outline(replace(healthy, identical=False)).format_cost == ""
    for code in ("kernel-mismatch", "kl-out-of-range"):
        doubted = replace(healthy, findings=[finding(code, "error", [], claim("It is wrong"))])
        assert Outline(doubted).format_cost == "What a correct FP8 quantization gives was not measured."


def card_command(card):
    return shlex.split(re.search(r"```sh\n(.*?)```", card, re.DOTALL)[1])[1:]


def test_a_reader_repeats_a_card_from_its_own_command(demo_fp8, demo_bf16, tmp_path, monkeypatch):
    (prompts := tmp_path / "mine.txt").write_text("QxQx is what I asked, in a good many more words than that.\n" * 3)
    given = demo_fp8, "--reference", demo_bf16, "--prompts", prompts, "--tokens", 48, "--engine", "rules"
    assert invoke("compare", *given, "--card", tmp_path / "first.md").exit_code == 0
    card = (tmp_path / "first.md").read_text()
    said = f"| Reference | `{demo_bf16.name}` |", "supplied by the publisher", "95% interval", "--gpu h100", "torch 2."
    assert all(words in card for words in said) and "QxQx" not in card and "/" not in card
    monkeypatch.chdir(tmp_path)
    for folder in (demo_fp8, demo_bf16):
        (tmp_path / folder.name).symlink_to(folder)
    assert invoke(*card_command(card), "--card", "again.md").exit_code == 0
    assert (tmp_path / "again.md").read_text() == card


def test_a_card_names_a_hub_model_at_its_commit(demo_fp8, tmp_path, monkeypatch):
    with serving(demo_fp8) as hub:
        point_at(hub, monkeypatch, tmp_path)
        words = card_command(workbench.audit("org/model@v2", engine="rules").to_card())
        assert words[1] == f"org/model@{COMMIT}" and invoke(*words).exit_code == 0


def test_a_card_pins_the_engine_and_keeps_what_is_private(healthy):
    line = "fp8-workbench compare /a/x/final --reference a/y/final/ --server http://inside:1 --engine /a/python"
    engine, output = EngineInfo("vllm", "0.35.0", "observed"), replace(healthy.output, builtin_prompts=False)
    result = replace(healthy, model="/a/x/final", reference="a/y/final/", reproduce=line, engine=engine, output=output)
    assert shlex.join(card_command(result.to_card())) == (
        "compare final --reference reference-final --server URL --prompts PROMPTS --engine 0.35.0 --gpu h100"
    )
    variant = replace(healthy, reproduce="model.compare(tokens=64, tasks=['/a/b/words.yaml'])")
    assert "```python\nmodel.compare(tokens=64, tasks=['words.yaml'])" in variant.to_card()


def test_random_ids_are_named_in_the_terminal_and_on_the_card(demo_fp8, shown, tmp_path):
    (tmp_path / "bare").mkdir()
    for path in (path for path in demo_fp8.iterdir() if not path.name.startswith("tokenizer")):
        (tmp_path / "bare" / path.name).symlink_to(path)
    result = workbench.compare(tmp_path / "bare", tmp_path / "bare", **QUICK)
    assert "random ids" in shown(result)[1] and "64 tokens of seeded random ids" in result.to_card()


@pytest.mark.parametrize("seconds", [29, 100])
def test_off_a_terminal_progress_is_a_plain_line_now_and_then(monkeypatch, capsys, seconds):
    monkeypatch.setattr(terminal, "monotonic", iter(range(seconds + 1)).__next__)
    with terminal.progress_bar() as progress:
        for done in range(1, seconds + 1):
            progress("Comparing layers", done, 100 if done < 90 else 0)
    lines = ["[0:00:30] Comparing layers: 30%", "[0:01:00] Comparing layers: 60%", "[0:01:30] Comparing layers"]
    out, err = capsys.readouterr()
    assert (out, err.splitlines()) == ("", lines[: seconds // 30])
