"""CSV files with one image in each row: as one column for each pixel, or as a bracketed list."""

import csv
import re
import reprlib
import struct
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from lightloom._parameters import format_parameter
from lightloom.data._dataset import MISSING_VALUE, DataError, Examples, format_names, parse_label
from lightloom.data._files import check_image_count, check_pixel_count, read_lines
from lightloom.data._pixels import Shape, infer_row_shape

_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 100
_LABEL_NAMES = ("label", "labels", "class", "target", "digit", "category", "y")
# A label and the pixels of a 2×2 image.
_MIN_COLUMN_COUNT = 5
_FLOAT32_BYTES = 4

_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?")
_JSON_NUMBER = re.compile(r"\s*-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?\s*")
# A number as a spreadsheet may display it: with digit groups, a currency or a percent sign.
_FORMATTED_NUMBER = re.compile(
    r"[-+−(]?[$€£]?\s?[.,]?[0-9][0-9.,'\s]*(e[-+]?[0-9]+)?\s?[%$€£]?\)?", re.IGNORECASE
)
_DIGITS = re.compile(r"[0-9]{1,9}")
# The names that pandas, R, spreadsheets and Kaggle give a column of row numbers.
_INDEX_NAME = re.compile(r"unnamed: [0-9.]+|level_0|(image|img|row|sample)?[ _.-]?(id|idx|index)")


def read_csv(path: Path, image_size: Shape | None, ignore_columns: Collection[str]) -> Examples:
    """Read a CSV file, and refuse one with numeric columns that would be dropped."""
    table = _find_table(path, frozenset(map(_normalise_name, ignore_columns)))
    has_lists = "image" in table.candidate_columns.values()
    parser = _PixelListParser(table) if has_lists else _PixelColumnParser(table)
    unused_columns = _UnusedColumns(table, parser.columns)
    pixels = bytearray()
    labels: list[str] = []
    origins: list[str] = []
    shape = (0, 0)
    for row in table.read_rows(parser.joined_columns):
        origin, cells, _ = row
        image = parser.pack_pixels(row)
        pixel_count = len(image) // _FLOAT32_BYTES
        if not labels:
            shape = infer_row_shape(origin, pixel_count, image_size)
        elif pixel_count != shape[0] * shape[1]:
            raise DataError(
                f"{origin}: the image has {pixel_count} pixels, "
                f"but the rows above have {shape[0] * shape[1]}"
            )
        pixels += image
        labels.append(parse_label(origin, cells[table.label_column]))
        origins.append(origin)
        unused_columns.add_row(cells)
        check_pixel_count(path, len(labels), shape)
    unused_columns.check_not_numeric()
    images = np.frombuffer(pixels, dtype=np.float32).reshape(-1, *shape)
    return Examples(images, labels, origins, has_text_labels=True)


class _Row(NamedTuple):
    origin: str
    cells: list[str]
    """Padded to the table's width."""
    joined_text: str | None = None
    """The text of a range of columns, with its separators. Their `cells` are then empty."""


