"""Reading the Perceval Challenge's CSV layout, a column of pixel lists, in many dialects."""

import gzip

import numpy as np
import pytest

from lightloom.data import DataError, _files, load_dataset

ROWS = [
    ("[0.0, 0.25, 0.5, 1.0]", "7"),
    ("[1, 0, 0, 1e-2]", "10"),
    ("[0.5, 0.5, 0.0, 0.0]", "7"),
    ("[0.0, 0.0, 0.75, 0.0]", "10"),
]
PIXELS = np.array(
    [[0, 0.25, 0.5, 1], [1, 0, 0, 0.01], [0.5, 0.5, 0, 0], [0, 0, 0.75, 0]], dtype=np.float32
)


def build_table(header="image,label", row='"{image}",{label}'):
    lines = [
        row.format(image=image, label=label, index=index)
        for index, (image, label) in enumerate(ROWS)
    ]
    return "\n".join([header, *lines]) + "\n"


def load_tables(directory, train, val=None):
    (directory / "train.csv").write_bytes(train.encode())
    (directory / "val.csv").write_bytes((val or build_table()).encode())
    return load_dataset(directory)


EQUIVALENT_TABLES = {
    "clean": build_table(),
    "semicolons": build_table("image;label", "{image};{label}"),
    "tabs": build_table("image\tlabel", "{image}\t{label}"),
    "bars": build_table("image|label", "{image}|{label}"),
    "capitals": build_table("IMAGE,Label"),
    "padding": build_table(" image , label ", ' "{image}" , {label} '),
    "all quoted": build_table('"image","label"', '"{image}","{label}"'),
    "columns exchanged": build_table("label,image", '{label},"{image}"'),
    "index column": build_table(",image,label", '{index},"{image}",{label}'),
    "trailing separators": build_table(row='"{image}",{label},,'),
    "labels as floats": build_table(row='"{image}",{label}.0'),
    "labels with exponents": build_table().replace(",7", ",7.0e+00").replace(",10", ",1.0E1"),
    "title": 'My "digits, image and label\n\n' + build_table(),
    "empty rows": build_table().replace("\n", "\n\n,\n  \n"),
    "repeated header": build_table() + "image,label\n",
    "byte-order mark": "\ufeff" + build_table(),
    "CRLF": build_table().replace("\n", "\r\n"),
    "CR": build_table().replace("\n", "\r"),
    "no final newline": build_table().rstrip(),
    "wrapped cell": build_table().replace("0.25, ", "0.25,\n"),
}


@pytest.mark.parametrize("text", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_every_dialect_gives_the_same_images(tmp_path, text):
    dataset = load_tables(tmp_path, text)
    np.testing.assert_array_equal(dataset.train.images, PIXELS.reshape(4, 2, 2))
    assert dataset.class_names == ("7", "10")
    assert dataset.train.labels.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('"[0, 0, 0]",7', "3 pixels, but the rows above have 4"),
        ('"[0, 0, x, 0]",7', "pixel 3 is 'x'"),
        ('"[0, NaN, 0, 0]",7', "pixel 2 is 'NaN'"),
        ('"[0, null, 0, 0]",7', "pixel 2 is 'null'"),
        ('"[0, 0, 0, 255]",7', "a pixel is 255"),
        ('"[0, -0.5, 0, 0]",7', "a pixel is -0.5"),
        ('"[0, 0, 0, 1e999]",7', "(pixel|list of numbers)"),
        ('"[]",7', "list of numbers"),
        ('"[0, 0, 0', "list of numbers"),
        ("Total,4", "it is 'Total'"),
        (",7", "the cell is empty"),
        ("[0, 0, 0, 0],7", "must be in double quotes"),
        ('"[0, 0, 0, 0]"', "label is missing"),
        ('"[0, 0, 0, 0]",N/A', "label is missing"),
        ('"[0, 0, 0, 0]",#DIV/0!', "label is missing"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, row, cause):
    with pytest.raises(DataError, match=rf"train\.csv, line 8: .*{cause}"):
        load_tables(tmp_path, f"Title\n{build_table()}\n{row}\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        (build_table("pixels,digit"), "no header with the columns 'image' and 'label'"),
        ("image,label\n", "no images"),
        (build_table("image,label,age", '"{image}",{label},4'), "numeric column 'age'"),
        (build_table("image,label,Label"), "more than one column"),
        ('image,label\n"[0, 0, 0]",1\n', "line 2: .* not a square"),
        (build_table(row='"{image}",1'), "two classes"),
        (
            build_table() + '"[0, 0, 0, 0]",cat\n"[0, 0, 0, 0]",Cat\n',
            "line 7: .* differ only in letter case",
        ),
        (build_table() + '"' + "0, " * 30_000 + "\n" + "0, " * 30_000, "line 6: .* closing quote"),
    ],
    ids=[
        "empty",
        "other names",
        "only a header",
        "numeric column",
        "twice",
        "not square",
        "one class",
        "case",
        "open quote",
    ],
)
def test_an_unusable_file_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        load_tables(tmp_path, text)


