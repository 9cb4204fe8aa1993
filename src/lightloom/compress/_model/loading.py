"""Load models and tokenizers. Code that comes with a model runs only with `trust_remote_code`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError

from lightloom._errors import RunError
from lightloom._io import PathLike, expand_path, write_atomically
from lightloom._parameters import format_parameter
from lightloom.compress._arguments import resolve_model_name
from lightloom.compress._model import modeling

FORMAT_VERSION = 1
MODELING_MODULE = "modeling_low_rank"

_MAX_CAUSE_LENGTH = 300
_LOAD_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
    RuntimeError,
    SafetensorError,
    StrictDataclassError,
)


def load_model(
    name: PathLike, dtype: torch.dtype | None = None, trust_remote_code: bool = False
) -> Any:
    """Load a causal language model, compressed or not, in evaluation mode.

    A compressed model is built from Lightloom's installed classes, so the Python file in its
    directory does not run. Its `save_pretrained` writes that file again.

    Args:
        name: A model directory, or the name of a model on the Hugging Face Hub.
        dtype: The dtype of the weights. Default: as they are stored.
        trust_remote_code: Allow Python code that comes with the model to run.

    Returns:
        A `transformers.PreTrainedModel`.

    Raises:
        RunError: If the model is missing, incomplete, not stored as safetensors, or needs code
            that is not trusted.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
        >>> config = LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
        >>> LlamaForCausalLM(config).save_pretrained("tiny")
        >>> load_model("tiny")(torch.tensor([[0, 1]])).logits.shape
        torch.Size([1, 2, 3])
    """
    config = load_config(name, trust_remote_code)
    model_class: Any = transformers.AutoModelForCausalLM
    if is_compressed(config):
        _, model_class = get_low_rank_classes(*config.stock_classes)
    with _wrap_load_errors(name) as location:
        model, loading_info = model_class.from_pretrained(
            location,
            dtype=dtype or "auto",
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise ValueError(
                f"its files lack {len(missing_keys)} weights, such as {missing_keys[0]}"
            )
    return model.eval()


def load_tokenizer(name: PathLike, trust_remote_code: bool = False) -> Any:
    """Load the tokenizer of a model, compressed or not.

    Args:
        name: A model directory, or the name of a model on the Hugging Face Hub.
        trust_remote_code: Allow Python code that comes with the tokenizer to run.

    Returns:
        A `transformers.PreTrainedTokenizerBase`.

    Raises:
        RunError: If the model or its tokenizer is missing, or needs code that is not trusted.

    Example:
        >>> from tokenizers import Tokenizer, models
        >>> from transformers import LlamaConfig, PreTrainedTokenizerFast
        >>> letters = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, []))
        >>> files = PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("tiny")
        >>> LlamaConfig(vocab_size=3).save_pretrained("tiny")
        >>> load_tokenizer("tiny")("cab").input_ids
        [2, 0, 1]
    """
    config = load_config(name, trust_remote_code)
    with _wrap_load_errors(name) as location:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            location, config=config, trust_remote_code=trust_remote_code
        )
        # If the files are missing, transformers returns a tokenizer of special tokens only.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError("it has no tokenizer files")
    return tokenizer


def load_config(name: PathLike, trust_remote_code: bool = False) -> Any:
    """Load the config of a model, compressed or not."""
    with _wrap_load_errors(name) as location:
        values, _ = transformers.PreTrainedConfig.get_config_dict(location)
        if "low_rank_format" not in values:
            return transformers.AutoConfig.from_pretrained(
                location, trust_remote_code=trust_remote_code
            )
        if (version := values["low_rank_format"]) != FORMAT_VERSION:
            raise ValueError(f"low_rank_format must be {FORMAT_VERSION}, got {version!r}")
        bases = (transformers.PreTrainedConfig, transformers.PreTrainedModel)
        for class_name, base in zip(values["stock_classes"], bases, strict=True):
            if not issubclass(getattr(transformers, class_name, object), base):
                raise ValueError(f"transformers has no {base.__name__} called {class_name}")
        config_class, _ = get_low_rank_classes(*values["stock_classes"])
        return config_class.from_pretrained(location)


def load_meta_model(name: PathLike, trust_remote_code: bool) -> Any:
    """Build the model on the meta device, to refuse it before its weights are downloaded."""
    config = load_config(name, trust_remote_code)
    if is_compressed(config):
        raise RunError(f"{name} is already compressed; give the original model")
    if getattr(config, "quantization_config", None):
        raise RunError(f"{name} is already quantised; give the original model")
    config_class = type(config)
    is_stock = getattr(transformers, config_class.__name__, None) is config_class
    if not is_stock or config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise RunError(
            f"{config.model_type} models are not supported: "
            "expected a causal model built into transformers"
        )
    with _wrap_load_errors(name), torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def is_compressed(config: Any) -> bool:
    return hasattr(config, "low_rank_format")


@cache
def get_low_rank_classes(config_name: str, model_name: str) -> tuple[Any, Any]:
    """Return the low-rank config and model classes. Saving either writes their source file too."""
    config_class, model_class = modeling.create_low_rank_classes(config_name, model_name)
    source = (
        f"{inspect.getsource(modeling)}\n\n"
        "LowRankConfig, LowRankForCausalLM = create_low_rank_classes(\n"
        f'    "{config_name}", "{model_name}"\n'
        ")\n"
    )
    stock_config_class = getattr(transformers, config_name)

    def save_pretrained(config: Any, save_directory: PathLike, *args: Any, **kwargs: Any) -> None:
        directory = Path(save_directory)
        directory.mkdir(parents=True, exist_ok=True)
        write_atomically(directory / f"{MODELING_MODULE}.py", source.encode())
        stock_config_class.save_pretrained(config, directory, *args, **kwargs)

    # Only for the installed classes: transformers itself copies a file that it has imported.
    config_class.save_pretrained = save_pretrained
    return config_class, model_class


def compute_model_fingerprint(name: PathLike) -> str:
    """Return text that changes when the model's files do. Checkpoint keys hash it."""
    directory = expand_path(name)
    if not directory.is_dir():
        config_path = Path(transformers.utils.cached_file(name, "config.json"))
        return f"{name}@{config_path.parent.name}"
    paths = [directory / "config.json", *sorted(directory.glob("*.safetensors"))]
    return str([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths])


@contextmanager
def _wrap_load_errors(name: PathLike) -> Iterator[str]:
    """Yield the argument for `from_pretrained`, and convert its errors to `RunError`."""
    location = resolve_model_name(name)
    try:
        yield location
    except RunError:
        raise
    except _LOAD_ERRORS as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        if "trust_remote_code" in str(error):
            option = format_parameter("trust_remote_code", True)
            cause = f"it comes with code of its own; read that code, and allow it with {option}"
        raise RunError(f"cannot open the model {location}: {cause}") from None
