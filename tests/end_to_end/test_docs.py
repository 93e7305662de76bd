"""The manual's examples run, on fewer rows; its reference is current; and its links lead somewhere."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.formats.store.versions import open_version
from scripts import reference
from tests.support import shop
from tests.support.pages import BLOCK, DOCS, ROOT, run_page

README = ROOT / "README.md"
PAGES = {path: path.read_text(encoding="utf-8") for path in sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])}
ROWS = 2000


def pages_to_run():
    """Every page with an example, but for those that a test runs by name, to check more."""
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r'run_page\("([\w./-]+)"', tests)
    others = (path for path in PAGES if os.path.relpath(path, DOCS) not in named)
    return [path for path in others if re.search(r"(?m)^```(sh|python)$", PAGES[path])]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return SimpleNamespace(folder=tmp_path_factory.mktemp("manual"), printed=None)


@pytest.fixture
def tutorial(shared, cli, monkeypatch):
    """Works in the tutorial's folder, where the other pages go on. It runs once, and gives what its shell printed."""
    monkeypatch.chdir(shared.folder)
    if shared.printed is None:
        shared.printed = run_page("tutorial.md", cli)[1]["shell"]
    return shared.printed


@pytest.mark.slow
def test_the_tutorial_runs_in_full_and_its_claims_hold(tutorial):
    aucs = {Path(each.path).name: each.valid["auc"] for each in ctrmill.runs("runs").runs}
    assert aucs["din"] > aucs["lr"] + 0.1
    before, after = (json.loads(text)["items"][0]["features"] for text in tutorial if '"features"' in text)
    assert before["recent"] == [] and before["category"] != "games"
    assert (after["recent"], after["category"]) == (["games"], "games")


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_to_run(), ids=lambda path: path.stem)
def test_a_page_runs(page, tutorial, cli):
    outcomes, _ = run_page(page, cli, most_rows=ROWS)
    assert all(outcome.out.strip() for outcome in outcomes)


@pytest.mark.slow
def test_the_serving_page_runs_and_its_signatures_agree(tutorial, cli):
    _, names = run_page("serving.md", cli)
    np.testing.assert_allclose(names["first"], names["scores"][:1], rtol=0, atol=1e-5)
    assert len(shop.scores(Path("scores.csv"))) == pq.read_table("enriched").num_rows


@pytest.mark.slow
def test_the_readme_takes_a_csv_to_a_report(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop.write(Path("clicks.csv"), shop.table(ROWS).select(["click", "item", "price"]))
    run_page("../README.md", cli, most_rows=ROWS)
    assert "AUC" in Path("out/first/run/report.html").read_text(encoding="utf-8")


def test_an_example_that_is_not_run_says_why():
    command = r"(ctrmill[ .]|spark-submit |python |pip |curl |export )"
    for path, text in PAGES.items():
        assert not re.search(rf"(?m)^ {{4}}{command}", BLOCK.sub("", text)), f"{path.name} has an indented example"
        for language, code, _ in BLOCK.findall(text):
            if language not in ("sh", "python", "output") and re.search(rf"(?m)^{command}", code):
                assert code.startswith("# Not run in the tests: "), f"{path.name}:\n{code}"


def test_the_reference_is_current_and_explains_every_key():
    for path, text in reference.pages().items():
        assert PAGES[path] == text, "Run `make reference`."
        assert re.findall(r"(?m)^\| (`.*?`) .*\|  \|$", text) == [], "Give each of these a comment in the code."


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


def anchors(text):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", text))
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


def links(page):
    found = re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page])
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in found]


def test_links_lead_to_files_and_headings():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or anchor not in anchors(PAGES.get(target, ""))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert PAGES.keys() - {README} <= {target for target, _ in links(README)}


def test_the_code_points_only_to_pages_that_exist():
    folders = "etl", "formats", "train", "jobs", "benchmarks", "src/ctrmill"
    paths = {path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py")}
    named = {page for path in paths for page in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert named and {ROOT / page for page in named} <= PAGES.keys()
