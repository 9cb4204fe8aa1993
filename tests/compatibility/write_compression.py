"""Write the compression fixtures. Run this file with commit c8b9761 (0.3.0) on the import path."""

import json
import os
import random
import shutil
import tempfile
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from lightloom.compress import Pool, compress, evaluate, load_model

FIXTURES = Path(__file__).parent / "fixtures" / "compression"
WORDS = "abcdefghijklmn"
TOKENS = torch.arange(2, 14)[None]
POOL_PHASES = torch.linspace(0, 3, 7)
SETTINGS = {
    "sensitivity_tokens": 32,
    "calibration_tokens": 64,
    "calibration_length": 16,
    "validation_tokens": 32,
    "local_steps": 2,
    "local_batch": 32,
    "steps": 4,
    "batch_size": 2,
    "length": 8,
    "top_k": 3,
    "checkpoint_steps": 2,
    "precision": "float32",
}
UNTRAINED = {"local_steps": 0, "steps": 0}
# The name of a run, the directory of its dense model, and the options of `compress`.
RUNS = {
    "quloc": ("dense", {"settings": SETTINGS}),
    "bos": ("dense_bos", {"method": "free-gain", "settings": SETTINGS | {"layers": (1, 1)}}),
    "pool": ("dense", {"settings": SETTINGS | {"local_steps": 0, "layers": (1, 1)}, "seed": 3}),
    "asvd": ("dense", {"method": "asvd", "settings": SETTINGS | UNTRAINED | {"layers": (1, 1)}}),
}


def generate_text():
    generator = random.Random(0)
    return " ".join(WORDS[int(generator.random() * len(WORDS))] for _ in range(400))


def reset_modification_times(model_directory):
    """Checkpoint keys hash the model files' modification times, which git does not store."""
    for path in Path(model_directory).iterdir():
        os.utime(path, (1_700_000_000, 1_700_000_000))


def run_compression(name, output_directory, **options):
    model_directory, run_options = RUNS[name]
    reset_modification_times(model_directory)
    pool = Pool.load("pool.npz") if name == "pool" else None
    options |= run_options | {"pool": pool, "device": "cpu"}
    return compress(model_directory, [generate_text()], output_directory, remove=0.12, **options)


def save_dense_model(directory, adds_bos):
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if adds_bos:
        template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        tokenizer.post_processor = template
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>"
    ).save_pretrained(directory)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=32,
        initializer_range=0.3,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(directory)


def interrupt_run(last_step, progress):
    if (progress.stage, progress.done) == last_step:
        raise KeyboardInterrupt


def write_fixtures():
    save_dense_model("dense", adds_bos=False)
    save_dense_model("dense_bos", adds_bos=True)
    Pool.simulated().save("pool.npz")
    expected = {"pool_curves": Pool.load("pool.npz").curves()(POOL_PHASES)}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            output_directory = "compressed" if name == "quloc" else scratch
            run_compression(name, output_directory)
            expected[name] = load_model(output_directory)(TOKENS).logits.detach()
        last_step = ("Factoring", 2) if name == "asvd" else ("Stage II", 3)
        on_progress = partial(interrupt_run, last_step)
        with suppress(KeyboardInterrupt):
            run_compression(name, f"interrupted_{name}", on_progress=on_progress)
    # The suffix keeps formatters and linters away from the stored file.
    Path("compressed/modeling_low_rank.py").rename("compressed/modeling_low_rank.py.txt")
    save_file(expected, "expected.safetensors")
    evaluation = evaluate("dense_bos", [generate_text()], device="cpu")
    Path("evaluation.json").write_text(json.dumps(evaluation.model_dump(), indent=2))


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir(parents=True)
    with chdir(FIXTURES):
        write_fixtures()
