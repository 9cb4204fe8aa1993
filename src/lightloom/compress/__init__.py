"""Low-rank compression of language models: QuLoC, its classical ablations, and baselines.

Names are imported on first use, so that a command checks its arguments before PyTorch loads.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if not (find_spec("transformers") and find_spec("accelerate")):
    raise ModuleNotFoundError(
        "language models need Lightloom's llm extra: pip install '.[llm]' in its clone"
    )

from lightloom._errors import RunError
from lightloom.compress._arguments import TASKS
from lightloom.compress._arguments import check_evaluation_options as check_evaluation_options
from lightloom.compress._arguments import check_model_exists as check_model_exists
from lightloom.compress._arguments import resolve_model_name as resolve_model_name
from lightloom.compress._arguments import resolve_settings as resolve_settings
from lightloom.compress._output import check_model_directory as check_model_directory
from lightloom.compress._records import Evaluation, Progress, Record
from lightloom.compress._settings import METHODS, PRESETS, Settings

if TYPE_CHECKING:
    from lightloom.compress._evaluation import evaluate
    from lightloom.compress._model.export import export_dense
    from lightloom.compress._model.loading import load_model, load_tokenizer
    from lightloom.compress._pipeline import compress
    from lightloom.compress._pool import Pool
    from lightloom.compress._process_group import select_matmul_dtype as select_matmul_dtype

__all__ = [
    "METHODS",
    "PRESETS",
    "TASKS",
    "Evaluation",
    "Pool",
    "Progress",
    "Record",
    "RunError",
    "Settings",
    "compress",
    "evaluate",
    "export_dense",
    "load_model",
    "load_tokenizer",
]

_LAZY_MODULES = {
    "Pool": "_pool",
    "compress": "_pipeline",
    "evaluate": "_evaluation",
    "export_dense": "_model.export",
    "load_model": "_model.loading",
    "load_tokenizer": "_model.loading",
    "select_matmul_dtype": "_process_group",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted(globals().keys() | _LAZY_MODULES.keys())
