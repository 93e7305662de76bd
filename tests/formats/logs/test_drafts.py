"""What `init` makes of lists, vectors, labels and headers as people save them. Each draft is checked by its rows."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrmill.formats.features.recipe import load_recipe
from tests.support import clicks
from tests.support.logs_rig import read, recipe_of, save


def joined(mark, around="{}", item="{}"):
    return lambda tags: around.format(mark.join(map(item.format, tags)))


TURNS = itertools.cycle([1, 2])
TYPED = ["click:float", "site:token", "slot:token", "price:float", "tags:token_seq"]
SAME = {
    "python": clicks.text(tags=str),
    "numpy": clicks.text(tags=lambda tags: str(np.array(tags))),
    "quoted items": clicks.text(tags=joined(", ", "[{}]", "'{}'")),
    "postgres": clicks.text(tags=joined(",", "{{{}}}")),
    "tuples": clicks.text(tags=lambda tags: str(tuple(tags))),
    **{repr(mark): clicks.text(tags=joined(mark)) for mark in "^ ;#"},
    "hive": clicks.text(separator="\x01", tags=joined("\x02"), site=lambda site: site or r"\N"),
    "NULL": clicks.text(site=lambda site: site or "NULL"),
    "typed header": clicks.text(header=TYPED, separator="\t", tags=joined(" ")),
    **{
        " ".join(pair): clicks.text(click=pair.__getitem__)
        for pair in (("f", "t"), ("-1", "1"), ("N", "Y"), ("1", "2"), ("view", "click"), ("not clicked", "clicked"))
    },
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(save(tmp_path_factory.mktemp("clean") / "log", clicks.text()), load_recipe(clicks.RECIPE)).rows


@pytest.fixture
def drafted(cli, tmp_path):
    def draft(content, *flags):
        log = tmp_path / "log"
        pq.write_table(content, log) if isinstance(content, pa.Table) else save(log, content)
        recipe = recipe_of(cli("init", log, *flags, "--json").json["recipe"])
        return recipe, read(log, recipe).rows

    return draft


@pytest.mark.parametrize("name", SAME)
def test_a_draft_reads_a_respelled_log_as_the_clean_one(name, drafted, clean):
    assert drafted(SAME[name])[1] == clean


@pytest.mark.parametrize("header", [["0", "1", "2", "3", "click"], ["101", "102", "103", "104", "105"]])
def test_a_header_of_numbers_is_no_row(header, drafted):
    rows = [
        {"mobile": n % 2, **{k: row[k] for k in ("site", "slot", "price", "click")}}
        for n, row in enumerate(clicks.ROWS)
    ]
    _, found = drafted(clicks.text(rows, header), "--label", header[-1])
    assert [row[header[-1]] for row in found] == [row["click"] for row in rows]


@pytest.mark.parametrize(
    ("content", "flag"),
    [
        (
            clicks.text([{"row": n, **row} for n, row in enumerate(clicks.ROWS)], list(clicks.ROWS[0])),
            "--skip-columns 1",
        ),
        ("user,2019,click\n" + "".join(f"u{n},{n},{n % 2}\n" for n in range(30)), "--header"),
        (clicks.text(click=lambda click: click * next(TURNS)), "--target"),
    ],
    ids=range(3),
)
def test_a_log_that_could_be_misread_names_the_flag(content, flag, cli, tmp_path):
    done = cli("init", save(tmp_path / "log", content))
    assert (done.code, flag in done.err) == (3, True)


@pytest.mark.parametrize(("separator", "mark"), [("\t", "|"), ("\t", ","), (",", "|"), ("\x01", ";")])
def test_a_list_in_the_middle_of_a_row_is_not_taken_for_its_columns(separator, mark, drafted, clean):
    rows = [{name: row[name] for name in ("click", "slot", "price", "tags", "site")} for row in clicks.ROWS]
    _, found = drafted(clicks.text(rows, False, separator, tags=joined(mark)))
    assert [(row["column1"], row["column4"]) for row in found] == [(row["click"], row["tags"]) for row in clean]


def test_labels_side_by_side_are_all_labels_and_an_amount_that_is_mostly_0_is_none(drafted):
    rng = np.random.default_rng(0)
    rich, single, age = (rng.integers(0, most, 900) for most in (2, 2, 90))
    gains = rng.integers(100, 9999, 900) * (rng.random(900) < 0.03)
    recipe, _ = drafted(pa.table({"rich": rich, "single": single, "age": age, "gains": gains, "job": ["a"] * 900}))
    assert (recipe.labels, recipe.schema.dense) == (("rich", "single"), ("age", "gains"))


def test_targets_and_labels_that_rows_lack(drafted):
    rows = [
        row | {"pay": row["slot"] % 2 if row["click"] else None, "watched": n % 9 * 1.5}
        for n, row in enumerate(clicks.ROWS)
    ]
    recipe, found = drafted(clicks.text(rows), "--target", "watched")
    assert (recipe.labels, recipe.targets, recipe.optional, len(found)) == (
        ("click", "pay"),
        ("watched",),
        ("pay",),
        300,
    )


def test_the_time_of_an_outcome_is_a_leak(drafted):
    rows = [
        row | {"paid_at": f"2024-01-01 10:{n % 60:02}:{n // 60:02}" * row["click"]} for n, row in enumerate(clicks.ROWS)
    ]
    assert not drafted(clicks.text(rows))[0].times


@pytest.mark.parametrize("spell", [str, joined(" "), joined("|"), lambda floats: str(np.array(floats))])
def test_floats_of_one_length_are_a_vector(spell, drafted):
    rows = [row | {"title": [n / 8, -0.5, 2.25]} for n, row in enumerate(clicks.ROWS)]
    recipe, found = drafted(clicks.text(rows, title=spell))
    assert (recipe.schema.vectors, found[3]["title"]) == ((("title", 3),), [0.375, -0.5, 2.25])


def test_a_history_shares_the_ids_of_its_items_and_other_lists_do_not(drafted):
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(0, most, 900) for name, most in (("click", 2), ("user", 150), ("item", 200))}
    lists = {
        name: [rng.integers(0, 200, rng.integers(4)) for _ in range(900)] for name in ("history", "hist_items", "tags")
    }
    assert drafted(pa.table(columns | lists))[0].shares == {"history": "item", "hist_items": "item"}


def test_our_own_record_layout_gives_a_field_for_each_id(drafted):
    rng = np.random.default_rng(0)
    label, dense, sparse = rng.integers(0, 2, (99, 1)), rng.random((99, 4), np.float32), rng.integers(0, 9, (99, 3))
    recipe, rows = drafted(pa.table({"label": list(label), "dense": list(dense), "sparse": list(sparse)}))
    assert (recipe.labels, recipe.schema.fields) == (("label",), ("dense", "sparse_0", "sparse_1", "sparse_2"))
    assert [[int(row[f"sparse_{at}"]) for at in range(3)] for row in rows] == sparse.tolist()
