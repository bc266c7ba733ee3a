"""A probe outlives the test that starts it, so each release is imported once for the whole run."""

import pytest

from tests import needs

OLDEST_VLLM = "0.10.1"


@pytest.fixture
def newest():
    needs.vllm(needs.NEWEST_VLLM)
    return needs.NEWEST_VLLM


@pytest.fixture
def oldest():
    needs.vllm(OLDEST_VLLM)
    return OLDEST_VLLM


@pytest.fixture(params=["newest", "oldest"])
def release(request):
    return request.getfixturevalue(request.param)
