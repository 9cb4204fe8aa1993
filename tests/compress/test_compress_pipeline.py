"""Whole compression runs on tiny random models."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import (
    TINY_SETTINGS,
    UNTRAINED,
    WORDS,
    compute_logits,
    create_model,
    create_tokenizer,
    generate_text,
    generate_tokens,
    load_weights,
    save_model,
)
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from lightloom.compress import METHODS, Pool, Record, RunError, _pipeline, compress, load_model
from lightloom.compress._tokens import split_windows

# Load each directory with stock transformers alone, save it again, and reload that copy.
STOCK_SCRIPT = """
import sys
sys.modules["lightloom"] = None
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
tokens = torch.arange(2, 26)[None]
for directory in sys.argv[1:]:
    try:
        AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=False)
    except ValueError:
        model = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    else:
        sys.exit("loaded with random weights")
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    prompt = tokenizer("a b c", return_tensors="pt")
    results = {"generated": model.generate(**prompt, min_new_tokens=4, max_new_tokens=4)}
    results["logits"] = model(tokens).logits
    model.save_pretrained(directory + "_stock_copy")
    for suffix in ("_stock_copy", "_lightloom_copy"):
        copy = AutoModelForCausalLM.from_pretrained(directory + suffix, trust_remote_code=True)
        results[suffix] = copy(tokens).logits
    save_file(results, directory + ".safetensors")
"""


def test_saved_model_and_its_copies_give_the_trained_logits(run_compression, tmp_path, monkeypatch):
    trained_logits = []
    fold_gains = _pipeline._fold_gains

    def record_and_fold(decoder, fit_result):
        trained_logits.append(compute_logits(decoder.model))
        fold_gains(decoder, fit_result)

    monkeypatch.setattr(_pipeline, "_fold_gains", record_and_fold)
    directories = []
    for model_type in ("llama", "qwen-multimodal", "phi3", "gemma4_text"):
        original = save_model(tmp_path / model_type, model_type)
        record, out = run_compression(original, dense=True, remove=0.3)
        load_model(out).save_pretrained(f"{out}_lightloom_copy")
        dense = AutoModelForCausalLM.from_pretrained(out / "dense")
        for model in (load_model(out), load_model(f"{out}_lightloom_copy"), dense):
            assert_close(compute_logits(model), trained_logits[-1], atol=1e-4, rtol=1e-4)
            is_tied = model.lm_head.weight is model.model.embed_tokens.weight
            assert is_tied == (model_type in ("llama", "gemma4_text"))
        # Gemma 4 stores one buffer for each layer.
        parameters = [value for name, value in load_weights(out).items() if "scalar" not in name]
        assert record.parameters == sum(value.numel() for value in parameters)
        assert record.parameters_before == dense.num_parameters()
        assert 0.3 <= record.removed < 0.31
        assert Record.model_validate_json((out / "result.json").read_text()) == record
        directories.append(out)

    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    command = [sys.executable, "-c", STOCK_SCRIPT, *directories]
    subprocess.run(command, check=True, env=environment, cwd=tmp_path)
    for out, expected in zip(directories, trained_logits, strict=True):
        results = load_file(f"{out}.safetensors")
        results["reloaded"] = compute_logits(load_model(f"{out}_stock_copy"))
        for key in ("logits", "_stock_copy", "_lightloom_copy", "reloaded"):
            assert_close(results[key], expected, atol=1e-4, rtol=1e-4)
        assert results["generated"].shape == (1, 7)
        assert results["generated"][0, :3].tolist() == [2, 3, 4]


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "phi3", "granite", "olmo2"])
def test_paper_preset_changes_only_the_middle_mlps(run_compression, tmp_path, model_type):
    original = save_model(tmp_path / model_type, model_type)
    record, out = run_compression(original, preset="paper")
    before = load_weights(original)
    after = load_weights(out)
    changed_layers = {name.split(".")[2] for name in before if name not in after}
    assert changed_layers == ({"0", "1"} if model_type == "qwen3_5_text" else {"1", "2"})
    for name, weight in before.items():
        assert torch.equal(weight, after[name]) if name in after else ".mlp." in name
    gate, up, down = record.factors[:3]
    assert (gate.role, up.rank, down.rank) == ("gate", gate.rank, 2 * gate.rank)
    for history in record.stage1.values():
        assert 0 < history[0].gate_distance < 1.2
        assert history[-1].loss < history[0].loss


def test_fused_matrix_is_factored_by_halves(run_compression, tmp_path):
    original = save_model(tmp_path / "phi3", "phi3")
    record, out = run_compression(original, method="svd", settings=UNTRAINED, dense=True)
    name = "model.layers.1.mlp.gate_up_proj.weight"
    rank = record.factors[0].rank
    original_halves = load_weights(original)[name].chunk(2)
    actual_halves = load_weights(out / "dense")[name].chunk(2)
    for half, actual in zip(original_halves, actual_halves, strict=True):
        u, values, vt = torch.linalg.svd(half, full_matrices=False)
        assert_close(actual, u[:, :rank] * values[:rank] @ vt[:rank], atol=1e-4, rtol=0)


def compute_baseline_weight(model, windows, method, factor):
    """Compute a baseline's low-rank matrix from its paper's formula and the model's own passes."""
    linear = model.get_submodule(factor.path)
    inputs = []
    linear.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].detach().double()))
    fisher = 0
    for window in windows[:, None]:
        (gradient,) = torch.autograd.grad(model(window, labels=window).loss, linear.weight)
        fisher += gradient.double().square()
    x = torch.cat(inputs)
    scales = {"fwsvd": fisher.sum(0).sqrt(), "asvd": x.abs().mean(0).sqrt() + 1e-6}
    whitening = scales[method].diag() if method in scales else torch.linalg.cholesky(x.T @ x)
    u, values, vt = torch.linalg.svd(linear.weight.detach().double() @ whitening)
    rank = factor.rank
    return (u[:, :rank] * values[:rank] @ vt[:rank] @ whitening.inverse()).float()


