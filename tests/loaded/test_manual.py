import re

import pytest

from tests import needs


@pytest.mark.slow
def test_each_block_of_the_page_runs(demo_fp8, demo_bf16, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FP8_WORKBENCH_HOME", str(tmp_path / "no engines"))
    (tmp_path / "my-fp8").symlink_to(demo_fp8)
    (tmp_path / "my-bf16").symlink_to(demo_bf16)
    blocks, names = re.findall(r"```python\n(.*?)```", (needs.ROOT / "docs/load_model.md").read_text(), re.DOTALL), {}
    for block in blocks:
        exec(block, names)
    assert len(blocks) >= 6 and 0.02 < names["error"] < 0.04 and names["difference"].shape == names["hidden"].shape
    assert names["result"].ok and (tmp_path / "my-variant/config.json").exists()
