import itertools

import pytest
from tiny_models import TINY_SETTINGS, generate_text, save_model

from lightloom.compress import compress


@pytest.fixture(scope="session")
def text_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(generate_text())
    return path


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def run_compression(llama, text_path, tmp_path):
    """A function that compresses at a tiny budget, and returns the record and the directory."""
    indices = itertools.count()

    def compress_model(model=llama, out=None, settings=None, **options):
        out = out or tmp_path / f"out{next(indices)}"
        settings = TINY_SETTINGS | (settings or {})
        return compress(model, text_path, out, settings=settings, **options), out

    return compress_model