@pytest.mark.parametrize("method", ["fwsvd", "asvd", "svd-llm", "swift-svd", "swift-svd-dynamic"])
def test_baseline_follows_its_published_formula(run_compression, llama, method):
    record, out = run_compression(
        method=method, settings=UNTRAINED | {"layers": (2, 3)}, dense=True
    )
    factor = next(factor for factor in record.factors if factor.role in ("gate", "up", "down"))
    model = AutoModelForCausalLM.from_pretrained(llama)
    windows = split_windows(generate_tokens(), [], record.settings, model.config, 80, 1).calibration
    expected = compute_baseline_weight(model, windows, method, factor)
    assert_close(load_weights(out / "dense")[f"{factor.path}.weight"], expected, atol=1e-4, rtol=0)
    assert 0.2 <= record.removed < 0.24
    assert any("self_attn" in factor.path for factor in record.factors)


@pytest.mark.parametrize(
    ("model_type", "method", "role"),
    [
        ("gemma2", "fwsvd", "up"),
        ("gemma4_text", "fwsvd", "self_attn.q_proj"),
        ("gemma4_text", "svd-llm", "per_layer_projection"),
    ],
)
def test_gemma_statistics_are_those_of_the_model_on_windows_with_bos(
    run_compression, tmp_path, model_type, method, role
):
    original = save_model(tmp_path / model_type, model_type, template="</s> $A")
    record, out = run_compression(original, method=method, settings=UNTRAINED, dense=True)
    factor = [factor for factor in record.factors if factor.role == role][-1]
    model = AutoModelForCausalLM.from_pretrained(original)
    tokens = torch.cat([torch.tensor([1]), generate_tokens()])
    windows = split_windows(tokens, [1], record.settings, model.config, 80, 1).calibration
    expected = compute_baseline_weight(model, windows, method, factor)
    assert_close(load_weights(out / "dense")[f"{factor.path}.weight"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["gemma2", "gemma4_text"])
def test_gemma_training_losses_are_those_of_the_saved_model(run_compression, tmp_path, model_type):
    original = save_model(tmp_path / model_type, model_type, template="</s> $A")
    # These rates leave the weights as they are, so the saved model is the one of the first step.
    rates = dict.fromkeys(["rate", "gain_rate", "phase_rate"], 1e-12)
    settings = rates | {"steps": 1, "layers": (1, 3), "top_k": 64, "temperature": 1}
    record, out = run_compression(original, settings=settings)
    assert record.perplexity_before_stage2 == pytest.approx(record.perplexity, rel=1e-4)

    teacher = load_model(original)
    tokens = torch.cat([torch.tensor([1]), generate_tokens()])
    batch = split_windows(tokens, [1], record.settings, teacher.config, 80, 1).training
    output = load_model(out)(batch, labels=batch)
    # The tokenizer has 60 tokens. The head's other rows are padding.
    log_student = output.logits[:, :-1, :60].log_softmax(-1)
    log_teacher = teacher(batch).logits[:, :-1, :60].log_softmax(-1)
    divergence = (log_teacher.exp() * (log_teacher - log_student)).sum(-1).mean()
    assert record.stage2[0].cross_entropy == pytest.approx(output.loss.item(), rel=1e-4)
    assert record.stage2[0].distillation == pytest.approx(divergence.item(), rel=1e-3)


def test_each_part_of_the_tuned_preset_lowers_the_error(run_compression, llama):
    tokens = generate_tokens()[-96:].view(3, 32)
    dense_logits = load_model(llama)(tokens).logits
    common = UNTRAINED | {"calibration_tokens": 1280, "local_batch": 256, "layers": (1, 2)}
    errors = []
    for changes in (
        {"sequential": False, "start": "svd"},
        {"sequential": False},
        {},
        {"local_steps": 12},
    ):
        _, out = run_compression(settings=common | changes)
        errors.append((load_model(out)(tokens).logits - dense_logits).norm().item())
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize("method", [name for name in METHODS if "steps" not in METHODS[name]])
def test_stage2_learns_with_every_gain(run_compression, method):
    pool = Pool.simulated() if method == "quloc-pool" else None
    settings = {
        "local_steps": 0,
        "steps": 8,
        "batch_size": 8,
        "rate": 0.03,
        "precision": "bfloat16",
        "layers": (2, 3),
    }
    record, out = run_compression(method=method, pool=pool, settings=settings)
    assert record.perplexity < 0.9 * record.perplexity_before_stage2
    assert {value.dtype for value in load_weights(out).values()} == {torch.float32}


def test_teacher_padding_is_ignored_and_cached_hidden_states_are_exact(run_compression, tmp_path):
    padded = create_model()
    padded.resize_token_embeddings(80, mean_resizing=False)
    padded.lm_head.weight.data[60:] = 50 * torch.randn(20, 32)
    padded.save_pretrained(tmp_path / "padded")
    create_tokenizer().save_pretrained(tmp_path / "padded")
    save_model(tmp_path / "larger", hidden_size=48)
    losses = {}
    for name in (None, "padded", "larger"):
        teacher = None if name is None else tmp_path / name
        record, _ = run_compression(teacher=teacher, settings={"layers": (1, 3)})
        losses[name] = record.stage2[-1].distillation
    assert losses["padded"] == pytest.approx(losses[None], rel=1e-4)
    assert losses["larger"] > 2 * losses[None]


def test_invalid_inputs_are_refused_before_anything_is_written(run_compression, llama, tmp_path):
    def assert_refused(cause, **options):
        with pytest.raises(RunError, match=cause):
            run_compression(out=tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()

    assert_refused("mixture of experts", model=save_model(tmp_path / "moe", "mixtral"))
    assert_refused("not supported", model=save_model(tmp_path / "gpt2", "gpt2"))
    assert_refused("no SwiGLU", model=save_model(tmp_path / "neox", "gpt_neox"))
    assert_refused("no config.json", model=tmp_path / "missing")
    assert_refused("another tokenizer", teacher=save_model(tmp_path / "other", words=WORDS[::-1]))
    assert_refused("expects the BOS", teacher=save_model(tmp_path / "bos", template="</s> $A"))
    assert_refused("^remove must be a fraction between 0 and 1", remove=20)
    assert_refused("cannot remove 95", remove=0.95)
    assert_refused("from 0 to 3", settings={"layers": (2, 4)})
    assert_refused("unknown setting", settings={"speed": 1})
    assert_refused("needs it", method="quloc-pool")
    create_model().save_pretrained(tmp_path / "bare")
    assert_refused("cannot open", model=tmp_path / "bare")
    with pytest.raises(RunError, match="too little text: it has 100 tokens"):
        compress(llama, [generate_text(100)], tmp_path / "out", settings=TINY_SETTINGS)
