"""Write model directories that stock transformers loads."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors import SafetensorError
from torch import nn

from lightloom._errors import RunError
from lightloom._io import PathLike, expand_path, wrap_write_errors
from lightloom.compress._model.loading import (
    FORMAT_VERSION,
    MODELING_MODULE,
    get_low_rank_classes,
    is_compressed,
    load_model,
    load_tokenizer,
)
from lightloom.compress._model.modeling import ConcatProjections
from lightloom.compress._model.structure import MatrixSpec, build_linear
from lightloom.compress._output import move_files

# Config keys that describe the class of a model, and so are not copied to another class.
_CLASS_KEYS = (
    "model_type",
    "architectures",
    "auto_map",
    "ranks",
    "stock_classes",
    "low_rank_format",
)
_AUTO_MAP = {
    "AutoConfig": f"{MODELING_MODULE}.LowRankConfig",
    "AutoModelForCausalLM": f"{MODELING_MODULE}.LowRankForCausalLM",
}


@dataclass(frozen=True)
class StorageInfo:
    """How a model was stored: its main dtype, each tensor's dtype, and its parameters' size."""

    dtype: torch.dtype
    tensor_dtypes: dict[str, torch.dtype]
    byte_count: int

    @classmethod
    def from_model(cls, model: Any) -> Self:
        tensor_dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        byte_count = sum(parameter.nbytes for parameter in model.parameters())
        return cls(model.dtype, tensor_dtypes, byte_count)


def save_compressed_model(
    model: Any, ranks: Mapping[MatrixSpec, int], storage: StorageInfo, directory: Path
) -> None:
    """Save a model in which each matrix of `ranks` has been replaced by a pair of factors."""
    config_ranks: dict[str, list[int | None]] = {
        matrix.path: [rank] for matrix, rank in ranks.items()
    }
    for path, module in list(model.named_modules()):
        if isinstance(module, ConcatProjections):
            block_paths = [f"{path}.{index}" for index in range(len(module))]
            block_ranks = [config_ranks.pop(block_path, [None])[0] for block_path in block_paths]
            if any(block_ranks):
                config_ranks[path] = block_ranks
            else:
                model.set_submodule(path, _merge_to_linear(module))
    stock_classes = [type(model.config).__name__, type(model).__name__]
    config_class, model_class = get_low_rank_classes(*stock_classes)
    config = config_class(
        **_get_config_values(model, storage),
        ranks=config_ranks,
        stock_classes=stock_classes,
        low_rank_format=FORMAT_VERSION,
        auto_map=dict(_AUTO_MAP),
    )
    _save_as(model_class, config, model, storage, directory)


def export_dense(compressed: PathLike, out: PathLike) -> None:
    """Write a compressed model with each pair of factors multiplied out, W = PB.

    The result loads without custom code, and takes as much memory as the original model.

    Args:
        compressed: The directory that `compress` wrote, or its name on the Hugging Face Hub.
        out: A new or empty directory.

    Raises:
        RunError: If `out` is not empty or not writable, or the model is not compressed.

    Example:
        >>> from tokenizers import Tokenizer, models
        >>> from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
        >>> letters = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, []))
        >>> files = PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("tiny")
        >>> sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
        >>> sizes["max_position_embeddings"] = 4
        >>> config = LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
        >>> LlamaForCausalLM(config).save_pretrained("tiny")
        >>> record = compress("tiny", ["abc" * 30], "small", method="svd")
        >>> export_dense("small", "plain")
        >>> LlamaForCausalLM.from_pretrained("plain").num_parameters() == record.parameters_before
        True
    """
    directory = expand_path(out)
    with wrap_write_errors(directory):
        if directory.exists() and any(directory.iterdir()):
            raise RunError(f"{directory} is not empty; choose another directory")
        model = load_model(compressed)
        if not is_compressed(model.config):
            raise RunError(f"{compressed} was not compressed by Lightloom")
        tokenizer = load_tokenizer(compressed)
        storage = StorageInfo.from_model(model)
        for path in model.config.ranks:
            model.set_submodule(path, _merge_to_linear(model.get_submodule(path)))
        config_name, model_name = model.config.stock_classes
        config = getattr(transformers, config_name)(**_get_config_values(model, storage))
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as staging_directory:
            staging_path = Path(staging_directory)
            _save_as(getattr(transformers, model_name), config, model, storage, staging_path)
            tokenizer.save_pretrained(staging_path)
            move_files(staging_path, directory, last_name="config.json")


def _merge_to_linear(module: Any) -> Any:
    """Multiply out factor pairs and concatenate row blocks, to one `nn.Linear`."""
    if isinstance(module, ConcatProjections):
        blocks = [_merge_to_linear(block) for block in module]
        weight = torch.cat([block.weight for block in blocks])
        biases = [block.bias for block in blocks if block.bias is not None]
        return build_linear(weight, torch.cat(biases) if biases else None)
    if isinstance(module, nn.Sequential):
        reduce, expand = map(_merge_to_linear, module)
        weight = expand.weight.float() @ reduce.weight.float()
        return build_linear(weight.to(expand.weight), expand.bias)
    return module


def _get_config_values(model: Any, storage: StorageInfo) -> dict[str, Any]:
    values = {key: value for key, value in model.config.to_dict().items() if key not in _CLASS_KEYS}
    return values | {"dtype": storage.dtype}


def _save_as(
    model_class: Any, config: Any, model: Any, storage: StorageInfo, directory: Path
) -> None:
    """Save the weights of `model` as those of a `model_class` with `config`."""
    with torch.device("meta"):
        target = model_class(config)
    state = {
        name: value.to("cpu", storage.tensor_dtypes.get(name, storage.dtype))
        for name, value in model.state_dict().items()
    }
    target.load_state_dict(state, assign=True)
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        target.get_output_embeddings().weight = target.get_input_embeddings().weight
    try:
        target.save_pretrained(directory, save_original_format=False, is_main_process=True)
    except SafetensorError as error:
        raise RunError(f"cannot write to {directory}: {error}") from None
    # safetensors creates files that only their owner can read.
    for path in directory.glob("*.safetensors"):
        shutil.copymode(directory / "config.json", path)
    # save_pretrained would refuse the harmless inconsistencies that published configs have.
    model.generation_config.to_json_file(directory / "generation_config.json")
