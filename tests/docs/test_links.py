"""The manual's links lead somewhere, and the README shows the script's own loop."""

import re
import textwrap

import pytest
from project import ROOT, rud_td3

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_has_its_file_and_heading(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], name


def test_readmes_loop_is_scripts():
    loop = re.search(r"(?s)```python\n(.*?)```", PAGES[0].read_text())[1]
    assert textwrap.indent(loop, " " * 12) in rud_td3.SCRIPT_SOURCE
