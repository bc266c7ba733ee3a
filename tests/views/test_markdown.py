from dataclasses import replace

from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from tests.views.hostile import with_markup
from workbench.result import Generation


def rendered(result):
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(result.to_markdown(quote_prompts=True))
    return BeautifulSoup(html, "html.parser")


def test_the_summary_is_short_and_says_what_was_found_and_done(mended):
    page = rendered(mended)
    assert len(mended.to_markdown()) < 4000
    assert mended.verdict in page.h3.get_text() and mended.fixes[0].fix.title in page.get_text()
    assert "unquantized-in-fp8-module" in [code.get_text() for code in page.select("code")]
    assert [row.select("td")[1].get_text() for row in page.table.select("tbody tr")] == [
        "NaN",
        f"{mended.output.kl:.3g}",
    ]
    assert page.pre.get_text().startswith("fp8-workbench fix")


def test_text_stays_text(mended):
    one_kernel = [row for row in mended.modules if row.role == "expert"]  # markup in a role would regroup the rows
    one_kernel = [replace(row, stored="FP8, and so on") for row in one_kernel]  # with markup, still a known format
    plain = replace(mended, modules=one_kernel, generations=[Generation("asked", "said")])
    page = rendered(with_markup(plain, ()))

    def structure(page):
        return [tag.name for tag in page.find_all() if tag.name != "code"]

    assert structure(page) == structure(rendered(plain))
    for code in page.select("code"):
        code.decompose()
    assert "@someone" not in page.get_text() and "#12" not in page.get_text()  # GitHub would notify and link


def test_many_findings_are_cut_short(mended):
    many = replace(mended.before, findings=mended.before.errors * 500)
    assert "and 490 more" in many.to_markdown() and len(many.to_markdown()) < 8000
