"""CSV output in which a user's text stays text, in a spreadsheet and on a terminal."""

import csv
import io
import re
from collections.abc import Iterable
from typing import TextIO

from lightloom._errors import escape_controls

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA_PREFIX = re.compile(r"\s*[-+=@＝＋－＠]")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?")
_SAFE_WITHOUT_QUOTES = re.compile(r"[\w./-]*")


def write_row(file: TextIO, cells: Iterable[str]) -> None:
    texts = [_escape_cell(cell) for cell in cells]
    # A spreadsheet may also split at semicolons or spaces, so commas are not the only hazard.
    is_safe = all(map(_SAFE_WITHOUT_QUOTES.fullmatch, texts))
    writer = csv.writer(
        file, quoting=csv.QUOTE_MINIMAL if is_safe else csv.QUOTE_ALL, lineterminator="\n"
    )
    writer.writerow(texts)


def render_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Return the contents of a CSV file. None gives an empty cell."""
    buffer = io.StringIO()
    for row in rows:
        write_row(buffer, ["" if cell is None else str(cell) for cell in row])
    return buffer.getvalue().encode()


def _escape_cell(cell: str) -> str:
    text = _CONTROL_CHARACTER.sub(lambda match: escape_controls(match[0]), cell)
    return f"'{text}" if _FORMULA_PREFIX.match(text) and not _NUMBER.fullmatch(text) else text
