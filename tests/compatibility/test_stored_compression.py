"""Compressed models, records, pools and checkpoints written by 0.3.0 give the same values."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from write_compression import FIXTURES, POOL_PHASES, RUNS, TOKENS, run_compression

from lightloom.compress import Evaluation, Pool, Record, export_dense, load_model

EXPECTED = load_file(FIXTURES / "expected.safetensors")


@pytest.fixture(autouse=True)
def _fixture_copy(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path / "fixtures")
    Path("compressed/modeling_low_rank.py.txt").rename("compressed/modeling_low_rank.py")


def assert_same_logits(model, name):
    torch.testing.assert_close(model(TOKENS).logits, EXPECTED[name], atol=1e-4, rtol=0)


def assert_contains(actual, stored):
    """Assert that `actual` has every stored key, recursively, with the stored value."""
    for key, value in stored.items():
        if isinstance(value, dict):
            assert_contains(actual[key], value)
        else:
            assert actual[key] == value, key


def test_compressed_model_loads_and_exports():
    assert_same_logits(load_model("compressed"), "quloc")
    export_dense("compressed", "exported")
    assert_same_logits(load_model("exported"), "quloc")


def test_compressed_model_loads_in_stock_transformers(tmp_path, monkeypatch):
    module_cache = str(tmp_path / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", module_cache)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = transformers.AutoModelForCausalLM.from_pretrained("compressed", trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules.")
    assert_same_logits(model, "quloc")


@pytest.mark.parametrize(
    ("record_class", "path"), [(Record, "compressed/result.json"), (Evaluation, "evaluation.json")]
)
def test_record_loads(record_class, path):
    text = Path(path).read_text()
    record = record_class.model_validate_json(text)
    assert_contains(record.model_dump(mode="json"), json.loads(text))
    assert getattr(record, "settings", record).bos == "text"


def test_pool_loads():
    pool = Pool.load("pool.npz")
    assert not pool.measured
    torch.testing.assert_close(pool.build_curves()(POOL_PHASES), EXPECTED["pool_curves"])


@pytest.mark.parametrize("name", RUNS)
def test_interrupted_run_resumes_without_repeating_work(name):
    output_directory = Path(f"interrupted_{name}")
    stored_paths = set(output_directory.rglob("*.safetensors"))
    stage2_steps = []

    def check_progress(progress):
        if progress.stage == "Stage II":
            stage2_steps.append(progress.done)
        if progress.stage != "Perplexity":
            # Work whose key changed would be repeated, and stored under a new file name.
            assert set(output_directory.rglob("*.safetensors")) == stored_paths

    record = run_compression(name, output_directory, on_progress=check_progress)
    assert record.settings.bos == "text"
    assert stage2_steps == ([] if name == "asvd" else [2, 3, 4])
    assert_same_logits(load_model(output_directory), name)


@pytest.mark.parametrize("name", ["quloc", "pool", "asvd"])
def test_new_run_without_a_bos_token_gives_the_stored_weights(name):
    assert run_compression(name, "new").settings.bos == "window"
    assert_same_logits(load_model("new"), name)


def test_new_run_does_not_reuse_checkpoints_whose_windows_lack_the_bos_token():
    shared = run_compression("bos", "shared", checkpoints="interrupted_bos/lightloom-checkpoints")
    assert shared.stage2 == run_compression("bos", "alone").stage2
