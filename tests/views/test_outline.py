from dataclasses import replace

import pytest
from bs4 import BeautifulSoup

from workbench.diagnosis.finding import about, claim, extended, finding
from workbench.views import outline_tables
from workbench.views.outline import Outline
from workbench.views.outline_tables import Column, Row, Table
from workbench.views.templating import fragment
from workbench.views.terminal import plain, show_result

ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(3)]


@pytest.fixture
def views(capsys, monkeypatch):
    """The text of each view of a result."""
    monkeypatch.setenv("COLUMNS", "120")

    def draw(result):
        show_result(result, verbose=True)
        pages = result.to_html(), result._repr_html_(), fragment("diagnosis", result, False)
        soups = [BeautifulSoup(page, "html.parser") for page in pages]
        for pasted in soups[0].select("pre"):  # the report also holds the Markdown
            pasted.decompose()
        return [capsys.readouterr().out, result.to_markdown(), *(soup.get_text() for soup in soups)]

    return draw


@pytest.mark.parametrize(
    ("opening", "sentence"),
    [
        (about(ROUTERS, "is", "are", "wrong in vLLM 0.35.0"), "3 routers are wrong in vLLM 0.35.0."),
        (about(["a. b: c.gate"], "has", "have", "a NaN", ", so all is lost."), "The router `a. b: c.gate` has a NaN."),
        (claim("vLLM refuses it", ': "No such key."'), "vLLM refuses it."),
        (about(["x" * 200], "is", "are", "wrong"), "1 error: some-code."),
    ],
)
def test_the_headline_is_the_worst_error_in_one_short_sentence(mended, opening, sentence):
    found = finding("some-code", "error", [], opening, "More.", fix="do this.")
    assert Outline(replace(mended.before, findings=[found])).headline == sentence


def test_a_name_that_looks_like_advice_is_not_taken_for_it(mended, views):
    found = finding("some-code", "error", [], about(["a Fix: b"], "is", "are", "wrong"), fix="rename it.")
    terminal, *_ = views(replace(mended.before, findings=[extended(found, "It is refused.")]))
    assert "  The module `a Fix: b` is wrong.\n  Fix: rename it. It is refused.\n" in terminal


def test_a_table_added_to_the_outline_appears_in_every_view(mended, views, monkeypatch):
    table = Table(
        "cards", "Cards", (Column("card", "code"), Column("starts", "status")), [Row(("a|100", "never"), "error")]
    )
    monkeypatch.setattr(outline_tables, "summary_tables", lambda result: [table])
    for text in views(mended):
        assert "starts" in text and "never" in text and "a|100" in text.replace("\\|", "|")


def test_every_view_gives_the_same_verdict_figures_and_fixes(mended, views):
    outline = Outline(mended)
    said = [outline.verdict.rstrip("."), *(measure.value for measure in outline.now.output.measures[:3])]
    for text in views(mended)[:4]:
        assert all(words in text for words in [*said, mended.fixes[0].fix.title, "Not checked"])


def test_a_name_cannot_reorder_or_colour_a_terminals_line():
    assert plain("a\u202eb\x1b[31m").plain == "a\ufffdb\ufffd[31m"
