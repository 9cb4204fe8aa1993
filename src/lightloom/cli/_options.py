"""The options that several commands share, and their parsers."""

import csv
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option


class BackgroundColour(StrEnum):
    BLACK = "black"
    WHITE = "white"


Data = Annotated[
    str | None,
    Option(
        metavar="NAME|PATH",
        help="mnist, fashion-mnist or perceval-challenge; a CSV, npz or IDX file; a directory of "
        "train and test files; or a directory with a subdirectory of images for each class. "
        "Default: 5,000 bundled MNIST digits.",
    ),
]
ImageSize = Annotated[
    str | None,
    Option(
        metavar="HxW", help="Resize the images, as in 28x28. Also the shape of non-square rows."
    ),
]
PixelMax = Annotated[
    float | None,
    Option(metavar="N", help="The value of white in a table or array. Default: 1 or 255."),
]
Classes = Annotated[
    str | None, Option(metavar="A,B,...", help="Use only the images of these classes, as in 3,5.")
]
Background = Annotated[
    BackgroundColour | None,
    Option(help="The fill of transparent pixels. Default: white, or black behind white drawings."),
]
IgnoreColumns = Annotated[
    str | None, Option(metavar="A,B,...", help="Drop these columns of a table.")
]
Preset = Annotated[
    str | None,
    Option(metavar="NAME", help="tuned, or paper for the published recipe. Default: tuned."),
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Change one of the preset's settings. Repeatable."),
]
_DEVICE_HELP = "Where to compute: cpu, cuda or cuda:N."
Device = Annotated[
    str, Option(metavar="NAME", help=f"{_DEVICE_HELP} Default: cpu.", show_default=False)
]
DeviceOrGPU = Annotated[
    str | None, Option(metavar="NAME", help=f"{_DEVICE_HELP} Default: a GPU if there is one.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a run that is already in --out.")]
RunDirectory = Annotated[
    Path, Argument(metavar="DIR", help="The directory that `lightloom train` saved.")
]
NoPixelCheck = Annotated[
    bool,
    Option(
        "--no-pixel-check",
        help="Accept images whose polarity or range differs from the training images'.",
    ),
]


def parse_data_options(
    *,
    image_size: str | None = None,
    pixel_max: float | None = None,
    classes: str | None = None,
    background: BackgroundColour | None = None,
    ignore_columns: str | None = None,
) -> dict[str, Any]:
    """Return the keyword arguments of `load_dataset` for the options that were given."""
    arguments = {
        "image_size": parse_size(image_size),
        "pixel_max": pixel_max,
        "classes": parse_names(classes),
        "background": background and background.value,
        "ignore_columns": parse_names(ignore_columns),
    }
    return {name: value for name, value in arguments.items() if value is not None}


def parse_size(text: str | None) -> tuple[int, int] | None:
    """Parse `--image-size`: HEIGHTxWIDTH, or the side of a square."""
    if text is None:
        return None
    side = "([1-9][0-9]{0,8})"
    match = re.fullmatch(f"{side}(?:[x×,]{side})?", text.lower().replace(" ", ""))
    if match is None:
        raise typer.BadParameter(
            f"expected HEIGHTxWIDTH, such as 28x28, got {text!r}", param_hint="'--image-size'"
        )
    return int(match[1]), int(match[2] or match[1])


def parse_names(text: str | None) -> list[str] | None:
    """Parse a list of names as a row of CSV, so that a name with a comma can be quoted."""
    if text is None:
        return None
    try:
        return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]
    except csv.Error:
        raise typer.BadParameter(f"expected names with commas between, got {text!r}") from None
