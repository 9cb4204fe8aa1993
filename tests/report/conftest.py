import pytest
from challenge.toy_experiments import build_stripes


@pytest.fixture
def stripes():
    return build_stripes()
