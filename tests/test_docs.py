import re
from pathlib import Path

import pytest
from public_api import get_public_names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    for page in PAGES
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLES[page]], ids=lambda page: page.name
)
def test_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLES[page]:
        exec(compile(example, page.name, "exec"), namespace)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def get_anchors(page):
    """Return the anchors that GitHub gives the headings. A repeated one is numbered."""
    names = [
        re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        for title in re.findall(r"^#+ (.*)", read_prose(page), re.M)
    ]
    return {
        f"{name}-{count}" if (count := names[:index].count(name)) else name
        for index, name in enumerate(names)
    }


def find_broken_links(page):
    def is_resolvable(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in get_anchors(target))

    text = re.sub(r"`[^`]*`", "", read_prose(page))
    return [
        link
        for link in dict.fromkeys(re.findall(r"\]\((?!https?:)([^)]+)\)", text))
        if not is_resolvable(link)
    ]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings(page):
    assert find_broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    links = "[a](#on-a-gpu-1) [`b()`](page.md#on-a-gpu) [c](#comment) ![d](gone.png) "
    links += "`x[0](y)` [`e`](page.md#gone)"
    page.write_text(f"# On a `GPU`?\n## On a GPU\n```py\n# comment\n```\n{links}")
    assert find_broken_links(page) == ["#comment", "gone.png", "page.md#gone"]


def test_the_api_reference_has_every_public_name():
    documented = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    public = [f"{module}.{name}" for module, names in get_public_names().items() for name in names]
    assert sorted(documented) == sorted(public)
