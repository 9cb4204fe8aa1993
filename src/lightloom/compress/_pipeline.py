"""A compression run: check the inputs, fit the factors, then save, measure and publish."""

import gc
import hashlib
import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightloom._devices import DeviceLike
from lightloom._io import RESULT, PathLike, expand_path, wrap_write_errors, write_files
from lightloom.compress._arguments import resolve_settings
from lightloom.compress._checkpoints import CheckpointStore
from lightloom.compress._context import CompressionContext
from lightloom.compress._evaluation import compute_perplexity, measure_throughput
from lightloom.compress._inputs import RunInputs, prepare_inputs
from lightloom.compress._model.decoder import Decoder
from lightloom.compress._model.export import StorageInfo, export_dense, save_compressed_model
from lightloom.compress._model.loading import compute_model_fingerprint, load_model
from lightloom.compress._model.structure import count_parameters
from lightloom.compress._output import ModelDirectory
from lightloom.compress._pool import Pool
from lightloom.compress._process_group import ProcessGroup, select_matmul_dtype
from lightloom.compress._records import (
    FactoredMatrix,
    ProgressCallback,
    Record,
    Stage1Validation,
    Stage2Losses,
    Throughput,
    ignore_progress,
)
from lightloom.compress._settings import Settings
from lightloom.compress._tokens import TextSource
from lightloom.compress._training.distillation import ExternalTeacher
from lightloom.compress._training.stages import FitResult, fit_model


def compress(
    model: PathLike,
    text: TextSource,
    out: PathLike,
    *,
    remove: float = 0.2,
    method: str = "quloc",
    preset: str = "tuned",
    settings: Mapping[str, object] | None = None,
    teacher: PathLike | None = None,
    pool: Pool | None = None,
    seed: int = 0,
    device: DeviceLike | None = None,
    dense: bool = False,
    checkpoints: PathLike | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    on_progress: ProgressCallback = ignore_progress,
    report: Callable[[Record], Mapping[str, bytes]] = lambda _: {},
) -> Record | None:
    """Replace matrices of a causal language model by low-rank factors, and save the result.

    If the run is interrupted, the same call resumes it and gives the same weights.

    Args:
        model: A model directory, or the name of a model on the Hugging Face Hub.
        text: The text to fit on: a source for `lightloom.data.read_text`, or strings to
            concatenate. Its end is the validation set.
        out: The directory of the compressed model and its `result.json`.
        remove: The minimum fraction of all parameters to remove.
        method: A key of `METHODS`. It changes some of the preset's settings.
        preset: A key of `PRESETS`.
        settings: Further changes, by the names of the fields of `Settings`.
        teacher: Stage II's teacher, a model with the same tokenizer. Default: the dense model.
        pool: Compute the gains from this pool's curves, not from a simulated circuit.
        seed: The seed of the gains and of the batch order.
        device: Default: a GPU if there is one.
        dense: Also write the result of `export_dense` to the subdirectory `dense` of `out`.
        checkpoints: A directory that keeps the checkpoints after the run, for other runs to share.
            Default: a subdirectory of `out`, which is deleted when the run finishes.
        trust_remote_code: Allow Python code that comes with a tokenizer or a teacher to run.
        overwrite: Replace a compressed model in `out`, once the new one is complete.
        on_progress: Called with a `Progress` after each step of each stage.
        report: Returns more files for `out` by name, as
            `lightloom.report.compression.build_report_files` does.

    Returns:
        The record of the run. Under `accelerate launch`, all processes but the first return None.

    Raises:
        RunError: If an option is invalid, the model is not supported, the text is too short, `out`
            is in use or holds other files, or training diverges.
        DataError: If the text cannot be read.

    Example:
        >>> from tokenizers import Tokenizer, models
        >>> from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
        >>> letters = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, []))
        >>> files = PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("tiny")
        >>> sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
        >>> sizes["max_position_embeddings"] = 4
        >>> config = LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
        >>> LlamaForCausalLM(config).save_pretrained("tiny")
        >>> settings = {"local_steps": 1, "steps": 1}
        >>> record = compress("tiny", ["abc" * 30], "small", remove=0.3, settings=settings)
        >>> record.parameters_before, record.removed >= 0.3
        (712, True)

    References:
        "QuLoC: Photonic Quantum-Assisted Low-Rank LLM Compression" (2026). The baselines are from
        "Language model compression with weighted low-rank factorization" (FWSVD), "ASVD:
        Activation-aware Singular Value Decomposition for Compressing Large Language Models",
        "SVD-LLM: Truncation-aware Singular Value Decomposition for Large Language Model
        Compression" and "Swift-SVD: Theoretical Optimality Meets Practical Efficiency in Low-Rank
        LLM Compression".
    """
    start_time = time.monotonic()
    processes = ProcessGroup(device)
    changes = settings or {}
    method, run_settings = resolve_settings(
        method,
        preset,
        changes,
        remove=remove,
        has_pool=pool is not None,
        has_teacher=teacher is not None,
    )
    output = ModelDirectory(out)
    store_path = output.checkpoint_path if checkpoints is None else expand_path(checkpoints)
    with output.lock(overwrite=overwrite) if processes.is_main_process else nullcontext():
        # A run that 0.3.0 started keeps its windows, so that its checkpoints stay valid.
        is_legacy_run = "bos" not in changes and output.has_legacy_run(store_path)
        if is_legacy_run:
            run_settings = run_settings.changed(bos="text")
        inputs = prepare_inputs(
            model,
            text,
            run_settings,
            remove=remove,
            teacher=teacher,
            process_count=processes.size,
            trust_remote_code=trust_remote_code,
        )
        run = _CompressionRun(
            model=model,
            teacher=teacher,
            method=method,
            preset=preset,
            settings=run_settings,
            seed=seed,
            pool=pool,
            inputs=inputs,
            processes=processes,
            dtype=select_matmul_dtype(run_settings.precision, processes.device),
            trust_remote_code=trust_remote_code,
            on_progress=on_progress if processes.is_main_process else ignore_progress,
        )
        decoder, storage = run.load_decoder()
        # Nothing is written until every process has accepted the inputs.
        processes.barrier()
        if processes.is_main_process and not is_legacy_run:
            output.create_checkpoint_directory()
        fit_result = run.fit(decoder, store_path)
        if not processes.is_main_process:
            return None

        staging_path = output.staging_path
        output.clear_staging()
        with wrap_write_errors(output.path):
            _fold_gains(decoder, fit_result)
            save_compressed_model(decoder.model, fit_result.ranks, storage, staging_path)
            inputs.tokenizer.save_pretrained(staging_path)
        # Free the trained model before other copies are loaded.
        del decoder
        gc.collect()
        if dense:
            export_dense(staging_path, staging_path / "dense")
        record = run.measure_result(fit_result, staging_path, storage.byte_count, start_time)
        files = {**report(record), RESULT: record.model_dump_json(indent=2).encode()}
        write_files(staging_path, files)
        output.publish()
    return record


