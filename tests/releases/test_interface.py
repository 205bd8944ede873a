"""A program that was written against a release keeps working. Nothing may be taken out of interface.txt."""

import re
from pathlib import Path

from tests.releases.interface import current, released

ROOT = Path(__file__).parents[2]
PAGES = {
    "python": "scripts",
    "key": "monitor",
    "state": "monitor",
    "ctl": "monitor",
    "drill": "healing",
    "event": "run-directory",
}


def test_nothing_that_was_released_has_disappeared():
    assert not released() - current()


def test_all_that_is_public_is_on_the_list():
    assert not current() - released(), "Add it with: python -m tests.releases.interface"


def test_all_that_is_public_is_in_the_docs():
    def is_documented(line):
        kind, *_, name = line.split()
        page = (ROOT / "docs" / f"{PAGES.get(kind, 'configuration')}.md").read_text()
        return re.search(rf"(?<![\w-]){re.escape(name.removeprefix('dataset.columns.'))}(?![\w-])", page)

    assert not sorted(line for line in released() if not is_documented(line))


def test_every_link_between_the_docs_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"
