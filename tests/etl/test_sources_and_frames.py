"""`prepare` on containers, partitions and frames, and how a child reads its logs."""

from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.formats.store.versions import open_version
from tests.support import clicks
from tests.support.logs_rig import save


@pytest.fixture
def prepare(tmp_path):
    def run(logs, **flags):
        flags = flags if "parent" in flags else {"recipe": clicks.RECIPE} | flags
        return ctrmill.prepare(logs, out=tmp_path / "store", split="1,0,0", parts=1, **flags)

    return run


def content(made):
    return Path(made.path, "train", "part-00000.tfrecord").read_bytes()


def test_spark_gives_the_bytes_of_the_local_engine_for_a_mixture_of_logs(spark, tmp_path):
    for day, kind in enumerate(["json.gz", "orc", "tfrecord.zz", "ofrecord", "zip"]):
        (tmp_path / "t" / f"day={day}").mkdir(parents=True)
        save(tmp_path / "t" / f"day={day}" / "part-0", clicks.CONTAINERS[kind]())
    recipe = clicks.RECIPE | {"categories": [{"fields": ["site", "day"]}]}
    flags = {"recipe": recipe, "parts": 1, "test": pl.from_arrow(clicks.TABLE).with_columns(day=9)}
    local = ctrmill.prepare(tmp_path / "t", out=tmp_path / "local", **flags)
    shared = ctrmill.prepare(tmp_path / "t", out=tmp_path / "spark", spark=spark, **flags)
    assert (local.version, content(local), local.rows["train"]) == (shared.version, content(shared), 1500)
    assert open_version(local.path).manifest.splits == open_version(shared.path).manifest.splits


def test_partitions_are_part_of_the_rows_and_where_prunes_before_reading(prepare, tmp_path):
    for day in ("1", "2", "10"):
        (tmp_path / "t" / f"day={day}").mkdir(parents=True)
        save(tmp_path / "t" / f"day={day}" / "part-0", clicks.text() if day != "10" else b"PAR1, and never opened")
    recipe = clicks.RECIPE | {"categories": [{"fields": ["day"]}]}
    made = prepare(tmp_path / "t", recipe=recipe, where="day < 10")
    counts = pq.read_table(Path(made.path, "vocabulary.parquet"), filters=[("field", "=", "day"), ("count", ">", 0)])
    assert counts.select(["value", "count"]).to_pydict() == {"value": ["1", "2"], "count": [300, 300]}
    one, other = (prepare(tmp_path / "t" / f"day={day}", recipe=recipe) for day in "12")
    assert one.version != other.version
    assert "where" not in open_version(one.path).manifest.settings["reading"]


