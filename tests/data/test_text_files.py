"""Reading text from plain files, JSON Lines and local Hugging Face data sets."""

import gzip
import json
from pathlib import Path

import pytest

from lightloom.data import DataError, read_text

CHAT = [{"role": "user", "content": "é"}, {"role": "assistant", "content": "b"}]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encode_records(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def write_file(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)
    return name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.raw", "é\n\nb".encode()),
        ("a.txt", "\ufeffé\r\n\r\nb".encode()),
        ("a.TXT.GZ", "é\r\rb".encode()),
        ("a.jsonl.gz", b'{"text": "\\u00e9", "url": "x"}\r\n\r\n{"Text": "b"}'),
        ("a.json", encode_records(["é", "b"])),
        ("a.jsonl", encode_records([{"messages": CHAT}])),
    ],
)
def test_every_format_gives_the_same_text(name, content):
    assert "".join(read_text(write_file(name, content))) == "é\n\nb"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "é".encode("latin-1"), "save it in UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), "zero byte"),
        ("a.csv", b"text\na", "not plain text"),
        ("a.jsonl", b'{"text": "a"}\n{"text"', "line 2: expected one JSON record"),
        ("a.jsonl", encode_records([{"body": "a"}]), "as field: body"),
        ("a.jsonl", encode_records([{"text": None}]), "got null"),
    ],
)
def test_invalid_text_is_refused(name, content, cause):
    with pytest.raises(DataError, match=cause):
        list(read_text(write_file(name, content)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"documents": -1}, "documents must be at least 1, got -1"),
        ({"field": "text"}, "a plain file has no fields"),
        ({"split": "test"}, "subset and split apply to hf: data sets"),
    ],
)
def test_an_argument_that_does_not_apply_is_refused(options, cause):
    with pytest.raises(DataError, match=cause):
        read_text(write_file("a.txt", b"text"), **options)


def test_documents_are_drawn_as_datasets_shuffles_them(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    records = [{"body": f"document {index}"} for index in range(20)]
    for split in ("train", "test"):
        write_file(f"corpus/{split}.jsonl", encode_records(records))
    expected = "\n\n".join(datasets.Dataset.from_list(records).shuffle(seed=7)[:5]["body"])
    assert "".join(read_text("hf:corpus", split="test", field="body", documents=5)) == expected
    with pytest.raises(DataError, match="as split: train, test"):
        read_text("hf:corpus")
