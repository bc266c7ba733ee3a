"""Rollouts as trainers hold them, and bad ones."""

import argparse
import json
import math
import tracemalloc

import pytest
import torch
from safetensors.torch import save_file

import workbench
from workbench.checkpoint.sources import open_checkpoint
from workbench.jobs.mismatch.reading import read_rollouts
from workbench.progress import silent

ROWS = [
    {
        "prompt_token_ids": [5, 6, 7],
        "response_token_ids": [8, 9],
        "rollout_logprobs": [-0.5, -0.25],
        "trainer_logprobs": [-1.0, -0.125],
    },
    {"prompt_token_ids": [3], "response_token_ids": [4], "rollout_logprobs": [-2.0], "trainer_logprobs": [-1.5]},
]
PAD = 511


@pytest.fixture(scope="module")
def read(demo_bf16):
    model = open_checkpoint(demo_bf16)
    return lambda source, tokens=8192: read_rollouts(source, model, tokens, 2.0, silent)


def seen(sample):
    return sample.tokens.sequences, sample.ids.tolist(), sample.positions.tolist(), sample.rollout.tolist()


def padded(prompts, responses, rollout, trainer, mask):
    return {
        prompts: torch.tensor([[5, 6, 7], [PAD, PAD, 3]]),
        responses: torch.tensor([[8, 9], [4, PAD]]),
        rollout: torch.tensor([[-0.5, -0.25], [-2.0, 0.0]]),
        trainer: torch.tensor([[-1.0, -0.125], [-1.5, 1.0]], dtype=torch.bfloat16),
        mask: torch.tensor([[1, 1], [1, 0]]),
    }


VERL = padded("prompts", "responses", "rollout_log_probs", "old_log_probs", "response_mask")
VERL |= {"attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 0]]), "ref_log_prob": torch.zeros(2, 2)}
VERL["input_ids"] = torch.cat([VERL["prompts"], VERL["responses"]], 1)
TRL = padded("prompt_ids", "completion_ids", "sampling_per_token_logps", "old_per_token_logps", "completion_mask")
TRL |= {"prompt_mask": torch.tensor([[1, 1, 1], [0, 0, 1]]), "num_items_in_batch": torch.tensor(3)}
SLIME = [
    {"tokens": [5, 6, 7, 8, 9], "response_length": 2, "rollout_log_probs": [-0.5, -0.25], "loss_mask": None},
    {"tokens": [3, 4], "response_length": 1, "rollout_log_probs": [-2.0], "loss_mask": [1]},
]
SLIME = [row | {"prompt": "Text", "response": "More", "multimodal_inputs": {"images": None}} for row in SLIME]
FORMS = {
    "verl's batch": VERL,
    "verl's DataProto": argparse.Namespace(batch=VERL),
    "TRL's inputs": TRL,
    "TRL's rollout_func": {
        "prompt_ids": [[5, 6, 7], [3]],
        "completion_ids": [[8, 9], [4]],
        "logprobs": [[[-0.5], [-0.25]], [[-2.0]]],
    },
    "TRL's asynchronous samples": [
        {"input_ids": [5, 6, 7, 8, 9], "completion_mask": [0, 0, 0, 1, 1], "old_log_probs": [0, 0, 0, -0.5, -0.25]},
        {"input_ids": [3, 4], "completion_mask": [0, 1], "old_log_probs": [0, -2.0]},
    ],
    "slime's rollouts": {"rollout_id": 3, "samples": SLIME},
    "slime's training data": {
        "samples": [
            {"tokens": torch.tensor(row["tokens"]), "response_lengths": row["response_length"]}
            | {
                "rollout_log_probs": torch.tensor(row["rollout_log_probs"]),
                "log_probs": torch.tensor(ours["trainer_logprobs"]),
            }
            for row, ours in zip(SLIME, ROWS, strict=True)
        ]
    },
}


@pytest.mark.parametrize("name", FORMS)
def test_trainers_own_columns_give_the_same_rollouts(read, name, tmp_path):
    wanted, got = read(ROWS).sample, read(FORMS[name])
    assert seen(got.sample) == seen(wanted) == ([[5, 6, 7, 8], [3]], [8, 9, 4], [2, 3, 4], [-0.5, -0.25, -2.0])
    assert got.notes == [] and (got.sample.trainer is None) == (
        name.startswith("TRL's r") or "samples" in name or name == "slime's rollouts"
    )
    if not isinstance(FORMS[name], argparse.Namespace):
        torch.save(FORMS[name], tmp_path / "dump.pt")
        assert seen(read(tmp_path / "dump.pt").sample) == seen(wanted)


@pytest.mark.parametrize(
    "text",
    [
        "".join(json.dumps(row) + "\n" for row in ROWS),
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "[" + ",\n".join(map(json.dumps, ROWS)) + "]",
        json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}, indent=1),
    ],
)
def test_json_as_people_save_it(read, tmp_path, text):
    (tmp_path / "rows.json").write_bytes(text.encode())
    assert seen(read(tmp_path / "rows.json").sample) == seen(read(ROWS).sample)


