"""`ctrmill init`, and the recipes that the manual shows."""

import random
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import ctrmill
from ctrmill.formats.features.recipe import load_recipe
from tests.support.logs_rig import prepare, read, recipe_of, save


@pytest.fixture
def log(tmp_path):
    rng = random.Random(0)
    text = "id,userId,mobile,stars,timestamp,price,zip,tags,f1,f2,f3,click,converted\n"
    for row in range(300):
        stars = rng.randint(1, 5)
        cells = [row, rng.randrange(40), rng.randrange(2), stars, 1_700_000_000 + row, rng.lognormvariate(0, 2)]
        cells += [f"0{rng.randrange(9)}", "a|b", *rng.choices("xyz", k=3), int(stars > 3), int(rng.random() < 0.1)]
        text += ",".join(map(str, cells)) + "\n"
    return save(tmp_path / "log.csv", text)


def test_a_draft_finds_roles_and_remarks_on_a_leak(cli, log, tmp_path):
    done = cli("init", log, "--out", tmp_path / "recipe.toml")
    assert done.out.strip() == (tmp_path / "recipe.toml").read_text().strip()
    assert re.search(r'Left out: "stars", .* "click", with an AUC of 1.000: a LEAK', done.out)
    recipe = load_recipe(tmp_path / "recipe.toml")
    schema = recipe.schema
    assert (schema.labels, schema.keys) == (("click", "converted"), ("id", "userId"))
    assert (schema.dense, schema.lists) == (("price",), ("tags",))
    assert set(schema.sparse) == {"userId", "mobile", "zip", "f1", "f2", "f3", "timestamp_hour", "timestamp_weekday"}
    assert len(prepare(log, recipe, tmp_path).batch) == 300


@pytest.mark.parametrize("mark", [",", ", ", ";"])
def test_a_list_is_told_from_text_that_holds_its_separator(mark, cli, tmp_path):
    rng = random.Random(0)
    tags = [mark.join(f"t{rng.randrange(30)}" for _ in range(rng.randrange(5))) for _ in range(300)]
    rows = (f'{row % 2},"{each}","town{row % 41}{mark}land{row % 41 % 3}"\n' for row, each in enumerate(tags))
    cli("init", save(tmp_path / "log.csv", "click,tags,place\n" + "".join(rows)), "--out", tmp_path / "recipe.toml")
    recipe = load_recipe(tmp_path / "recipe.toml")
    assert (recipe.schema.lists, recipe.schema.sparse) == (("tags",), ("place",))
    assert recipe.rules["tags"].separator == mark.strip()


@pytest.mark.parametrize(("cell", "noted"), [("{} kg", True), ("{}%", True), ("{}ab", False)])
def test_numbers_with_a_unit_are_remarked_on(cell, noted, cli, tmp_path):
    log = save(tmp_path / "log.csv", "click,price\n" + "".join(f"{n % 2},{cell.format(n % 7)}\n" for n in range(99)))
    assert ('"price" looks like numbers with a unit' in cli("init", log).out) == noted


def test_an_outcome_that_is_not_chosen_is_no_field(cli, log):
    done = cli("init", log, "--label", "click", "--json").json
    assert done["labels"] == ["click"]
    assert "converted" not in done["fields"]
    assert cli("init", log, "--label", "price").code == 2


@pytest.mark.parametrize(
    ("name", "cell", "format", "parts"),
    [
        ("seen", "2024-02-01", None, ["weekday"]),
        ("seen", "2024-02-01T09:30:00+01:00", None, ["hour", "weekday"]),
        ("seen", "1.2.2024", "%d.%m.%Y", ["weekday"]),
        ("seen", "02/13/2024 9:30 AM", "%m/%d/%Y %I:%M %p", ["hour", "weekday"]),
        ("seen", "01/Feb/2024:09:30:00", "%d/%b/%Y:%H:%M:%S", ["hour", "weekday"]),
        ("seen", "February 1, 2024", "%b %d, %Y", ["weekday"]),
        ("seen", "01/02/2024", None, []),
        ("hour", "14102100", "%y%m%d%H", ["hour", "weekday"]),
        ("dt", "20120310", "%Y%m%d", ["weekday"]),
        ("ts", "1700000000", "seconds", ["hour", "weekday"]),
        ("event_time", "1700000000123", "milliseconds", ["hour", "weekday"]),
    ],
)
def test_a_time_gives_calendar_parts_unless_it_is_ambiguous(name, cell, format, parts, cli, tmp_path):
    log = save(tmp_path / "log", f"click\t{name}\tsite\n1\t{cell}\ta\n0\t{cell}\tb\n")
    recipe = recipe_of(cli("init", log).out)
    assert list(recipe.schema.fields) == ["site", *(f"{name}_{part}" for part in parts)]
    assert (recipe.time, recipe.time_format(name).format) == (name if parts else None, format)
    assert len(read(log, recipe).rows) == 2


