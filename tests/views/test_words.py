from dataclasses import replace

import pytest

from workbench.diagnosis.finding import Finding
from workbench.views.words import headline


@pytest.mark.parametrize(
    ("message", "sentence"),
    [
        ("3 routers (`a.{0-2}`, `b` and 4 more) are wrong in vLLM 0.35.0. Fix.", "3 routers are wrong in vLLM 0.35.0."),
        ("The router `a. b: c` has a NaN, so all is lost.", "The router `a. b: c` has a NaN."),
        ('vLLM refuses it: "No such key."', "vLLM refuses it."),
        (f"The module `{'x' * 200}` is wrong.", "1 error: some-code."),
    ],
)
def test_the_headline_is_the_worst_error_in_one_short_sentence(mended, message, sentence):
    assert headline(replace(mended.before, findings=[Finding("some-code", "error", [], message)])) == sentence
