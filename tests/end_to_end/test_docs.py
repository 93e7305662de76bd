"""The manual's examples run, on fewer rows, and its links lead somewhere."""

import re

import pytest

import ctrmill
from ctrmill.formats.store.versions import open_version
from tests.support.pages import DOCS, run_page

PAGES = "enrich esmm evaluation formats models own-model prepare profiling python ranking recipes"
PAGES += " synth training tuning versions"


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES.split())
def test_a_page_runs(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcomes, names = run_page(f"{page}.md", cli, most_rows=4000)
    assert outcomes or names
    assert all(outcome.out.strip() for outcome in outcomes)


def test_the_example_recipe_does_what_its_page_says(tmp_path):
    (recipe,) = re.findall(r"(?s)```toml\n(.*?)```", (DOCS / "recipes.md").read_text(encoding="utf-8"))
    (tmp_path / "recipe.toml").write_text(recipe, encoding="utf-8")
    header = "click,request,user,price,count1,count2,count3,count4,age,site,device,history\n"
    history = "|".join(["old"] * 10 + ["new"] * 50)
    rows = (f"{n % 2},r{n},u{n},{n},1,2,3,,{n},{'ab'[n < 19]},phone,{history}\n" for n in range(160))
    (tmp_path / "log.csv").write_text(header + "".join(rows))
    done = ctrmill.prepare(tmp_path / "log.csv", out=tmp_path / "store", recipe=tmp_path / "recipe.toml", split="1,0,0")
    manifest = open_version(done.path).manifest
    assert manifest.schema.dense == ("price", "count1", "count2", "count3", "count4")
    ids = {field.name: field.ids for field in manifest.fields if field.ids}
    assert ids == {"age": 1 + 16, "site": 3, "device": 3, "user": 1 + 100_000, "site_x_device": 3, "history": 3}


def test_links_lead_to_files_and_the_readme_lists_every_page():
    readme = DOCS.parent / "README.md"
    links = {
        page: {(page.parent / target).resolve() for target in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text())}
        for page in (readme, *DOCS.glob("*.md"))
    }
    assert [(page.name, target) for page in links for target in links[page] if not target.exists()] == []
    assert links[readme] >= {page.resolve() for page in DOCS.glob("*.md")}
