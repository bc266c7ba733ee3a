import random

import pytest
import torch
from safetensors.torch import save_file

from workbench.checkpoint.digest import Digester
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.tensors import Computed


def saved(folder, values):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    save_file({"a.weight": values, "b.weight": values[:1] + 1}, folder / "model.safetensors")
    return open_checkpoint(folder)


@pytest.mark.parametrize("seed", range(12))
def test_a_digest_depends_on_every_byte_and_not_on_how_they_were_read(tmp_path, seed):
    draw = random.Random(seed)
    rows, columns = draw.randint(2, 300), draw.choice([3, 8, 100, 4096])
    values = torch.randint(256, (rows, columns), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    model = saved(tmp_path / "model", values)
    wanted = Digester().of(model, model.tensors)

    cuts = sorted(draw.sample(range(1, rows), min(3, rows - 1)))
    spans = list(zip([0, *cuts], [*cuts, rows], strict=True))
    with Digester().listening(model) as digester:
        for span in draw.sample(spans, len(spans) - seed % 2):
            model.tensors["a.weight"].read(*span)
    assert digester.of(model, model.tensors) == wanted
    by_row = model.with_tensors({"a.weight": Computed("U8", (rows, columns), values.__getitem__, by_row=True)})
    assert Digester().of(by_row, model.tensors) == wanted

    flipped = values.clone()
    flipped[draw.randrange(rows), draw.randrange(columns)] ^= 1 << draw.randrange(8)
    for name, other in {"flipped": flipped, "rolled": values.roll(1, 0)}.items():
        assert Digester().of(saved(tmp_path / name, other), model.tensors) != wanted