FRAMES = {
    "arrow": lambda: clicks.TABLE,
    "stream": lambda: clicks.TABLE.to_reader(64),
    "pandas": lambda: pd.DataFrame(clicks.ROWS).astype({"site": "category"}).set_index("slot"),
    "mixed objects": lambda: pd.DataFrame(
        [row | {"slot": str(row["slot"]) if n % 2 else row["slot"]} for n, row in enumerate(clicks.ROWS)]
    ),
    "polars": lambda: pl.DataFrame(clicks.ROWS).cast({"site": pl.Categorical, "tags": pl.List(pl.String)}),
    "lazy": lambda: pl.DataFrame(clicks.ROWS).lazy(),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_gives_the_rows_and_the_draft_of_its_file(kind, prepare, tmp_path):
    log = save(tmp_path / "log", clicks.text())
    assert content(prepare(FRAMES[kind]())) == content(prepare(log))
    assert sorted(ctrmill.init(FRAMES[kind]()).fields) == sorted(ctrmill.init(log).fields)


def test_what_is_wrong_with_a_frame_is_said_of_the_frame(prepare):
    with pytest.raises(ctrmill.DataError, match=r"^DataFrame has no column 'price'"):
        prepare(clicks.TABLE.drop_columns("price"))
    with pytest.raises(ctrmill.DataError, match="no rows in DataFrame"):
        prepare(clicks.TABLE[:0])
    for logs in ([clicks.TABLE], {"click": [1]}, 3):
        with pytest.raises(ctrmill.UsageError, match="Logs are paths, or one"):
            prepare(logs)
    with pytest.raises(ctrmill.UsageError, match="Filter the frame"):
        prepare(clicks.TABLE, where="slot = 5")


FIRST, NEXT = clicks.ROWS[:200], clicks.ROWS[200:]
ORDER = list(clicks.ROWS[0])
SWAPPED = [{name: row[name] for name in ("click", "slot", "site", "price", "tags")} for row in clicks.ROWS]


def thousands(rows, end=""):
    return clicks.text(rows, separator=";", price=lambda price: f"{price:.3f}{end}")


@pytest.mark.parametrize(
    ("flags", "first", "later"),
    [
        ({"decimal": "comma"}, thousands(FIRST, ",00"), thousands(NEXT)),
        ({"columns": ",".join(SWAPPED[0])}, clicks.text(SWAPPED[:200], False), clicks.text(SWAPPED[200:], False)),
        ({"quotes": "no"}, clicks.text(FIRST), clicks.text(NEXT).replace(b"news", b'"news"')),
        ({"encoding": "cp1252"}, *(clicks.text(rows).decode().encode("cp1252") for rows in (FIRST, NEXT))),
    ],
    ids=range(4),
)
def test_a_child_reads_its_logs_as_its_parent_did(flags, first, later, prepare, tmp_path):
    parent = prepare(save(tmp_path / "first", first), recipe=clicks.RECIPE | {"columns": ORDER}, **flags)
    log = save(tmp_path / "later", later)
    assert prepare(log, parent=parent.path).version == prepare(log, parent=parent.path, **flags).version


def test_a_child_whose_logs_are_saved_otherwise_is_read_as_they_are(prepare, tmp_path, caplog):
    first = clicks.text(SWAPPED[:200], False, ";", price=lambda price: f"{price}".replace(".", ","))
    flags = {"decimal": "comma", "columns": ",".join(SWAPPED[0]), "encoding": "cp1252"}
    parent = prepare(save(tmp_path / "first", first.decode().encode("cp1252")), **flags)
    child = prepare(save(tmp_path / "later", clicks.text(NEXT)), parent=parent.path)
    assert content(child) == content(prepare(pa.Table.from_pylist(NEXT), parent=parent.path))
    assert "These do not fit it" in caplog.text


@pytest.mark.parametrize("above", [0, 600])
def test_items_that_keep_their_brackets_earn_one_warning(above, prepare, tmp_path, caplog):
    top = clicks.text(tags=lambda tags: ",".join(map(str, tags)))
    odd = clicks.text(tags=str)
    logs = [save(tmp_path / "a", top * 2 + odd)] if above else [save(tmp_path / "a", top), save(tmp_path / "b", odd)]
    prepare(logs, recipe=clicks.RECIPE | {"lists": [{"fields": ["tags"], "separator": ","}]})
    assert ["brackets = true" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("spelled", "warning"),
    [
        ("(a, b)|(b,)|(b, c)", "brackets = true"),
        ("{a,b}|{b}", "brackets = true"),
        ("['a' 'b']|['b']", "brackets = true"),
        ("a;b|a|b|b;a|a;b;a", "Check the separator"),
        ("(no genres listed)|Rock, hard|Pop, soft|a, b", None),
    ],
)
def test_lists_that_the_recipe_does_not_split_earn_a_warning(spelled, warning, prepare, caplog):
    prepare(clicks.TABLE.drop_columns("tags").append_column("tags", [(spelled.split("|") * 150)[:300]]))
    assert any(warning in message for message in caplog.messages) if warning else not caplog.messages


@pytest.mark.parametrize("transform", ["none", "min-max", "log-standard"])
def test_a_number_that_never_varies_earns_a_warning(transform, prepare, caplog):
    table = clicks.TABLE.append_column("budget", [[0] * 300]).append_column("flag", [[0] * 299 + [1]])
    prepare(table, recipe=clicks.RECIPE | {"numbers": [{"fields": ["budget", "flag"], "transform": transform}]})
    assert ["one value of budget," in message for message in caplog.messages] == [True]
