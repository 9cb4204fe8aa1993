"""Data sets by name, downloaded from a server on this machine."""

import hashlib
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lightloom.data import DataError, _named, check_source, load_dataset

NAME = "perceval-challenge"
FILES = {"train.csv": b"image,label\n[0],a\n[1],b\n[1],b\n", "val.csv": b"image,label\n[0],a\n"}


@pytest.fixture(autouse=True)
def disconnect_downloads(tmp_path, monkeypatch):
    """Point every download at a closed loopback port, and yield a function that does so again."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LIGHTLOOM_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.os_cache", lambda project: tmp_path / "cache")
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}/"

        def disconnect():
            downloads = {
                name: replace(download, base_url=url) for name, download in _named.DOWNLOADS.items()
            }
            monkeypatch.setattr(_named, "DOWNLOADS", downloads)

        disconnect()
        yield disconnect


@pytest.fixture
def served_files(disconnect_downloads):
    files = dict(FILES)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = files.get(self.path[1:])
            self.send_response(200 if content else 404)
            self.end_headers()
            self.wfile.write(content or b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        checksums = {
            name: f"sha256:{hashlib.sha256(content).hexdigest()}" for name, content in FILES.items()
        }
        _named.DOWNLOADS[NAME] = _named.Download(
            f"http://127.0.0.1:{server.server_port}/", checksums
        )
        yield files
        server.shutdown()


def write_local_copy(directory):
    directory.mkdir(parents=True)
    (directory / "train.csv").write_bytes(FILES["train.csv"] + b"[0],c\n")
    (directory / "val.csv").write_bytes(FILES["val.csv"])


def test_a_download_is_cached_and_a_damaged_cache_is_fetched_again(
    tmp_path, served_files, disconnect_downloads
):
    assert load_dataset(NAME).train.labels.tolist() == [0, 1, 1]
    (tmp_path / "cache" / NAME / "train.csv").write_bytes(FILES["train.csv"][:-6])
    assert load_dataset(NAME).train.labels.tolist() == [0, 1, 1]
    disconnect_downloads()
    assert load_dataset(NAME.upper()).train.labels.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"image,label\n[0],b\n", "wrong checksum"), (None, "404")]
)
def test_a_bad_download_is_refused_and_not_kept(tmp_path, served_files, content, cause):
    served_files["val.csv"] = content
    with pytest.raises(DataError, match=cause):
        load_dataset(NAME)
    assert [path.name for path in (tmp_path / "cache" / NAME).iterdir()] == ["train.csv"]


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", NAME])
def test_offline_the_message_says_how_to_use_a_copy(name):
    with pytest.raises(
        DataError,
        match=f"cannot download {name}: .*offline.*directory named {name}.*LIGHTLOOM_DATA",
    ):
        load_dataset(name)


def test_a_path_comes_before_a_local_copy_which_comes_before_the_download(
    tmp_path, served_files, monkeypatch
):
    monkeypatch.setenv("LIGHTLOOM_DATA", str(tmp_path / "copies"))
    with pytest.raises(DataError, match=r"LIGHTLOOM_DATA .* not a directory"):
        load_dataset(NAME)
    (tmp_path / "copies").mkdir()
    assert load_dataset(NAME).class_names == ("a", "b")
    write_local_copy(tmp_path / "copies" / NAME)
    assert load_dataset(NAME).class_names == ("a", "b", "c")
    write_local_copy(tmp_path / NAME)
    assert load_dataset(NAME).source == NAME


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(DataError, match=r"minst: no such file.*mnist, fashion-mnist"):
        load_dataset("minst")


def test_checking_a_name_downloads_nothing(tmp_path, served_files):
    check_source(NAME)
    assert not (tmp_path / "cache").exists()
