import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest

import workbench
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
