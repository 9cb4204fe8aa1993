"""The cases of `breadth` for training, compression and the commands. All run in this process."""

import itertools
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from sklearn.preprocessing import minmax_scale
from tokenizers import Tokenizer, models

import lightloom as ll
from benchmarks.breadth_data import write_dataset, write_image_files
from benchmarks.cases import SEED, Case, Reference, bind_input
from lightloom import challenge, compress
from lightloom.cli import main
from lightloom.data import load_dataset

_FEW_IMAGES = 48
_MANY_IMAGES = 700
_MAX_TRAINING_IMAGES = 10 * _MANY_IMAGES  # Replaces the lower limits of the quick settings.
_FEATURE_COUNT = 70
_ALPHABET = "abcdefghijk "
_CONTEXT_LENGTH = 56
_CALIBRATION_TOKENS = 20 * _CONTEXT_LENGTH
_EVALUATION_TOKENS = 70 * _CONTEXT_LENGTH
_COMPRESSION_SETTINGS = {"local_steps": 2, "steps": 2}
_OUTPUT_DIRECTORIES = map("out-{}".format, itertools.count())


def _load_images(count):
    return load_dataset(write_dataset(count))


def _build_plan(name="qnn", control=None):
    plan = challenge.find_method(name).plan(control=control, quick=True)
    return plan.changed(epochs=1, train_images=_MAX_TRAINING_IMAGES)


def _prepare_training(image_count, name="qnn", control=None):
    return partial(
        challenge.train, _build_plan(name, control), _load_images(image_count), seed=SEED
    )


def _build_method_case(method):
    baseline = method.controls[0].name
    return Case(
        f"train {method.name}",
        _FEW_IMAGES,
        "images",
        partial(_prepare_training, name=method.name),
        Reference(
            f"its baseline {baseline}",
            partial(_prepare_training, name=method.name, control=baseline),
        ),
    )


def _train_with_checkpoints(dataset):
    directory = next(_OUTPUT_DIRECTORIES)
    return challenge.train(_build_plan(), dataset, seed=SEED, checkpoint_directory=directory)


@cache
def _train_run(image_count=_FEW_IMAGES):
    return _prepare_training(image_count)()


def _save_run(run):
    directory = next(_OUTPUT_DIRECTORIES)
    challenge.save_run(run, directory)
    return directory


@cache
def _write_run(image_count=_FEW_IMAGES):
    return _save_run(_train_run(image_count))


def _prepare_prediction(image_count):
    return partial(_train_run(image_count).model.predict, _load_images(image_count).test.images)


def _prepare_scoring(image_count):
    noise = ll.Noise(transmittance=0.6)
    return partial(challenge.score, _train_run(image_count), _load_images(image_count), noise=noise)


def _run_challenge(image_count, seed_count=1):
    return challenge.run_challenge(
        _load_images(image_count),
        next(_OUTPUT_DIRECTORIES),
        [challenge.find_method("qnn")],
        quick=True,
        seeds=seed_count,
        processes=1,
    )


def _build_sweep(point_count):
    grid = {"learning_rate": np.linspace(0.02, 0.2, point_count).tolist()}
    return challenge.Sweep(challenge.find_method("qnn"), grid=grid, settings={"epochs": 1}, seeds=1)


def _run_sweep(sweep):
    dataset = _load_images(_FEW_IMAGES)
    return challenge.run_sweep(sweep, dataset, next(_OUTPUT_DIRECTORIES), processes=1)


def _prepare_optimizer_step(build_optimizer, tensor_count):
    parameters = [torch.rand(400, requires_grad=True) for _ in range(tensor_count)]
    sum(map(torch.sum, parameters)).backward()
    return build_optimizer(parameters).step


def _build_adam(parameters):
    return challenge.Adam(parameters, challenge.Settings())


def _draw_features(row_count):
    return torch.rand(row_count, _FEATURE_COUNT)


def _scale_features(features):
    scaler = challenge.MinMaxScaler(_FEATURE_COUNT)
    scaler.fit(features)
    return scaler(features)


def _compute_separability(features):
    labels = torch.arange(len(features)) % 7
    return challenge.kl_separability(features, labels, features, labels)


