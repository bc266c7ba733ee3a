import json
import random

import pytest
import yaml

from tests import needs


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Small tasks made from the built-in prompts: which words come next?"""
    needs.only_in_all()
    pytest.importorskip("lm_eval")
    folder, draw = tmp_path_factory.mktemp("tasks"), random.Random(0)
    texts = [json.loads(line)["text"].split() for line in (needs.ROOT / "data/prompts.jsonl").read_text().splitlines()]
    spans = [words[at : at + 9] for words in texts for at in range(0, len(words) - 9, 9)][:60]
    rows = []
    for span in spans:
        choices = [" ".join(one[7:]) for one in (span, *draw.sample(spans, 2))]
        right = choices[0]
        draw.shuffle(choices)
        rows.append({"text": " ".join(span[:7]), "choices": choices, "label": choices.index(right)})
    rows[1]["text"], rows[2]["text"] = "", rows[2]["text"] + " "
    rows[3]["text"] = " ".join(texts[0] * 12)  # longer than the model's window
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "shots.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[-10:]))
    files = {"test": str(folder / "data.jsonl"), "train": str(folder / "shots.jsonl")}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(tmp_path_factory.mktemp("cache"))},
        "test_split": "test",
        "training_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "{{text}}",
        "doc_to_target": "label",
        "doc_to_choice": "choices",
    }
    configs = {
        "common": common,
        "words": {"task": "words", "include": "common.yaml"},
        "letters": {"task": "letters", "include": "common.yaml", "doc_to_choice": ["a", "b", "c"]},
        "last": {
            "task": "last",
            "include": "common.yaml",
            "output_type": "loglikelihood",
            "doc_to_target": " the",
            "doc_to_choice": None,
            "num_fewshot": 0,
        },
        "both": {"group": "both", "task": ["words", "letters"], "aggregate_metric_list": [{"metric": "acc"}]},
    }
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return folder


@pytest.fixture
def changed(folder, tmp_path):
    """Writes a task that differs from `words`."""

    def write(more="", **settings):
        config = {"task": "changed", "include": str(folder / "common.yaml"), **settings}
        (tmp_path / "changed.yaml").write_text(yaml.safe_dump(config) + more)
        return tmp_path / "changed.yaml"

    return write
