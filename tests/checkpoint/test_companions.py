import re
import shutil

import torch
from safetensors.torch import save_file

from tests.hub import point_at, serving
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.writer import write_checkpoint

TOKEN = "hf_" + "aB" * 17
KEPT = """spk_dict.pt voices.bin mask_token.pt tokens.txt qwen.tiktoken NOTICE recipe.yaml .gitattributes
mtp.safetensors campplus.onnx speech_tokenizer/config.json speech_tokenizer/model.safetensors draft/config.json
draft/pytorch_model.bin token2wav/flow.pt original/params.json""".split()  # noqa: SIM905
LEFT = """.env prod.env token hf_token.txt id_rsa server.pem credentials.json pytorch_model-00001-of-00002.bin
pytorch_model.bin.index.json model.pt model-00009-of-00009.safetensors m.Q4_K_M.gguf tf_model.h5 optimizer.pt
consolidated.00.pth original/consolidated.00.pth onnx/model.onnx backup/pytorch_model.bin draft/.env""".split()  # noqa: SIM905


def with_files(model, folder, names):
    shutil.copytree(model, folder)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return folder


def export(source, out):
    """The files that it holds beside the model's own, and those that the notes name."""
    notes = write_checkpoint(open_checkpoint(source), out)
    files = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    return files, set(re.findall(r"`([^`]+)`", " ".join(notes)))


def test_all_is_kept_but_secrets_and_stale_weights_which_are_named(demo_fp8, tmp_path):
    own, named = export(demo_fp8, tmp_path / "plain")
    assert not named
    source = with_files(demo_fp8, tmp_path / "source", [*KEPT, *LEFT, ".git/config", "checkpoint-5/config.json"])
    assert export(source, tmp_path / "out") == (own | set(KEPT), {*LEFT, ".git", "checkpoint-5"})
    assert all((tmp_path / "out" / name).read_text() == name for name in KEPT)


def test_secrets_and_stale_weights_under_any_name_are_known_by_their_content(demo_fp8, tmp_path):
    source = with_files(demo_fp8, tmp_path / "source", [])
    weights = {"model.layers.0.input_layernorm.weight": torch.ones(4)}
    torch.save(weights, source / "final.pt")
    save_file(weights, source / "final.safetensors")
    torch.save({"speaker.0.proj.weight": torch.ones(4)}, source / "spk_dict.pt")
    (source / "upload.py").write_text(f"login('{TOKEN}')")
    (source / "serve.yaml").write_text("api-key: abcdef\n")
    (source / "serve.sh").write_text("vllm serve . --api-key $KEY\n")
    (source / "README.md").write_text(f"HF_TOKEN=hf_{'x' * 34}")
    (source / "processor_config.json").write_text(f'{{"token": "{TOKEN}"}}')
    files, named = export(source, tmp_path / "out")
    left = {"final.pt", "final.safetensors", "upload.py", "serve.yaml"}
    assert named == {*left, "processor_config.json"} and not files & left
    assert files >= {"spk_dict.pt", "serve.sh", "README.md", "processor_config.json"}


def test_a_key_is_found_however_it_is_written_and_a_mention_of_one_is_no_key(demo_fp8, tmp_path):
    key = "s3cr3tValue"
    secret = {
        "serve.yaml": f"api-key:\n  - {key}\n",
        "serve.sh": f"vllm serve . --api-key \\\n  {key}",
        "run.sh": f'export KEY="${{VLLM_API_KEY:-{key}}}"',
        "serve.py": f'OpenAI(api_key="{key}")',
        "serve.json": f'{{"api_key": [\n  "{key}"]}}',
        "serve.sbatch": f"vllm serve . --api-key={key}",
        "Dockerfile": f"ENV VLLM_API_KEY={key}",
        "nohup.out": f"non-default args: {{'api_key': ['{key}']}}",
        "env.production": "AWS_SECRET_ACCESS_KEY=wJal/rXUtnFEMI",
        "notes.txt": "sk-proj-" + "aB1" * 9,
        "gh.txt": "github_pat_11" + "aB" * 30,
    }
    mentions = {
        "ok.sh": 'vllm serve . --api-key EMPTY\necho "$VLLM_API_KEY" "must be set" --api-key <key> HF_TOKEN=$TOKEN',
        "ok.yaml": "api-key:\nport: 8000\nhf_token: your-token\neos_token: abcd",
        "client.py": 'def f(api_key: Optional[str]): OpenAI(api_key=args.key, password=password); f(api_key="EMPTY")',
        "vocab.json": '{"api_key": 12345, "password": 23456}',
        "modeling_x.py": '# Example: api_key="abc123"',
        "README.md": f'api_key="token-abc123" or sk-{"x" * 40}',
    }
    source = with_files(demo_fp8, tmp_path / "source", [])
    for name, text in (secret | mentions | {"README_zh.md": TOKEN}).items():
        (source / name).write_text(text)
    files, named = export(source, tmp_path / "out")
    assert named == {*secret, "README_zh.md"} and files >= {*mentions, "README_zh.md"} and not files & {*secret}


def test_links_are_followed_but_never_in_circles(demo_fp8, tmp_path):
    source = with_files(demo_fp8, tmp_path / "source", ["../codec/config.json", "../.env"])
    (tmp_path / "exports").mkdir()
    links = {"codec": "../codec", "codec/again": ".", "up": "..", "x": "../exports", "gone": "absent", "e": "../.env"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    files, named = export(source, tmp_path / "exports/out")
    assert "codec/config.json" in files and named == links.keys() - {"codec"}
    assert not (tmp_path / "exports/out/codec").is_symlink()


def test_a_hub_id_gives_the_same_export_and_what_is_left_is_not_downloaded(demo_fp8, tmp_path, monkeypatch):
    left = [".env", "m.Q4_K_M.gguf", "pytorch_model.bin"]
    source = with_files(demo_fp8, tmp_path / "source", [*left, *(name for name in KEPT if "/" not in name)])
    with serving(source) as server:
        point_at(server, monkeypatch, tmp_path)
        assert export("org/model", tmp_path / "from hub") == export(source, tmp_path / "from folder")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.name in left]
