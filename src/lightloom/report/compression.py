"""The report of a compression run: sizes, perplexity, speed, losses and ranks."""

from lightloom._io import PathLike, open_output_directory, write_files
from lightloom.compress import Record
from lightloom.report._page import (
    CLASSICAL_COLOUR,
    PHOTONIC_COLOUR,
    Block,
    EmbeddedImage,
    Section,
    Table,
    create_figure,
    embed_svg,
    format_number,
    render_page,
)
from lightloom.report._spreadsheet import render_csv

_RANK_COLUMNS = ("path", "layer", "outputs", "inputs", "rank")


def build_report_files(record: Record) -> dict[str, bytes]:
    """Return the contents of `ranks.csv` and `report.html`, by name."""
    sections = [
        _build_result_section(record),
        _build_loss_section(record),
        _build_rank_section(record),
        _build_settings_section(record),
    ]
    rows = [[getattr(factor, name) for name in _RANK_COLUMNS] for factor in record.factors]
    return {
        "ranks.csv": render_csv([_RANK_COLUMNS, *rows]),
        "report.html": render_page(f"Compression of {record.model}", sections),
    }


def write_report(record: Record, folder: PathLike, *, overwrite: bool = False) -> None:
    """Write `report.html` and `ranks.csv` for a compressed model.

    Args:
        record: The result of `compress`.
        folder: The output directory, such as that of the compressed model.
        overwrite: Replace those two files if they exist.

    Raises:
        RunError: If the directory is in use, is not writable or belongs to another command, or if
            it holds one of the files and `overwrite` is not set.

    Example:
        >>> from pathlib import Path
        >>> from tokenizers import Tokenizer, models
        >>> from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
        >>> from lightloom.compress import compress
        >>> letters = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, []))
        >>> files = PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("tiny")
        >>> sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
        >>> sizes["max_position_embeddings"] = 4
        >>> config = LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
        >>> LlamaForCausalLM(config).save_pretrained("tiny")
        >>> write_report(compress("tiny", ["abc" * 30], "small", method="svd"), "small")
        >>> Path("small/ranks.csv").read_text().splitlines()[0]
        'path,layer,outputs,inputs,rank'
    """
    files = build_report_files(record)
    with open_output_directory(
        "compress", folder, files, overwrite=overwrite, reentrant=True
    ) as directory:
        write_files(directory, files, overwrite=overwrite)


def _build_result_section(record: Record) -> Section:
    speed_before = record.tokens_per_second_before
    speed_after = record.tokens_per_second
    # The label, both values, and the number of decimals.
    comparisons = [
        ("Parameters", record.parameters_before, record.parameters, 0),
        ("Weights, MB", record.bytes_before / 1e6, record.bytes / 1e6, 1),
        ("Perplexity", record.perplexity_before, record.perplexity, 2),
        ("Tokens read per second", speed_before.prompt, speed_after.prompt, 0),
        ("Tokens generated per second", speed_before.generation, speed_after.generation, 1),
    ]
    rows = [
        [
            label,
            format_number(before, decimals),
            format_number(after, decimals),
            f"{after / before:.2f}x",
        ]
        for label, before, after, decimals in comparisons
    ]
    notes = [
        f"{record.method}, preset {record.preset}, seed {record.seed}, on {record.device} in "
        f"{record.precision}. Perplexity is on the last {record.validation_tokens:,} tokens. "
        "No weight was fitted to them, but they are in-domain and were used to select checkpoints: "
        "judge the model with lightloom evaluate, on other text."
    ]
    if record.settings.gain != "none":
        notes.append(
            "The gains are folded into the factors and add no expressivity. The methods "
            "optimised-svd, free-gain and frozen-gain are their classical baselines."
        )
    if record.pool is not None:
        notes.append(f"Pool: {record.pool}.")
    return Section("Result", [Table(["", "Dense", "Compressed", "Ratio"], rows), *notes])


def _build_loss_section(record: Record) -> Section:
    blocks: list[Block] = []
    if record.stage1:
        blocks.append(_plot_layerwise_losses(record))
    if record.stage2:
        blocks.append(_plot_distillation_losses(record))
    return Section("Losses", blocks or ["This method does not train."])


def _plot_layerwise_losses(record: Record) -> EmbeddedImage:
    layers = list(record.stage1)
    losses = [[checkpoint.loss for checkpoint in history] for history in record.stage1.values()]
    figure = create_figure(5.8, 3.2)
    axes = figure.subplots()
    axes.plot(layers, [values[0] for values in losses], "o", c=CLASSICAL_COLOUR, label="Start")
    axes.plot(layers, [min(values) for values in losses], "o", c=PHOTONIC_COLOUR, label="Kept")
    axes.set(xlabel="Layer", ylabel="Validation loss", yscale="log")
    axes.legend()
    return embed_svg(figure, f"Stage I: {record.settings.local_steps:,} steps for each MLP.")


def _plot_distillation_losses(record: Record) -> EmbeddedImage:
    steps = range(1, len(record.stage2) + 1)
    cross_entropies = [step.cross_entropy for step in record.stage2]
    distillation_losses = [step.distillation for step in record.stage2]
    figure = create_figure(5.8, 3.2)
    axes = figure.subplots()
    axes.plot(steps, cross_entropies, c=CLASSICAL_COLOUR, label="Cross-entropy")
    axes.plot(steps, distillation_losses, c=PHOTONIC_COLOUR, label="Distillation")
    axes.set(xlabel="Step", ylabel="Training loss")
    axes.legend()
    caption = (
        f"Stage II, taught by {record.teacher or 'the dense model'}. "
        f"Perplexity before it: {record.perplexity_before_stage2:,.2f}."
    )
    return embed_svg(figure, caption)


def _build_rank_section(record: Record) -> Section:
    roles = list(dict.fromkeys(factor.role for factor in record.factors))
    ranks = {(factor.layer, factor.role): str(factor.rank) for factor in record.factors}
    layers = sorted({layer for layer, _ in ranks})
    rows = [[str(layer), *(ranks.get((layer, role), "") for role in roles)] for layer in layers]
    table = Table(["Layer", *roles], rows)
    return Section("Ranks", ["Matrices without a rank are unchanged.", table])


def _build_settings_section(record: Record) -> Section:
    rows = [[name, str(value)] for name, value in record.settings.model_dump().items()]
    return Section("Settings", [Table(["Setting", "Value"], rows, text_column_count=2)])
