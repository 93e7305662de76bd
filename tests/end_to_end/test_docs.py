"""The manual's examples run, on fewer rows, and its links lead somewhere."""

import re

import pytest

from tests.support.pages import DOCS, run_page


@pytest.mark.parametrize(
    "page", ["esmm", "evaluation", "formats", "prepare", "profiling", "python", "ranking", "synth", "versions"]
)
def test_a_page_runs(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcomes, names = run_page(f"{page}.md", cli, most_rows=4000)
    assert outcomes or names
    assert all(outcome.out.strip() for outcome in outcomes)


def test_links_lead_to_files_and_the_readme_lists_every_page():
    readme = DOCS.parent / "README.md"
    links = {
        page: {(page.parent / target).resolve() for target in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text())}
        for page in (readme, *DOCS.glob("*.md"))
    }
    assert [(page.name, target) for page in links for target in links[page] if not target.exists()] == []
    assert links[readme] >= {page.resolve() for page in DOCS.glob("*.md")}
