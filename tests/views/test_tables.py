import pytest

import workbench

NAMES = ("findings", "modules", "layers", "experts", "matrix", "engines", "sync", "trade_offs")


def test_tables_hold_the_results_figures_with_nan_as_nan(mended):
    assert mended.table("layers")["hidden_error"].tolist() == [layer.hidden_error for layer in mended.layers]
    assert mended.before.table("layers")["hidden_error"].isna().all()
    experts = mended.table("experts").set_index(["layer", "expert"])
    assert len(experts) == 3 * 8
    assert experts.loc[(2, 5), "down_weight_error"] == mended.layers[2].experts.weight_error["down"][5]
    assert mended.before.table("modules").query("status == 'error'")["layer"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", NAMES)
def test_a_table_has_its_columns_with_no_rows_and_survives_saving(mended, demo_fp8, tmp_path, name):
    columns = list(workbench.audit(demo_fp8, engine="rules").table(name))
    assert columns and columns == list(mended.table(name))[: len(columns)]
    (tmp_path / "saved.json").write_text(mended.before.to_json())
    assert workbench.load_result(tmp_path / "saved.json").table(name).equals(mended.before.table(name))


def test_an_unknown_table_lists_the_known_ones(mended):
    with pytest.raises(workbench.WorkbenchError, match=", .*".join(NAMES)):
        mended.table("nope")