@dataclass(frozen=True)
class _CsvTable:
    """The dialect and the columns of a CSV file."""

    path: Path
    separator: str
    skipped_line_count: int
    """The number of lines above the first row, including the header."""
    names: list[str]
    """The normalised name of each column."""
    label_column: int
    ignored_names: frozenset[str] = frozenset()

    @property
    def header_origin(self) -> str:
        return f"{self.path}, line {self.skipped_line_count}"

    @property
    def candidate_columns(self) -> dict[int, str]:
        """The names of the columns that could hold pixels, by index."""
        return {
            column: name
            for column, name in enumerate(self.names)
            if column != self.label_column and name not in self.ignored_names
        }

    def read_rows(self, joined_columns: range = range(0)) -> Iterator[_Row]:
        """Yield each row that holds data. Plain rows do not split their `joined_columns`."""
        line_number = self.skipped_line_count + 1
        row_count = 0
        with closing(read_lines(self.path)) as lines:
            body = islice(lines, self.skipped_line_count, None)
            for line in body:
                origin = f"{self.path}, line {line_number}"
                row = self._split_plain_row(origin, line, joined_columns)
                line_count = 1
                if row is None:
                    row, line_count = self._parse_row(origin, chain([line], body))
                line_number += line_count
                if row is not None:
                    row_count += 1
                    check_image_count(self.path, row_count)
                    yield row
        if not row_count:
            raise DataError(f"{self.path}: no images below the header")

    def _split_plain_row(self, origin: str, line: str, joined_columns: range) -> _Row | None:
        """Split a labelled row without quotes around `joined_columns`, or else return None.

        A string for each pixel would take most of the time of reading a file.
        """
        width = len(self.names)
        if not joined_columns or '"' in line or line.count(self.separator) != width - 1:
            return None
        *leading_cells, rest = line.rstrip("\r\n").split(self.separator, joined_columns.start)
        joined_text, *trailing_cells = rest.rsplit(self.separator, width - joined_columns.stop)
        cells = leading_cells + [""] * len(joined_columns) + trailing_cells
        if _normalise_name(cells[self.label_column]) in ("", self.names[self.label_column]):
            return None
        return _Row(origin, cells, joined_text)

    def _parse_row(self, origin: str, lines: Iterator[str]) -> tuple[_Row | None, int]:
        """Return the next row, or None if it holds no data, and the number of its lines."""
        width = len(self.names)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            raise DataError(f"{origin}: {error}; is a closing quote missing?") from None
        if any(cell.strip() for cell in cells[width:]):
            raise DataError(
                f"{origin}: {len(cells)} cells, but the table has {width} columns; "
                f"a cell that contains {self.separator!r} must be in double quotes"
            )
        cells = cells[:width] + [""] * (width - len(cells))
        has_data = any(cell.strip() for cell in cells) and not self._is_header(cells)
        return _Row(origin, cells) if has_data else None, reader.line_num

    def _is_header(self, cells: list[str]) -> bool:
        """Return whether the row repeats the header, as it does in concatenated files."""
        pairs = zip(cells, self.names, strict=True)
        return all(_normalise_name(cell) == name for cell, name in pairs)


def _find_table(path: Path, ignored_names: frozenset[str]) -> _CsvTable:
    """Find the header, or else the first row of pixels, below any title lines."""
    widest_cell_count = 0
    widest_line_number = 0
    with closing(read_lines(path)) as lines:
        for line_number, line in enumerate(islice(lines, _MAX_HEADER_LINE), start=1):
            separator, names = _split_line(line)
            cells = [name for name in names if name]
            is_wide = len(cells) >= _MIN_COLUMN_COUNT
            if is_wide and _is_pixel_row(cells) and not _is_range_header(cells):
                if 2 * widest_cell_count > len(cells):
                    raise DataError(
                        f"{path}, line {widest_line_number}: no column is named 'label' if this "
                        "is the header, and a pixel is not a number if it is an image"
                    )
                return _build_headerless_table(path, separator, line_number - 1, len(names))
            used_names = [None if name in ignored_names else name for name in names]
            has_label = any(name in _LABEL_NAMES for name in used_names)
            if has_label and (is_wide or "image" in cells):
                label_column = _find_label_column(f"{path}, line {line_number}", used_names)
                return _CsvTable(path, separator, line_number, names, label_column, ignored_names)
            if len(cells) >= widest_cell_count:
                widest_cell_count = len(cells)
                widest_line_number = line_number
    raise DataError(
        f"{path}: no header with the columns 'image' and 'label', or with 'label' and a column "
        f"for each pixel, in the first {_MAX_HEADER_LINE} lines "
        "(separated by a comma, semicolon, tab or |)"
    )


def _split_line(line: str) -> tuple[str, list[str]]:
    """Return the separator that gives most cells, and those as names, without empty last ones."""
    cells: dict[str, list[str]] = {",": []}
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            cells[separator] = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    # The comma loses a tie, because it may be a decimal separator.
    separator = max(reversed(cells), key=lambda separator: len(cells[separator]))
    names = [_normalise_name(cell) for cell in cells[separator]]
    while names and not names[-1]:
        names.pop()
    return separator, names


def _normalise_name(cell: str) -> str:
    # numpy.savetxt writes its header as a comment.
    return cell.strip().removeprefix("#").lstrip().casefold()