@cache
def _write_model(layer_count=1):
    """Write a small random language model whose tokens are letters, and return its directory."""
    directory = next(_OUTPUT_DIRECTORIES)
    vocabulary = {letter: index for index, letter in enumerate(_ALPHABET)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    config = transformers.LlamaConfig(
        vocab_size=len(_ALPHABET),
        max_position_embeddings=_CONTEXT_LENGTH,
        hidden_size=64,
        intermediate_size=112,
        num_hidden_layers=layer_count,
        num_attention_heads=4,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    return directory


@cache
def _write_text(token_count=_CALIBRATION_TOKENS):
    path = Path(f"{token_count}.txt")
    path.write_text("".join(np.random.default_rng(SEED).choice(list(_ALPHABET), token_count)))
    return path


def _compress_model(layer_count, token_count=_CALIBRATION_TOKENS):
    directory = next(_OUTPUT_DIRECTORIES)
    compress.compress(
        _write_model(layer_count),
        _write_text(token_count),
        directory,
        remove=0.25,
        settings=_COMPRESSION_SETTINGS,
    )
    return directory


def _export_model(directory):
    compress.export_dense(directory, next(_OUTPUT_DIRECTORIES))


def _prepare_forward_pass(token_count):
    model = transformers.AutoModelForCausalLM.from_pretrained(_write_model()).requires_grad_(False)
    windows = torch.randint(len(_ALPHABET), (token_count // _CONTEXT_LENGTH, _CONTEXT_LENGTH))
    return partial(model, windows)


def _build_pool_curves(pool_count):
    return [compress.Pool.simulated(SEED + index).build_curves() for index in range(pool_count)]


def _run_command(line):
    """Run a command line, with a new directory in place of OUT."""
    if status := main(line.replace("OUT", next(_OUTPUT_DIRECTORIES)).split()):
        raise RuntimeError(f"`lightloom {line}` exited with status {status}")


def _build_command_case(name, size, unit, format_arguments, reference=None):
    prepare = bind_input(lambda size: f"{name} {format_arguments(size)}", _run_command)
    return Case(name, size, unit, prepare, reference)


def _format_data_arguments(options, image_count):
    return f"{options} --data {write_dataset(image_count)} --out OUT"


def _build_data_command_case(name, options, image_count=_FEW_IMAGES, reference=None):
    format_arguments = partial(_format_data_arguments, options)
    return _build_command_case(name, image_count, "images", format_arguments, reference)


def _format_compress_arguments(layer_count):
    settings = " ".join(f"--set {name}={value}" for name, value in _COMPRESSION_SETTINGS.items())
    return f"{_write_model(layer_count)} --text {_write_text()} {settings} --out OUT"


_TRAINING = Reference("train()", _prepare_training)
_PREDICTION = Reference("predict()", _prepare_prediction)

CHALLENGE_CASES = [
    *(_build_method_case(method) for method in challenge.METHODS.values() if method.controls),
    Case(
        "train, with checkpoints",
        _MANY_IMAGES,
        "images",
        bind_input(_load_images, _train_with_checkpoints),
        _TRAINING,
    ),
    Case("Classifier.predict", _MANY_IMAGES, "images", _prepare_prediction),
    Case("score, with_imperfections", _MANY_IMAGES, "images", _prepare_scoring, _PREDICTION),
    Case("save_run, run_folder", _MANY_IMAGES, "images", bind_input(_train_run, _save_run)),
    Case("load_run", _MANY_IMAGES, "images", bind_input(_write_run, challenge.load_run)),
    Case(
        "held_out",
        _MANY_IMAGES,
        "images",
        bind_input(_load_images, challenge.held_out),
        Reference("a copy of the result", lambda count: _load_images(count).train.images.copy),
    ),
    Case(
        "DataDescription",
        _MANY_IMAGES,
        "images",
        bind_input(_load_images, challenge.DataDescription.from_dataset),
    ),
    Case("run_challenge", 1, "seeds", lambda count: partial(_run_challenge, _FEW_IMAGES, count)),
    Case("leaderboard", _FEW_IMAGES, "images", bind_input(_run_challenge, challenge.leaderboard)),
    Case("run_sweep, Sweep, find_method", 2, "points", bind_input(_build_sweep, _run_sweep)),
    Case(
        "Adam.step",
        7,
        "tensors",
        partial(_prepare_optimizer_step, _build_adam),
        Reference(
            "PyTorch's fused Adam",
            partial(_prepare_optimizer_step, partial(torch.optim.Adam, fused=True)),
        ),
    ),
    Case(
        "MinMaxScaler",
        1100,
        "rows",
        bind_input(_draw_features, _scale_features),
        Reference(
            "scikit-learn", bind_input(lambda count: _draw_features(count).numpy(), minmax_scale)
        ),
    ),
    Case(
        "kl_separability",
        1100,
        "rows",
        bind_input(_draw_features, _compute_separability),
        Reference("a logarithm", lambda count: _draw_features(count).double().log),
    ),
]
COMPRESSION_CASES = [
    Case("compress, Settings", 1, "layers", lambda count: partial(_compress_model, count)),
    Case(
        "compress, more text",
        _CALIBRATION_TOKENS,
        "tokens",
        lambda count: partial(_compress_model, 1, count),
    ),
    Case(
        "evaluate",
        _EVALUATION_TOKENS,
        "tokens",
        lambda count: partial(compress.evaluate, _write_model(), _write_text(count)),
        Reference("one forward pass", _prepare_forward_pass),
    ),
    Case(
        "load_model",
        1,
        "layers",
        bind_input(_write_model, compress.load_model),
        Reference(
            "transformers",
            bind_input(_write_model, transformers.AutoModelForCausalLM.from_pretrained),
        ),
    ),
    Case("load_tokenizer", 1, "layers", bind_input(_write_model, compress.load_tokenizer)),
    Case("export_dense", 1, "layers", bind_input(_compress_model, _export_model)),
    Case("Pool.simulated", 1, "pools", lambda count: partial(_build_pool_curves, count)),
]
COMMAND_CASES = [
    _build_data_command_case("train", "qnn --epochs 1", _MANY_IMAGES, _TRAINING),
    _build_command_case(
        "predict",
        80,
        "images",
        lambda count: " ".join(map(str, [_write_run(), *write_image_files(count)])),
    ),
    _build_command_case("score", _MANY_IMAGES, "images", _write_run, _PREDICTION),
    _build_data_command_case("challenge", "--quick --method qnn --processes 1"),
    _build_data_command_case(
        "sweep", "qnn --grid learning_rate=0.02,0.2 --epochs 1 --seeds 1 --processes 1"
    ),
    _build_data_command_case("images", "--side 4 --pairs 1", image_count=32),
    Case("methods", 1, "calls", lambda count: lambda: [main(["methods"]) for _ in range(count)]),
    _build_command_case("compress", 1, "layers", _format_compress_arguments),
    _build_command_case(
        "evaluate",
        _EVALUATION_TOKENS,
        "tokens",
        lambda count: f"{_write_model()} --text {_write_text(count)} --out OUT",
    ),
]
