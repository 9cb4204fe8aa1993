"""Reading CSV with one pixel per column, in the dialects that spreadsheets and libraries write."""

import numpy as np
import pytest

from lightloom.data import DataError, load_dataset

PIXELS = np.random.default_rng(0).integers(1, 256, (4, 16))
PIXELS[:, 0] = [0, 9, 0, 255]
PIXELS[:, -1] = 0
LABELS = ["7", "10", "7", "10"]
NAMES = [f"pixel{index}" for index in range(16)]
ALPHABETICAL_ORDER = np.argsort(NAMES)


def build_table(header="label,{}", row="{label},{}", names=NAMES, pixels=PIXELS, labels=LABELS):
    rows = [
        row.format(",".join(map(str, image)), label=label, index=index)
        for index, (image, label) in enumerate(zip(pixels, labels, strict=True))
    ]
    return "\n".join([header.format(",".join(names)), *rows]) + "\n"


def load_tables(directory, train, test=None, **options):
    (directory / "digits_train.csv").write_text(train)
    (directory / "digits_test.csv").write_text(test or train)
    return load_dataset(directory, **options)


EQUIVALENT_TABLES = {
    "clean": build_table(),
    "label last": build_table("{},Class", "{},{label}"),
    "semicolons": build_table().replace(",", ";"),
    "decimal commas": build_table(pixels=PIXELS / 255).replace(",", ";").replace(".", ","),
    "from 0 to 1": build_table(pixels=PIXELS / 255),
    "no zero before the point": build_table(pixels=PIXELS / 255).replace(",0.", ",."),
    "capitals": build_table().upper(),
    "index column": build_table(",label,{}", "{index},{label},{}"),
    "index saved twice": build_table("Unnamed: 0,label,{}", "{index},{label},{}"),
    "other columns": build_table("id,{},label,file", "{index},{},{label},a{index}.png"),
    "numbers as names": build_table("{},label", "{},{label}", names=map(str, range(16))),
    "row and column": build_table(names=[f"{y}x{x}" for y in range(4) for x in range(4)]),
    "column and row": build_table(names=[f"x{x}y{y}" for y in range(4) for x in range(4)]),
    "sorted columns": build_table(names=sorted(NAMES), pixels=PIXELS[:, ALPHABETICAL_ORDER]),
    "savetxt": build_table("# label,{}"),
    "title": "Digits, by class\nlabel,any\n\n" + build_table(),
    "empty rows": build_table().replace("\n", "\n,,,\n\n"),
    "repeated header": build_table() + build_table().splitlines()[0],
    "repeated numeric header": 2 * ",".join([*map(str, range(16)), "label\n"])
    + build_table("", "{},{label}"),
    "empty rows of full width": build_table().replace("\n", "\n" + 16 * "," + "\n"),
    "some rows quoted": build_table().replace("\n10,", '\n"10",'),
    "a note of two lines": build_table("label,{},note", "{label},{},a").replace(",a", ',"a\nb"', 1),
    "spaces and CRLF": build_table().replace(",", ", ").replace("\n", "\r\n"),
    "no header": build_table(""),
    "no header but a title": build_table("My digits"),
}