@dataclass(frozen=True)
class _ModelMeasurements:
    parameter_count: int
    perplexity: float
    throughput: Throughput


@dataclass(frozen=True)
class _CompressionRun:
    """The checked arguments of `compress`, and those of its steps that load a model."""

    model: PathLike
    teacher: PathLike | None
    method: str
    preset: str
    settings: Settings
    seed: int
    pool: Pool | None
    inputs: RunInputs
    processes: ProcessGroup
    dtype: torch.dtype
    trust_remote_code: bool
    on_progress: ProgressCallback

    def load_decoder(self) -> tuple[Decoder, StorageInfo]:
        """Load the dense model, and check that it can run one layer at a time."""
        network = load_model(self.model).to(self.processes.device)
        storage = StorageInfo.from_model(network)
        if self.dtype == torch.float32:
            network = network.float()
        return Decoder(network, self.dtype), storage

    def fit(self, decoder: Decoder, store_path: Path) -> FitResult:
        """Run all stages on `decoder`, with checkpoints in `store_path`."""
        inputs = self.inputs
        with wrap_write_errors(store_path):
            store_path.mkdir(parents=True, exist_ok=True)
        context = CompressionContext(
            decoder=decoder,
            settings=self.settings,
            windows=inputs.windows,
            processes=self.processes,
            store=CheckpointStore(store_path, self.processes, *self._list_key_parts(decoder)),
            seed=self.seed,
            pool=self.pool,
            on_progress=self.on_progress,
        )
        teacher = None
        if self.teacher is not None:
            fingerprint = compute_model_fingerprint(self.teacher)
            teacher = ExternalTeacher(fingerprint, partial(self._load_for_inference, self.teacher))
        return fit_model(context, inputs.matrices, inputs.target, inputs.vocabulary_size, teacher)

    def measure_result(
        self, fit_result: FitResult, compressed_path: Path, dense_bytes: int, start_time: float
    ) -> Record:
        """Measure both models as a user would load them, one directly after the other."""
        compressed_bytes = StorageInfo.from_model(load_model(compressed_path)).byte_count
        before = self._measure_model(self.model)
        after = self._measure_model(compressed_path)
        return Record(
            model=os.fspath(self.model),
            method=self.method,
            preset=self.preset,
            seed=self.seed,
            teacher=None if self.teacher is None else os.fspath(self.teacher),
            pool=None if self.pool is None else _describe_pool(self.pool),
            parameters=after.parameter_count,
            parameters_before=before.parameter_count,
            removed=1 - after.parameter_count / before.parameter_count,
            bytes=compressed_bytes,
            bytes_before=dense_bytes,
            perplexity=after.perplexity,
            perplexity_before=before.perplexity,
            perplexity_before_stage2=fit_result.perplexity_before_stage2,
            tokens_per_second=after.throughput,
            tokens_per_second_before=before.throughput,
            text_tokens=len(self.inputs.tokens),
            calibration_tokens=self.inputs.windows.calibration.numel(),
            validation_tokens=self.inputs.windows.validation.numel(),
            seconds=time.monotonic() - start_time,
            device=str(self.processes.device),
            precision=str(self.dtype).removeprefix("torch."),
            processes=self.processes.size,
            settings=self.settings,
            factors=_list_factors(fit_result),
            stage1=_list_stage1_validations(fit_result),
            stage2=[
                Stage2Losses(cross_entropy=cross_entropy, distillation=distillation)
                for cross_entropy, distillation in fit_result.stage2
            ],
        )

    def _measure_model(self, name: PathLike) -> _ModelMeasurements:
        network = self._load_for_inference(name)
        windows = self.inputs.windows
        return _ModelMeasurements(
            count_parameters(network),
            compute_perplexity(network, windows.validation, windows.first_target, self.on_progress),
            measure_throughput(network),
        )

    def _load_for_inference(self, name: PathLike) -> Any:
        return load_model(name, self.dtype, self.trust_remote_code).to(self.processes.device)

    def _list_key_parts(self, decoder: Decoder) -> list[object]:
        """List what every checkpoint of the run depends on."""
        token_digest = hashlib.sha256(self.inputs.tokens.numpy().data).hexdigest()
        key_parts: list[object] = [
            compute_model_fingerprint(self.model),
            (token_digest, self.inputs.windows.validation.shape),
            str(self.dtype),
        ]
        # The next parts are absent where they change nothing, so those keys equal 0.3.0's.
        if self.inputs.bos_tokens:
            key_parts.append({"bos": self.inputs.bos_tokens})
        # For these models, the checkpoints of 0.3.0 hold wrong values and must not be reused.
        if decoder.has_token_arguments or decoder.shares_kv or decoder.soft_cap is not None:
            key_parts.append({"replay": 2})
        return key_parts


def _fold_gains(decoder: Decoder, fit_result: FitResult) -> None:
    for matrix in fit_result.ranks:
        decoder.model.set_submodule(matrix.path, decoder.get_module(matrix).fold_gain())


def _describe_pool(pool: Pool) -> str:
    return f"{pool.device} ({'measured' if pool.measured else 'simulated'})"


def _list_factors(fit_result: FitResult) -> list[FactoredMatrix]:
    return [
        FactoredMatrix(
            path=matrix.path,
            layer=matrix.layer,
            role=matrix.role,
            outputs=matrix.out_features,
            inputs=matrix.in_features,
            rank=rank,
        )
        for matrix, rank in fit_result.ranks.items()
    ]


def _list_stage1_validations(fit_result: FitResult) -> dict[int, list[Stage1Validation]]:
    return {
        layer: [
            Stage1Validation(
                step=int(step), loss=loss, gate_distance=None if math.isnan(distance) else distance
            )
            for step, loss, distance in history
        ]
        for layer, history in fit_result.stage1.items()
    }
