import pytest

import workbench

DEPLOYMENT = {"engine": "rules", "device": "cpu"}


@pytest.fixture(scope="module")
def model(demo_fp8, demo_bf16):
    return workbench.load_model(demo_fp8, reference=demo_bf16, **DEPLOYMENT)