def test_an_accent_is_the_same_label_however_it_is_composed(tmp_path):
    text = build_table().replace(",7", ",cafe\u0301", 1).replace(",7", ",café")
    dataset = load_tables(tmp_path, text, text)
    assert dataset.class_names == ("10", "café")


def test_validation_rows_must_match_the_training_rows(tmp_path):
    with pytest.raises(DataError, match=r"val\.csv, line 6: no training image is labelled '3'"):
        load_tables(tmp_path, build_table(), build_table() + '"[0, 0, 0, 0]",3\n')
    with pytest.raises(DataError, match=r"val\.csv, line 2: .*\(1, 1\).*\(2, 2\)"):
        load_tables(tmp_path, build_table(), "image,label\n[0],7\n")


def test_a_directory_may_mix_gzipped_and_plain_files_in_any_letter_case(tmp_path):
    (tmp_path / "Train.CSV.gz").write_bytes(gzip.compress(build_table().encode()))
    (tmp_path / "val.csv").write_text(build_table())
    dataset = load_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.train.images, dataset.test.images)
    assert dataset.split_seed is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", build_table().encode("utf-16"), "not UTF-8"),
        ("a.csv.gz", build_table().encode(), "not a complete gzip file"),
        (
            "a.csv.gz",
            gzip.compress(build_table().encode(), mtime=0)[:-12],
            "(not a complete gzip file|truncated)",
        ),
        ("a.xlsx", b"", r"unknown kind of file.*\.csv"),
    ],
    ids=["utf-16", "not gzip", "truncated", "extension"],
)
def test_unreadable_bytes_are_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}: .*{cause}"):
        load_dataset(tmp_path / name)


def test_missing_and_ambiguous_files_are_named(tmp_path):
    with pytest.raises(DataError, match="absent: no such file"):
        load_dataset(tmp_path / "absent")
    (tmp_path / "train.csv").write_text(build_table())
    with pytest.raises(DataError, match=r"no val\.csv"):
        load_dataset(tmp_path)
    (tmp_path / "train.csv.gz").touch()
    with pytest.raises(DataError, match=r"train\.csv and train\.csv\.gz"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("name", ["big.csv", "big.csv.gz"])
def test_an_oversized_file_is_refused_before_its_rows_are_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(_files, "MAX_FILE_BYTES", 10**6)
    content = b"image,label\nbad,row\n" + b"\n" * 10**6
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(DataError, match="over the limit of 1 MB"):
        load_dataset(tmp_path / name)


def test_concatenated_gzip_files_cannot_understate_their_size(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "MAX_FILE_BYTES", 10**6)
    padding = gzip.compress(b" " * 10**5 + b"\n")
    (tmp_path / "big.csv.gz").write_bytes(gzip.compress(build_table().encode()) + padding * 11)
    with pytest.raises(DataError, match="over the limit of 1 MB"):
        load_dataset(tmp_path / "big.csv.gz")


def test_an_oversized_line_is_refused(tmp_path):
    with pytest.raises(DataError, match="line 6: over the limit of 4,000,000 characters"):
        load_tables(tmp_path, build_table() + "0" * 4_000_001)