def test_a_recipe_is_not_overwritten_unasked(cli, log, tmp_path):
    assert cli("init", log, "--out", save(tmp_path / "mine", "edits")).code == 2
    assert (tmp_path / "mine").read_text() == "edits"
    assert cli("init", log, "--out", tmp_path / "mine", "--overwrite").out == (tmp_path / "mine").read_text()


@pytest.mark.parametrize("header", ["", "_c0\t_c1\t_c2\t_c3\n", 'y\ta "b"\\\t[[x]] #\x1b\t価格\n'])
def test_a_draft_reads_its_own_log(header, cli, tmp_path):
    log = save(tmp_path / "log", header + "1\ta\t2.5\tb\n0\tc\t\td\n")
    recipe = recipe_of(cli("init", log).out)
    assert (len(recipe.schema.dense), len(recipe.schema.sparse), len(read(log, recipe).rows)) == (1, 2, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no rows"),
        ("a,b\n5,x\n", "no column of 0s and 1s"),
        ("y;n\n1;2,5\n", "--decimal"),
        ("click,site\n" + "0,a\n1,b\n" * 10, "a LEAK"),
    ],
    ids=range(4),
)
def test_a_log_that_gives_no_recipe_says_why(content, cause, cli, tmp_path):
    done = cli("init", save(tmp_path / "log", content))
    assert (done.code, cause in done.err) == (3, True)


def test_the_recipes_in_the_manual_are_valid():
    page = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text()
    (example,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert recipe_of(example).schema.crosses == ("site_x_device",)
    assert load_recipe("funnel").labels == ("click", "conversion")


def drafted(**columns):
    return load_recipe(ctrmill.init(pa.table(columns), label="click"))


@pytest.mark.parametrize("cell", ["${}.75", "{}.75 €", "-£{}.75"])
def test_amounts_of_money_are_numbers(cell, tmp_path):
    log = save(tmp_path / "log.csv", "click,x\n" + "".join(f"{n % 2},{cell.format(n)}\n" for n in range(99)))
    rows = read(log, load_recipe(ctrmill.init(log))).rows
    assert [abs(row["x"]) for row in rows] == [n + 0.75 for n in range(99)]


def test_columns_that_are_known_only_after_the_click_are_left_out():
    random = np.random.default_rng(0)
    click = random.random(5000) < 0.2
    found = ctrmill.init(
        pa.table(
            {
                "click": click,
                "played": random.lognormal(2.8 * click),  # an AUC of 0.976
                "spent": random.integers(1, 90, 5000) * (click & (random.random(5000) < 0.05)),
                "coupon": np.where(click & (random.random(5000) < 0.1), "c1", ""),
                "strong": random.normal(1.5 * click),
                "sparse": random.integers(1, 90, 5000) * (random.random(5000) < 0.01),
                "user": random.integers(3000, size=5000),
            }
        )
    )
    assert (set(found.fields), len(found.notes)) == ({"strong", "sparse", "user"}, 3)
    assert all("a LEAK" in note for note in found.notes)


def test_whole_numbers_are_measures_if_near_ones_act_alike():
    random = np.random.default_rng(0)
    worked, kind, tailed = random.integers(53, size=8000), random.integers(53, size=8000), random.zipf(1.3, 8000) % 5000
    effects = worked / 20 - 1.3 + random.normal(size=53)[kind] + random.normal(size=5000)[tailed]
    click = random.random(8000) < 1 / (1 + np.exp(-effects))
    recipe = drafted(click=click, a=worked, b=kind, d=tailed, cost=random.integers(5058, 5060, 8000))
    assert (recipe.schema.dense, recipe.schema.sparse) == (("a",), ("b", "d", "cost"))


def test_the_user_is_the_key_and_a_search_is_a_key_and_no_leak():
    random = np.random.default_rng(0)
    search = np.arange(2000) // 20
    ids = {name: random.integers(300, size=2000) for name in ("userid", "customer")}
    found = ctrmill.init(pa.table({"click": search % 3 == 0, "search_id": search, **ids}))
    assert (found.keys, found.fields, found.notes) == (("search_id", "userid"), ("userid", "customer"), ())


def test_padding_is_dropped_from_histories(tmp_path):
    random = np.random.default_rng(0)
    seen = [random.integers(1, 200, random.integers(5)).tolist() for _ in range(900)]
    padded = [each + [0] * (10 - len(each)) for each in seen]
    recipe = drafted(click=random.integers(2, size=900), item=random.integers(1, 200, 900), history=padded)
    assert (recipe.rules["history"].padding, recipe.shares) == ("0", {"history": "item"})
