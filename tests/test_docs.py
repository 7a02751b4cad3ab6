import re
from pathlib import Path

import pytest

from pdtransfer.core import states

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLES = {x: y for x, y in vars(states).items() if isinstance(y, states.Transitions)}


@pytest.mark.parametrize("name", TABLES)
def test_each_transition_table_has_its_diagram(name):
    lines = [f"    {a.name} --> {b.name}: {cause}\n" for a, b, cause in TABLES[name].rows]
    diagram = f"```mermaid\nstateDiagram-v2\n    direction LR\n{''.join(lines)}```"
    assert diagram in (ROOT / "docs" / "architecture.md").read_text(), diagram


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", x.lower()).replace(" ", "-") for x in headings]
            assert anchor in slugs, f"{path}#{anchor}"