@pytest.mark.parametrize("text", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_every_dialect_gives_the_same_images(tmp_path, text):
    dataset = load_tables(tmp_path, text)
    np.testing.assert_allclose(dataset.train.images, PIXELS.reshape(4, 4, 4) / 255, atol=1e-7)
    assert [dataset.class_names[label] for label in dataset.train.labels] == LABELS


def test_without_a_header_text_labels_are_found_even_if_one_could_name_a_column(tmp_path):
    dataset = load_tables(tmp_path, build_table("", "{},{label}", labels="yxyx"))
    assert (dataset.class_names, len(dataset.train)) == (("x", "y"), 4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (build_table() + "7,1,2,x" + ",0" * 13, "line 6: column 4 .* 'x'"),
        (build_table() + "7,1,true" + ",0" * 14, "line 6: column 3 .* 'true'"),
        (build_table() + '7,"1,2,3"' + ",0" * 15, "line 6: column 2 .* '1,2,3'"),
        (build_table() + "7,1,2", "line 6: column 4 .* empty"),
        (build_table() + "7" + ",0" * 17, "line 6: 18 cells"),
        (build_table() + "7,nan" + ",0" * 15, "line 6: a pixel is nan"),
        (build_table() + "7,256" + ",0" * 15, "line 6: a pixel is 256"),
        (build_table() + ",0" * 16, "line 6: the label is missing"),
        (build_table() + "7,0.5" + ",0" * 15, "line 2: .*line 6 are from 0 to 1"),
        (build_table(pixels=PIXELS // 16), "brightest pixel of all is 15.*pixel_max"),
        (build_table("kind,{}"), "line 1: no column is named 'label'"),
        (
            build_table("{},16", "{},{label}", names=map(str, range(16))),
            "line 1: no column is named 'label'",
        ),
        (build_table("class,target,{}", "1,{label},{}"), "more than one column"),
        (build_table(names=[*NAMES[:15], "pixel0"]), "more than one column is named 'pixel0'"),
        (build_table(names="abcdefghijklmnop"), "numbered alike"),
        (build_table("") + "7" + ",0" * 15 + ",n/a", "line 6: column 17 .* 'n/a'"),
        (build_table("", "{},{label}"), "first or the last column"),
        (build_table(names=NAMES[:6], pixels=PIXELS[:, :6]), "6 pixels.*image_size"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_bad_or_ambiguous_table_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(DataError, match=rf"digits_train\.csv.*{cause}"):
        load_tables(tmp_path, text)


def test_the_range_is_decided_for_both_files_together(tmp_path):
    dataset = load_tables(tmp_path, build_table(), build_table(pixels=PIXELS // 16))
    assert dataset.test.images.max() == pytest.approx(15 / 255)
    with pytest.raises(DataError, match=r"digits_test\.csv.*two ranges"):
        load_tables(tmp_path, build_table(), build_table(pixels=PIXELS / 255))


def test_options_set_the_range_and_the_shape(tmp_path):
    dataset = load_tables(
        tmp_path, build_table(pixels=PIXELS // 16), pixel_max=16, image_size=(2, 8)
    )
    np.testing.assert_array_equal(dataset.train.images, (PIXELS // 16).reshape(4, 2, 8) / 16)
    halved = load_tables(tmp_path, build_table(pixels=np.full((4, 16), 204)), image_size=(2, 2))
    np.testing.assert_allclose(halved.train.images, np.full((4, 2, 2), 0.8), atol=1e-6)
    with pytest.raises(DataError, match="must be from 0 to 16"):
        load_tables(tmp_path, build_table(), pixel_max=16)


def test_a_feature_table_is_not_read_as_tiny_images(tmp_path):
    names = ["x1", "x2", "x3", "x4", *"abcdefghi"]
    text = build_table(names=names, pixels=PIXELS[:, :13] / 255)
    cause = "'x1', 'x2', 'x3', 'x4', which drops the numeric columns 'a', .*'i'.*ignore_columns"
    with pytest.raises(DataError, match=rf"digits_train\.csv, line 1: .*{cause}"):
        load_tables(tmp_path, text)
    assert load_tables(tmp_path, text, ignore_columns=list("ABCDEFGHI")).image_shape == (2, 2)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("age", ["0", "1", "2", "3"]),
        ("weight", ["", "NA", "1.5", ""]),
        ("height", ["180", "unknown", "172", "165"]),
        ("price", ['"$1,200.50"', "$3", "$4", "$5"]),
        ("share", ["5%", "7%", "1%", "2%"]),
        ("change", ["-1", "+2", "1e-3", '"0,5"']),
        ("id", ["0.5", "1.5", "2.5", "3.5"]),
        ("refractive index", ["1", "2", "1", "2"]),
        ("", ["4", "5", "6", "7"]),
        ("class", ["0", "1", "0", "1"]),
        ("depth1", ["4", "5", "6", "7"]),
    ],
)
def test_a_numeric_column_is_dropped_only_on_request(tmp_path, name, cells):
    labels = [f"{label},{cell}" for label, cell in zip(LABELS, cells, strict=True)]
    text = build_table(f"label,{name},{{}}", labels=labels)
    with pytest.raises(DataError, match=f"drops the numeric column '{name}'"):
        load_tables(tmp_path, text)
    dataset = load_tables(tmp_path, text, ignore_columns=[name, "absent"])
    np.testing.assert_allclose(dataset.train.images, PIXELS.reshape(4, 4, 4) / 255, atol=1e-7)


def test_an_ignored_column_is_neither_the_label_nor_the_image(tmp_path):
    text = build_table("image,class,target,{}", "{index}.png,1,{label},{}")
    dataset = load_tables(tmp_path, text, ignore_columns=["image", "class"])
    assert (dataset.class_names, dataset.image_shape) == (("7", "10"), (4, 4))
