import json
from types import SimpleNamespace

import pytest

import workbench
from tests.models import reconfigured
from workbench import WorkbenchError
from workbench.checkpoint.sources import open_checkpoint
from workbench.inputs.prompt_rows import Chat
from workbench.inputs.prompts import read_prompts
from workbench.inputs.tokenizer import Tokenizer
from workbench.inputs.tokens import tokenize

PROMPTS = ["What is 2 + 2?", "Столица Франции — Париж.", "東京は\u2028日本の首都です。", '{"not": "a record"} 🙂']
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n\n"])
@pytest.mark.parametrize("field", [None, "text", "prompt"])
def test_a_file_as_people_save_it_gives_the_same_prompts(tmp_path, encoding, newline, field):
    lines = [json.dumps({"id": 1, field: text}, ensure_ascii=False) if field else text for text in PROMPTS]
    (tmp_path / "prompts.txt").write_bytes(newline.join(lines).encode(encoding))
    assert read_prompts(tmp_path / "prompts.txt") == PROMPTS


def test_messages_go_through_the_chat_template(tmp_path, demo_bf16):
    from transformers import AutoTokenizer

    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]
    (tmp_path / "chat.jsonl").write_text("\n".join(json.dumps({"messages": turns}) for turns in (CHAT, in_parts)))
    wanted = AutoTokenizer.from_pretrained(demo_bf16).apply_chat_template(CHAT)["input_ids"]
    tokenizer = Tokenizer.find(open_checkpoint(demo_bf16))
    assert [tokenizer.encode(prompt) for prompt in read_prompts(tmp_path / "chat.jsonl")] == [wanted, wanted]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"\n\n", "holds no prompts"),
        (b'{"messages": [{"role": "user", "content": [{}]}]}', "Only text"),
        (b'{"prompt": "a", "chat_template_kwargs": 1}', "an object"),
        (b'{"text": "a"}\n\n{"text": "b"', "line 3: broken JSON"),
        (b'{"text": "a"}\n{"question": "b"}', "line 2: expected an object with `text`"),
        (b'{"messages": [{"content": "a"}]}', "line 1: expected"),
        (b"[" * 10**5, "line 1: broken JSON"),
        ('{"text": "é"}'.encode("cp1252"), "not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "not UTF-8"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, said):
    (tmp_path / "prompts.jsonl").write_bytes(content)
    with pytest.raises(WorkbenchError, match=f"prompts.jsonl.*{said}"):
        read_prompts(tmp_path / "prompts.jsonl")


def test_prompts_are_used_whole_up_to_the_limit(demo_bf16):
    tokenizer, prompts = Tokenizer.find(open_checkpoint(demo_bf16)), [" ".join(PROMPTS) * 20, "Short."]
    total = sum(len(tokenizer.encode(prompt)) for prompt in prompts)
    for limit in (7, total - 1, total + 100):
        tokens = tokenize(prompts, limit, tokenizer, vocabulary=10**6, window=64)
        assert tokens.count == min(limit, total) and max(map(len, tokens.sequences)) <= 64


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", '[\n "One, two",\n {"text": "Say \\"é\\""}\n]'),
        ("p.csv", 'id,Prompt\r\n1,"One, two"\r\n2,"Say ""é"""\r\n,\r\n'),
        ("p.csv", 'prompt\nOne, two\nSay "é"\n'),
        ("p.csv", '"prompt"\n"One, two"\n\n"Say ""é"""\n'),
        ("p.tsv", 'text\nOne, two\nSay "é"\n'),
        ("p.csv", 'prompt,response,category\n"One,", two,small talk\n"Say ""é""",,\n'),
        ("p.csv", '\ufefftext;id\nOne, two;1\n"Say ""é""";2'),
    ],
)
def test_an_array_or_a_table_gives_its_prompts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(tmp_path / name) == ["One, two", 'Say "é"']


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("id,prompt\n1,Write a haiku, about rain.", "line 2 has more cells"),
        ("prompt,\nWrite a haiku, about rain.", "line 2 has more cells"),
        ('prompt\n"Hello," she said.', "line 2: broken CSV .the line's end expected"),
        ("prompt,prompt\nOne,Two", "two columns are named `prompt`"),
        ("prompt,passage\nWho came?,The first boats came in at dawn.", "line 2: `passage` holds text"),
    ],
)
def test_a_table_that_would_lose_text_is_refused(tmp_path, content, said):
    (tmp_path / "p.csv").write_text(content)
    with pytest.raises(WorkbenchError, match=f"p.csv.*{said}"):
        read_prompts(tmp_path / "p.csv")


