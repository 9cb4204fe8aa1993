"""The examples in the manual of 0.3.0 still run. Each fixture holds the code of one page."""

from pathlib import Path

import pytest

PAGES = sorted((Path(__file__).parent / "fixtures/manual").glob("*.txt"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(page.read_text("utf-8"), page.name, "exec"), {"__name__": "__main__"})
