import torch

from workbench.checkpoint.tensors import Computed


def test_rows_of_a_computed_tensor_cost_one_making_and_hold_only_themselves():
    values, made = torch.arange(600.0).view(100, 6), []
    tensor = Computed("F32", (100, 6), lambda: made.append(1) or values.clone())
    rows = [tensor.read(row, row + 1) for row in range(100)]
    assert torch.cat(rows).equal(values) and len(made) == 1
    assert {row.untyped_storage().nbytes() for row in rows} == {24}
    rows[0].zero_()
    assert tensor.read(0, 2).equal(values[:2])