def _is_pixel_row(cells: list[str]) -> bool:
    """Return whether all cells are numbers, except perhaps a first or last one: the label."""
    return all(map(_NUMBER.fullmatch, cells[1:])) or all(map(_NUMBER.fullmatch, cells[:-1]))


def _is_range_header(cells: list[str]) -> bool:
    """Return whether the numbers count up from 0 or 1, like pandas' default column names."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    return any(numbers == list(map(str, range(start, start + len(numbers)))) for start in (0, 1))


def _find_label_column(origin: str, names: list[str | None]) -> int:
    label_names = ("label",) if "label" in names else _LABEL_NAMES
    columns = [column for column, name in enumerate(names) if name in label_names]
    if len(columns) > 1 or names.count("image") > 1:
        raise DataError(
            f"{origin}: more than one column could hold the labels or the images; "
            "only one may be named 'label', and only one 'image'"
        )
    return columns[0]


def _build_headerless_table(
    path: Path, separator: str, skipped_line_count: int, width: int
) -> _CsvTable:
    """Decide from the values whether the first or the last column holds the labels."""
    names = [f"pixel{column}" for column in range(width)]
    table = _CsvTable(path, separator, skipped_line_count, names, label_column=0)
    first_cells = set()
    last_cells = set()
    for _, cells, _ in table.read_rows():
        first_cells.add(_normalise_name(cells[0]))
        last_cells.add(_normalise_name(cells[-1]))
    is_label_first = _is_label_column(first_cells, last_cells)
    if is_label_first == _is_label_column(last_cells, first_cells):
        raise DataError(
            f"{path}: no header, and either the first or the last column could hold the labels; "
            "add a header such as label,pixel0,pixel1,..."
        )
    return replace(table, label_column=0 if is_label_first else width - 1)


def _is_label_column(cells: set[str], opposite_cells: set[str]) -> bool:
    """Return whether a column is all text, or the opposite one is a corner pixel that is all 0."""
    # A corner cell that is not a number is reported later, with its line.
    opposite_values = {
        float(cell.replace(",", ".")) for cell in opposite_cells if _NUMBER.fullmatch(cell)
    }
    return opposite_values == {0} or not any(map(_NUMBER.fullmatch, cells))


class _UnusedColumns:
    """Counts the kinds of value in the columns that are neither pixels, labels nor ignored."""

    def __init__(self, table: _CsvTable, pixel_columns: list[int]) -> None:
        self._table = table
        self._pixel_columns = pixel_columns
        self._counts: dict[int, Counter[str]] = {
            column: Counter() for column in sorted(table.candidate_columns.keys() - pixel_columns)
        }

    def add_row(self, cells: list[str]) -> None:
        for column, counts in self._counts.items():
            cell = cells[column].strip()
            if cell.removesuffix(".0").isdecimal():
                counts["integer"] += 1
            elif _FORMATTED_NUMBER.fullmatch(cell):
                counts["real"] += 1
            elif not MISSING_VALUE.fullmatch(cell):
                counts["text"] += 1

    def check_not_numeric(self) -> None:
        """Refuse columns that mostly hold numbers, other than a row index."""
        names = [
            self._table.names[column]
            for column, counts in self._counts.items()
            if counts["integer"] + counts["real"] > counts["text"]
            and (counts["real"] or not self._has_index_name(column))
        ]
        if not names:
            return
        pixel_names = [self._table.names[column] for column in self._pixel_columns]
        raise DataError(
            f"{self._table.header_origin}: the images would be read from "
            f"{format_names(pixel_names, 4)}, which drops the numeric "
            f"column{'s' * (len(names) > 1)} {format_names(names)}; to drop a column, list it in "
            f"{format_parameter('ignore_columns')}; for a table that holds no images, "
            "use lightloom.estimators"
        )

    def _has_index_name(self, column: int) -> bool:
        name = self._table.names[column]
        return bool(_INDEX_NAME.fullmatch(name)) if name else column == 0


class _PixelColumnParser:
    """Parses the layout with one column for each pixel."""

    def __init__(self, table: _CsvTable) -> None:
        self.columns = _find_pixel_columns(table)
        column_range = range(self.columns[0], self.columns[-1] + 1)
        self.joined_columns = column_range if self.columns == list(column_range) else range(0)
        self._separator = table.separator
        self._get_pixel_cells = itemgetter(*self.columns)
        self._struct = struct.Struct(f"{len(self.columns)}f")

    def pack_pixels(self, row: _Row) -> bytes:
        """Return the pixels of one row as float32 bytes."""
        if row.joined_text is None:
            text = ",".join(self._get_pixel_cells(row.cells))
        else:
            text = row.joined_text.replace(self._separator, ",")
        # A JSON parser reads plain numbers several times as fast as `float`.
        with suppress(ValueError, OverflowError, struct.error):
            if "t" not in text and "f" not in text:  # As in JSON's true and false.
                return self._pack_numbers(from_json(f"[{text}]"))
        if row.joined_text is None:
            cells = self._get_pixel_cells(row.cells)
        else:
            cells = row.joined_text.split(self._separator)
        return b"".join(map(partial(_pack_cell, row.origin), self.columns, cells))

    def _pack_numbers(self, numbers: list[Any]) -> bytes:
        with suppress(TypeError, ValueError):
            # Converting 8-bit integers this way takes a fifth of the time.
            if len(levels := bytes(numbers)) == len(self.columns):
                return np.frombuffer(levels, np.uint8).astype(np.float32).tobytes()
        return self._struct.pack(*numbers)


def _pack_cell(origin: str, column: int, cell: str) -> bytes:
    try:
        return struct.pack("f", float(cell.replace(",", ".")))
    except (ValueError, OverflowError):
        actual = reprlib.repr(cell.strip()) if cell.strip() else "empty"
        raise DataError(
            f"{origin}: column {column + 1} must be a pixel value, but it is {actual}"
        ) from None


def _find_pixel_columns(table: _CsvTable) -> list[int]:
    """Return the largest group of columns whose names differ only in numbers, in their order."""
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for column, name in table.candidate_columns.items():
        if _DIGITS.search(name):
            groups[_DIGITS.sub("0", name)].append(column)
    columns = max(groups.values(), key=len, default=[])
    if len(columns) < 2 or 2 * len(columns) <= sum(map(len, groups.values())):
        raise DataError(
            f"{table.header_origin}: the pixel columns must be numbered alike, such as pixel0, "
            "pixel1, pixel2; for a table that holds no images, use lightloom.estimators"
        )
    ((name, count),) = Counter(table.names[column] for column in columns).most_common(1)
    if count > 1:
        raise DataError(f"{table.header_origin}: more than one column is named {name!r}")
    numbers = {column: list(map(int, _DIGITS.findall(table.names[column]))) for column in columns}
    # Names such as x3y0 give the row last.
    if columns == sorted(columns, key=lambda column: numbers[column][::-1]):
        return columns
    return sorted(columns, key=numbers.__getitem__)


class _PixelListParser:
    """Parses the Perceval Challenge's layout: a column `image` of bracketed pixel lists."""

    def __init__(self, table: _CsvTable) -> None:
        self.columns = [table.names.index("image")]
        self.joined_columns = range(0)

    def pack_pixels(self, row: _Row) -> bytes:
        """Return the pixels of one row as float32 bytes."""
        cell = row.cells[self.columns[0]].strip()
        # A JSON parser reads these lists three times as fast as NumPy's text readers.
        with suppress(ValueError, OverflowError, struct.error):
            values = from_json(cell, allow_inf_nan=False)
            if isinstance(values, list) and values:
                return struct.pack(f"{len(values)}f", *values)
        raise DataError(
            f"{row.origin}: the image must be a list of numbers like [0.0, 0.5, 1.0], "
            f"but {_describe_invalid_list(cell)}"
        )


def _describe_invalid_list(cell: str) -> str:
    if not cell:
        return "the cell is empty"
    if cell.startswith("[") and cell.endswith("]"):
        for position, value in enumerate(cell[1:-1].split(","), start=1):
            if not _JSON_NUMBER.fullmatch(value):
                return f"pixel {position} is {reprlib.repr(value.strip())}"
    return f"it is {reprlib.repr(cell)}"
