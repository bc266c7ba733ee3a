import json
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest

import workbench
from workbench.result import Generation, ServerInfo, ServerToken
from workbench.views.privacy import shareable

HUB_TOKEN = "hf_" + "aB3" * 11


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"refused {HUB_TOKEN}.", "refused [hidden]."),
        ("with my-own-secret set", "with [hidden] set"),
        ("https://ada:pass@mirror.invalid/x?token=abc&y", "https://[hidden]@mirror.invalid/x?token=[hidden]&y"),
        ("`/data/people/ada/m`", "`~/m`"),
        ("/home/bob/m and /Users/eve/m", "~/m and ~/m"),
        ("/mnt/nfs/home/bob/m", "~/m"),
        (r"C:\Users\bob\m", r"~\m"),
        ("/data/people/adam/m and org/root/m", "/data/people/adam/m and org/root/m"),
    ],
)
def test_no_view_shows_a_token_or_a_home(mended, monkeypatch, text, shown):
    monkeypatch.setenv("HOME", "/data/people/ada")
    monkeypatch.setenv("HF_TOKEN", "my-own-secret")
    found = replace(mended.before.errors[0], message=text)
    result = replace(mended, model=text, notes=[text], before=replace(mended.before, findings=[found]))
    clean = shareable(result)
    assert clean.model == clean.notes[0] == clean.before.findings[0].message == shown
    for view in (result.to_html(), result.to_markdown(), result._repr_html_()):
        assert not any(secret in view for secret in (HUB_TOKEN, "my-own-secret", "ada:pass", "/ada/", "bob/m", "bob\\"))


@pytest.mark.parametrize("name", ["model", "my model's $(echo x); y"])
def test_the_command_in_a_report_still_names_the_same_folder_to_a_shell(broken, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = shutil.copytree(broken, tmp_path / name)
    command = shareable(workbench.audit(model, engine="rules")).reproduce
    assert str(tmp_path) not in command and shlex.split(command)[:2] == ["fp8-workbench", "audit"]
    words = subprocess.check_output(["sh", "-c", rf"printf '%s\n' {command}"], text=True).splitlines()
    assert words[2] == str(model)


@pytest.fixture(scope="module")
def private(broken, demo_bf16):
    """On the user's prompts, with a mark in every place that holds a piece of them."""
    prompts = ["Qx" * 10, "Qx" * 8]
    result = workbench.fix(broken, reference=demo_bf16, dry_run=True, prompts=prompts, engine="rules")
    server = ServerInfo("http://server.invalid", "m", True, tokens=1, by_token=[ServerToken("QxQx", 0.1, 0.1, False)])
    return replace(result, server=server, generations=[Generation("QxQx asked", "QxQx said")])


def test_the_users_prompts_are_quoted_only_when_asked_for(private):
    for view in (private.to_html(), private.to_markdown(), private.to_card(), private._repr_html_()):
        assert "QxQx" not in view
    assert "KL of the worst prompts" in private.to_html() and "changes most" not in private.to_html()
    quoting = private.to_html(quote_prompts=True)
    assert all(words in quoting for words in ("<code>QxQx", "changes most", "QxQx said"))
    assert "QxQx asked" in private.to_markdown(quote_prompts=True)


def test_not_one_token_of_them_is_left_in_what_is_shared(private):
    def quoted(result):
        texts = []
        json.loads(result.to_json(), object_hook=lambda one: texts.extend(map(one.get, ("text", "context"))))
        return set(filter(None, texts))

    assert quoted(private) and not quoted(shareable(private))
    assert shareable(private).output.token_kl == private.output.token_kl


def test_built_in_prompts_are_shown_from_a_saved_result_unless_it_is_old(mended, tmp_path):
    (tmp_path / "new.json").write_text(mended.to_json())
    (tmp_path / "old.json").write_text(mended.to_json().replace(', "builtin_prompts": true', ""))
    assert "changes most" in workbench.load_result(tmp_path / "new.json").to_html()
    assert "changes most" not in workbench.load_result(tmp_path / "old.json").to_html()


def test_a_question_of_the_users_is_private_beside_built_in_prompts(mended):
    assert "QxQx" not in replace(mended, generations=[Generation("QxQx", "QxQx")]).to_html()