FACTS = {"id": "a 1", "reward": 1.0, "attention_mask": [1, 1], "lang": "en", "meta": {"why": "a long note on this row"}}


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"prompt_token_ids": [5, 6], "response_token_ids": [7, 8]}, [5, 6, 7, 8]),
        ({"prompt_token_ids": [5, 6], "token_ids": [7, 8], "prompt": "a", "text": "b"}, [5, 6, 7, 8]),
        ({"prompt_ids": [5, 6], "completion_ids": [7, 8], "completion": "b"}, [5, 6, 7, 8]),
        ({"prompt_token_ids": [5, 6], "input_ids": [5, 6, 7, 8]}, [5, 6, 7, 8]),
        ({"input_ids": [5, 6, 7, 8], "response_ids": [7, 8]}, [5, 6, 7, 8]),
        ({"prompt_token_ids": [5, 6], "response_token_ids": [5, 6]}, [5, 6, 5, 6]),
        ({"prompt_ids": [5, 6], "response_ids": [7], "input_ids": [5, 6, 7]}, [5, 6, 7]),
        ({"prompt": "One,", "completion": " two"}, "One, two"),
        ({"prompt": "One,", "text": " two"}, "One, two"),
        ({"prompt": "One,", "response": "two", "text": "Q: One, A: two"}, "Q: One, A: two"),
        ({"text": "Q: One?", "question": "One?"}, "Q: One?"),
        ({"prompt": "Hi", "messages": CHAT}, Chat(CHAT)),
        ({"messages": CHAT[:1], "response": "Hello"}, Chat(CHAT)),
        ({"messages": CHAT, "response": "Hello"}, Chat(CHAT)),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, Chat(CHAT)),
        (
            {"system": "Be kind", "prompt": "Hi", "output": "Hello"},
            Chat([{"role": "system", "content": "Be kind"}, *CHAT]),
        ),
    ],
)
def test_a_row_is_measured_with_its_response_once(row, wanted):
    assert read_prompts([row, row | FACTS]) == [wanted, wanted]


def test_text_and_token_ids_of_one_row_are_joined(demo_bf16):
    tokenizer = Tokenizer.find(open_checkpoint(demo_bf16))
    asked, said = tokenizer.encode("The harbour"), tokenizer.encode(" was quiet")
    rows = [
        {"prompt": "The harbour", "response_token_ids": said},
        {"prompt_token_ids": asked, "response": " was quiet"},
        {"input_ids": asked + said, "response": " was quiet"},
    ]
    assert tokenize(read_prompts(rows), 999, tokenizer, 512, 64).sequences == [asked + said] * 3


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"context": "Rain"}, "`context` holds"),
        ({"passage": "東京は日本の首都です。"}, "`passage` holds"),
        ({"choices": [{"text": "Yes"}]}, "`choices` holds"),
        ({"generated_tokens": [7, 8]}, "`generated_tokens` holds"),
        ({"response": "Yes", "completion": "No"}, "`completion` holds"),
        ({"response_token_ids": [[7], [8]]}, "list of whole numbers"),
        ({"response": ["Yes", "No"]}, "a response must be"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "`text` holds"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "type `image_url`"),
    ],
)
def test_a_row_that_would_lose_text_or_tokens_is_refused(more, said):
    with pytest.raises(WorkbenchError, match=f"Prompt 1: .*{said}"):
        read_prompts([{"prompt": "Hi"} | more])


