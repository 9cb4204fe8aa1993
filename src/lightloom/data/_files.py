"""Reading plain or gzipped files within size limits, and listing directories."""

import gzip
import io
import os
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from lightloom._io import is_training_output
from lightloom._parameters import format_parameter
from lightloom.data._dataset import DataError

# A data set is held in memory, at four bytes for each pixel.
MAX_FILE_BYTES = 500_000_000
MAX_LINE_CHARACTERS = 4_000_000
MAX_IMAGES = 1_000_000
MAX_PIXELS = 250_000_000
MAX_PIXELS_PER_IMAGE = 64_000_000

_BLOCK_BYTES = 2**16
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "icon\r", "@eadir"}


def check_file_size(origin: object, byte_count: int, suffix: str = "") -> None:
    """Refuse a file of more than `MAX_FILE_BYTES`. `suffix` is appended to the message."""
    if byte_count > MAX_FILE_BYTES:
        raise DataError(f"{origin}: over the limit of {MAX_FILE_BYTES // 10**6} MB{suffix}")


def check_image_count(origin: object, image_count: int) -> None:
    if image_count > MAX_IMAGES:
        raise DataError(f"{origin}: over the limit of {MAX_IMAGES:,} images")


def check_pixel_count(origin: object, image_count: int, shape: tuple[int, ...]) -> None:
    check_image_count(origin, image_count)
    height, width = shape
    if image_count * height * width > MAX_PIXELS:
        raise DataError(
            f"{origin}: {image_count:,} images of {height}x{width} are over the limit of "
            f"{MAX_PIXELS:,} pixels; use fewer or smaller images "
            f"({format_parameter('image_size')} shrinks image files as they are read)"
        )


def get_unpacked_name(path: Path) -> str:
    """Return the name that determines a file's format: in lower case, without ".gz"."""
    return path.name.lower().removesuffix(".gz")


def list_visible_entries(directory: Path) -> list[Path]:
    """List a directory in name order, without hidden files and operating system metadata."""
    with wrap_io_errors(directory):
        names = sorted(os.listdir(directory))
    return [
        directory / name
        for name in names
        if not name.startswith(".") and name.lower() not in _SYSTEM_FILES
    ]


def list_subdirectories(directory: Path) -> list[Path]:
    """List the visible subdirectories, without the results of training on `directory` itself."""
    entries = list_visible_entries(directory)
    return [entry for entry in entries if entry.is_dir() and not is_training_output(entry)]


@contextmanager
def wrap_io_errors(path: Path) -> Iterator[None]:
    """Convert I/O and gzip errors to a `DataError` that names `path`."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path}: not a complete gzip file ({error})") from None
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}") from None


def read_unpacked(path: Path) -> io.BytesIO:
    """Read a whole file into memory, and decompress it if its name ends in ".gz"."""
    content = io.BytesIO()
    with _open_unpacked(path) as file:
        while block := file.read(_BLOCK_BYTES):
            content.write(block)
            check_file_size(path, content.tell(), " once unpacked")
    content.seek(0)
    return content


def read_lines(path: Path) -> Generator[str, None, None]:
    """Yield each line of a UTF-8 file, with its line ending."""
    line_number = 0
    character_count = 0
    try:
        with (
            _open_unpacked(path) as file,
            io.TextIOWrapper(file, encoding="utf-8-sig", newline="") as text,
        ):
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                line_number += 1
                character_count += len(line)
                check_file_size(path, character_count, " once unpacked")
                if len(line) > MAX_LINE_CHARACTERS:
                    raise DataError(
                        f"{path}, line {line_number}: "
                        f"over the limit of {MAX_LINE_CHARACTERS:,} characters"
                    )
                yield line
    except UnicodeDecodeError:
        raise DataError(f"{path}: not UTF-8 text; save it in UTF-8") from None


@contextmanager
def _open_unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file. A gzip trailer can understate the size, so callers count what they read."""
    with wrap_io_errors(path), path.open("rb") as file:
        byte_count = os.fstat(file.fileno()).st_size
        check_file_size(path, byte_count)
        if path.suffix.lower() != ".gz":
            yield file
            return
        file.seek(max(0, byte_count - 4))
        declared_byte_count = int.from_bytes(file.read(), "little")
        file.seek(0)
        with gzip.GzipFile(fileobj=file) as unpacked:
            unpacked.peek(1)  # Raises if the file is not gzip, in which case it has no trailer.
            check_file_size(path, declared_byte_count, " once unpacked, or truncated")
            yield cast(IO[bytes], unpacked)