def test_safetensors(read, tmp_path):
    save_file(VERL, tmp_path / "batch.safetensors")
    assert read(tmp_path / "batch.safetensors").sample.trainer.tolist() == [-1.0, -0.125, -1.5]


def test_a_tools_tokens_are_run_and_not_scored(read):
    row = {"prompt_ids": [5], "response_ids": [6, 7, 8, 9], "response_mask": [1, 0, 1, 0]}
    assert seen(read([row | {"response_logprobs": [-1, None, -2, 0]}]).sample) == (
        [[5, 6, 7]],
        [6, 8],
        [0, 2],
        [-1, -2],
    )


def test_routing_follows_its_tokens_through_padding(read):
    routed = torch.arange(2 * 5 * 3 * 2).view(2, 5, 3, 2) % 8
    routed[0, 1] = 0
    routing = read(VERL | {"routed_experts": routed}).sample.routing([1, 2], 3, (8, 2))
    assert routing[2].tolist() == [
        routed[0, 0, 2].tolist(),
        [-1, -1],
        *routed[0, 2:4, 2].tolist(),
        routed[1, 2, 2].tolist(),
    ]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"rollout_logprobs": [-1.0, -2.0]}, "`rollout_logprobs` has 2 values, for 1 tokens"),
        ({"trainer_logprobs": []}, "`trainer_logprobs` has 0 values"),
        ({"rollout_logprobs": [0.3]}, "value 1 of `rollout_logprobs` is 0.3"),
        ({"rollout_logprobs": [None]}, "is null or NaN"),
        ({"trainer_logprobs": [-math.inf]}, "is -inf"),
        ({"rollout_logprobs": ["-1"]}, "must hold numbers"),
        ({"rollout_logprobs": None}, "no log-probabilities from the rollout engine"),
        ({"trainer_logprobs": None}, "lacks the trainer's log-probabilities, which row 1 has"),
        ({"rollout_log_probs": [-3.0]}, "mean the same, and differ"),
        ({"response_token_ids": [4.5]}, "must be a list of token ids"),
        ({"response_token_ids": [9999]}, "vocabulary has 512"),
        ({"response_token_ids": "Paris"}, "needs token ids"),
        ({"prompt_token_ids": []}, "empty prompt"),
        ({"prompt_token_ids": [PAD] * 3 + [4]}, "starts with padding"),
        ({"response_mask": [2]}, "only 0 and 1"),
        ({"temperature": -1}, "one number, 0 or more"),
        ({"routed_experts": [[[1, 2]]] * 7}, "must hold expert ids"),
        ({"multi_modal_data": {"images": ["a.png"]}}, "Only rollouts of text"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(read, tmp_path, change, said):
    (path := tmp_path / "rows.jsonl").write_text(f"{json.dumps(ROWS[0])}\n{json.dumps(ROWS[1] | change)}\n")
    with pytest.raises(workbench.WorkbenchError, match=f"{path}, row 2.*{said}"):
        read(path)


@pytest.mark.parametrize(
    ("name", "write", "said"),
    [
        ("a.jsonl", lambda path: None, "No such file"),
        ("a.jsonl", lambda path: path.write_text(""), "no response token to score"),
        ("a.jsonl", lambda path: path.write_text(json.dumps(ROWS[0]) + '\n{"prompt'), "line 2: broken JSON"),
        ("a.jsonl", lambda path: path.write_text('{"input": "Q", "output": "A"}'), "log of decoded text"),
        ("a.jsonl", lambda path: path.write_text(json.dumps(ROWS[1] | {"rollout_logprobs": [0]})), "none was recorded"),
        ("a.parquet", lambda path: path.write_bytes(b"PAR1\x15\xff"), "not UTF-8"),
        ("a.pt", lambda path: torch.save(argparse.Namespace(), path), "never unpickled"),
        ("a.pt", lambda path: path.write_bytes(b"PK"), "cut short"),
    ],
)
def test_a_bad_file_gets_one_message(read, tmp_path, name, write, said):
    write(tmp_path / name)
    with pytest.raises(workbench.WorkbenchError, match=f"{name}.*{said}"):
        read(tmp_path / name)


def test_a_misspelt_column_is_told(read):
    assert "`trainer_logprob`" in read([ROWS[1] | {"trainer_logprobs": None, "trainer_logprob": [-1]}]).notes[0]


@pytest.mark.slow
def test_100000_rows_are_sampled_in_bounded_memory(read, tmp_path):
    with (path := tmp_path / "many.jsonl").open("w") as file:
        file.writelines(json.dumps(ROWS[0] | {"trainer_logprobs": [-1.0, -at / 1e5]}) + "\n" for at in range(100_000))
    got = read(path, 500)
    numbers = [row.number for row in got.sample.rows]
    assert (got.rows, len(numbers), got.all_rows.tokens) == (100_000, 100, 200_000) and "100 of 100,000" in got.notes[0]
    assert 40_000 < sum(numbers) / 100 < 60_000 and got.all_rows.k1 == pytest.approx(0.375, abs=1e-4)
    peaks = []
    for count in (500, 5000):
        tracemalloc.start()
        read((ROWS[0] for _ in range(count)), 500)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