def test_only_what_is_used_of_a_long_line_is_tokenized_and_the_cuts_are_noted(demo_bf16):
    tokenizer, text = Tokenizer.find(open_checkpoint(demo_bf16)), "The capital of France is Paris. " * 300_000
    inner, lengths = tokenizer._inner, []
    tokenizer._inner = SimpleNamespace(
        encode=lambda text, **how: lengths.append(len(text)) or inner.encode(text, **how)
    )
    tokens = tokenize([text, "unused"], 2048, tokenizer, 512, 1024)
    assert [id for ids in tokens.sequences for id in ids] == inner.encode(text[:100_000]).ids[:2048]
    assert sum(lengths) < 100_000
    assert "1 of 2 prompts" in tokens.notes[0] and "windows" in tokens.notes[1]


def test_tools_are_rendered(demo_bf16):
    tokenizer = Tokenizer.find(open_checkpoint(demo_bf16))
    chats = read_prompts([{"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "add"}]}])
    assert "does not use `tools`" in tokenize(chats, 64, tokenizer, 512, 64).notes[0]
    tokenizer.chat_template = "{{ tools[0].name }}: {{ messages[0].content }}"
    assert tokenizer.decode(tokenize(chats, 64, tokenizer, 512, 64).sequences[0]) == "add: Hi"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ids.jsonl", '{"prompt": "text", "prompt_token_ids": [5, 6, 7]}\n{"input_ids": [8, 9]}'),
        (
            "server.txt",
            "INFO Received request cmpl-1: params: SamplingParams(n=1)\n"
            "DEBUG Request cmpl-1 details: prompt: 'a', prompt_token_ids: [5, 6, 7], prompt_embeds shape: None.\n"
            "DEBUG Request cmpl-2 details: prompt: None, prompt_token_ids: [8, 9], prompt_embeds shape: None.\n",
        ),
    ],
)
def test_logged_token_ids_are_measured_as_they_are(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert tokenize(read_prompts(tmp_path / name), 64, None, 512, 64).sequences == [[5, 6, 7], [8, 9]]


def test_prompts_that_mention_a_log_are_not_taken_for_one(tmp_path):
    prompts = ["One", "Why does input_ids=[1, 2, 3] fail? I saw Received request in the log", "Three"]
    (path := tmp_path / "prompts.txt").write_text("\n".join(prompts))
    assert read_prompts(path) == prompts
    path.write_text("One\nExplain: INFO Received request a: prompt_token_ids: [1, 2]\nThree")
    with pytest.raises(WorkbenchError, match="prompts or a server's log"):
        read_prompts(path)


def test_a_rows_template_kwargs_reach_the_template(demo_bf16):
    tokenizer = Tokenizer.find(open_checkpoint(demo_bf16))
    tokenizer.chat_template = "{{ enable_thinking }} {{ messages | length }}"
    (chat,) = read_prompts(
        [{"messages": CHAT[:1], "response": "b", "chat_template_kwargs": {"enable_thinking": False}}]
    )
    assert tokenizer.render(chat, ask=False) == "False 2"


def test_a_long_prompt_runs_whole_and_kl_is_given_by_position_and_prompt(demo_fp8, demo_bf16, tmp_path):
    models = (reconfigured(one, tmp_path / one.name, max_position_embeddings=4096) for one in (demo_fp8, demo_bf16))
    output = workbench.compare(*models, prompts=[[7, 8, 9], [5, 6, 7] * 500], engine="rules").output
    assert output.kl_by_position[-1].stop == 1500
    assert {(one.prompt, one.tokens) for one in output.kl_by_prompt} == {(1, 3), (2, 1500)}
    for split in (output.kl_by_position, output.kl_by_prompt):
        assert sum(one.kl * one.tokens for one in split) / 1503 == pytest.approx(output.kl, rel=0.01)
