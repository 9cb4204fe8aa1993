"""Text for language models: plain files, JSON Lines, and Hugging Face data sets."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from lightloom._io import PathLike, expand_path
from lightloom._parameters import format_parameter
from lightloom.data._dataset import DataError
from lightloom.data._files import get_unpacked_name, read_lines

_HUB_PREFIX = "hf:"
_DEFAULT_FIELDS = ("text", "content", "messages")
_SHUFFLE_SEED = 7
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_BINARY_SUFFIXES = (".pdf", ".docx", ".rtf", ".zip", ".zst", ".bz2", ".xz")
_MAX_LISTED_FIELDS = 20


def read_text(
    source: PathLike,
    *,
    field: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    documents: int | None = None,
) -> Iterator[str]:
    r"""Read a text corpus lazily. Documents are separated by a blank line.

    Args:
        source: A plain text file; a .jsonl, .ndjson or .json file with one record on each line;
            either of these gzipped; or "hf:" and the name or directory of a Hugging Face data set.
        field: The field of each record that holds text or chat messages. By default "text",
            "content" or "messages".
        subset: The configuration of a Hugging Face data set.
        split: The split of a Hugging Face data set. By default, its only one.
        documents: The number of records to keep, drawn as `datasets` shuffles them with seed 7.
            By default, all in their own order.

    Returns:
        An iterator of strings whose concatenation is the text.

    Raises:
        DataError: If the source is missing, empty or not text, or if an argument does not apply
            to it. A malformed later record raises when the iterator reaches it.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("corpus.jsonl").write_text('{"text": "One."}\n{"text": "Two."}\n')
        >>> "".join(read_text("corpus.jsonl"))
        'One.\n\nTwo.'
    """
    if documents is not None and documents < 1:
        raise DataError(f"{format_parameter('documents')} must be at least 1, got {documents}")
    name = os.fspath(source)
    if name.startswith(_HUB_PREFIX):
        records = _read_hub_records(name, subset, split)
    else:
        path = expand_path(name)
        if subset is not None or split is not None:
            raise DataError(
                f"{name}: {format_parameter('subset')} and {format_parameter('split')} apply to "
                f"{_HUB_PREFIX} data sets, not to files"
            )
        if get_unpacked_name(path).endswith(_TABLE_SUFFIXES + _BINARY_SUFFIXES):
            raise DataError(
                f"{name}: not plain text or JSON Lines; "
                f"for tables, pass their directory as {_HUB_PREFIX}DIRECTORY"
            )
        if not get_unpacked_name(path).endswith(_JSON_LINES_SUFFIXES):
            if field is not None or documents is not None:
                raise DataError(
                    f"{name}: a plain file has no fields or documents; "
                    "JSON Lines must end in .jsonl"
                )
            return _check_not_empty(name, _read_text_lines(path))
        records = read_records(path)
    texts: Iterable[str] = (_extract_text(origin, record, field) for origin, record in records)
    if documents is not None:
        all_texts = list(texts)
        order = np.random.default_rng(_SHUFFLE_SEED).permutation(len(all_texts))
        texts = [all_texts[index] for index in order[:documents]]
    chunks = (f"\n\n{text}" if index else text for index, text in enumerate(texts))
    return _check_not_empty(name, chunks)


def read_records(path: Path) -> Iterator[tuple[str, object]]:
    """Yield the origin (file and line) and the value of each record of a JSON Lines file."""
    for line_number, line in enumerate(_read_text_lines(path), 1):
        if not line.strip():
            continue
        origin = f"{path}, line {line_number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise DataError(f"{origin}: expected one JSON record on each line ({cause})") from None
        yield origin, record


def _check_not_empty(name: str, chunks: Iterator[str]) -> Iterator[str]:
    """Read up to the first word now, so that a bad source fails before any slow work starts."""
    head = []
    for chunk in chunks:
        head.append(chunk)
        if chunk.strip():
            return chain(head, chunks)
    raise DataError(f"{name}: holds no text")


def _read_text_lines(path: Path) -> Iterator[str]:
    for line_number, line in enumerate(read_lines(path), 1):
        if "\0" in line:
            raise DataError(
                f"{path}, line {line_number}: holds a zero byte, so it is not UTF-8 text; "
                "save it in UTF-8"
            )
        # Other line endings would be tokenised differently.
        yield line.replace("\r\n", "\n").replace("\r", "\n")


def _extract_text(origin: str, record: object, field: str | None) -> str:
    value = record[_find_field(origin, record, field)] if isinstance(record, dict) else record
    if isinstance(value, list) and all(map(_is_chat_message, value)):
        value = "\n\n".join(message["content"] for message in value)
    if not isinstance(value, str):
        actual = "null" if value is None else type(value).__name__
        raise DataError(
            f"{origin}: expected one record that holds text or chat messages, got {actual}"
        )
    # JSON can encode half of a surrogate pair, which no tokenizer accepts.
    return value.encode(errors="replace").decode()


def _is_chat_message(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("content"), str)


def _find_field(origin: str, record: dict[str, object], field: str | None) -> str:
    """Return `field`, or else the first of the default fields that is present, in any case."""
    if field is None:
        matches = [key for name in _DEFAULT_FIELDS for key in record if key.lower() == name]
    else:
        matches = [field] if field in record else []
    if not matches:
        expected = " or ".join(_DEFAULT_FIELDS) if field is None else field
        actual = ", ".join(list(record)[:_MAX_LISTED_FIELDS]) or "none"
        raise DataError(
            f"{origin}: no field {expected}; "
            f"pass one of its fields as {format_parameter('field')}: {actual}"
        )
    return matches[0]


def _read_hub_records(
    name: str, subset: str | None, split: str | None
) -> Iterator[tuple[str, object]]:
    try:
        import datasets
    except ImportError:
        raise DataError(
            f"{name}: data sets need Lightloom's llm extra: pip install '.[llm]' in its clone"
        ) from None
    # Not `expand_path`: a Path would rewrite the separators of a repository name.
    location = os.path.expanduser(name.removeprefix(_HUB_PREFIX))
    try:
        splits = datasets.load_dataset(location, subset, streaming=True)
        if split not in splits and (split is not None or len(splits) > 1):
            raise ValueError(
                f"pass one of its splits as {format_parameter('split')}: {', '.join(splits)}"
            )
        for row_number, record in enumerate(splits[split or next(iter(splits))], 1):
            yield f"{name}, row {row_number}", record
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise DataError(f"{name}: {' '.join(str(error).split())}") from None
