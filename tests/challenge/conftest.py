import pytest
from challenge.toy_experiments import build_stripes

from lightloom.data import load_dataset


@pytest.fixture(scope="session")
def digits():
    return load_dataset()


@pytest.fixture
def stripes():
    return build_stripes()
