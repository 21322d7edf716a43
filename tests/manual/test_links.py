"""Every link to a file of the project leads somewhere, and every page can be found."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
TEXT = {"", ".py", ".c", ".h", ".md", ".yaml", ".json", ".tpl", ".txt", ".toml"}


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^-\w ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_pages_that_source_chart_and_tests_name_exist():
    folders = "egress_proxy", "manifests", "loadtest", "tests", ".ci"
    files = [*ROOT.iterdir(), *(file for folder in folders for file in (ROOT / folder).rglob("*"))]
    named = {
        (link, str(file.relative_to(ROOT)))
        for file in files
        if file.is_file() and file.suffix in TEXT
        for link in re.findall(r"\bdocs/[-\w/]+\.md(?:#[-\w]+)?", file.read_text(errors="replace"))
    }
    assert named
    assert {(link, file) for link, file in named if not resolves(link, ROOT / "README.md")} == set()


def test_the_readme_links_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(MANUAL) - linked == set()
