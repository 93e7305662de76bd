"""`predict` and `compare` on frames and other kinds of log, and what they say of numbers that have moved."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ctrmill
from tests.support import clicks
from tests.support.logs_rig import save

TRANSFORMS = {
    "price": "standard",
    "logged": "log-standard",
    "ranged": "min-max",
    "ranked": "quantiles",
    "budget": "standard",
}
ROWS = [row | dict.fromkeys(TRANSFORMS, row["price"]) | {"budget": 0, "id": n} for n, row in enumerate(clicks.ROWS)]
TABLE = pa.Table.from_pylist(ROWS)


def with_commas(rows):
    return clicks.text(rows, separator=";", **dict.fromkeys(TRANSFORMS, lambda number: f"{number}".replace(".", ",")))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    numbers = [
        {"fields": [name], "transform": kind, "quantiles": 4 if kind == "quantiles" else None}
        for name, kind in TRANSFORMS.items()
    ]
    flags = {"recipe": clicks.RECIPE | {"numbers": numbers}, "split": "1,0,0", "decimal": "comma"}
    data = ctrmill.prepare(save(folder / "log", with_commas(ROWS)), out=folder / "store", **flags)
    return ctrmill.fit(data.path, out=folder / "run", model="lr", epochs=1, set={"tensorboard": False}).path


@pytest.fixture(scope="module")
def expected(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scores")
    ctrmill.predict(run, save(folder / "log", with_commas(ROWS)), out=folder / "scores.parquet")
    return pd.read_parquet(folder / "scores.parquet")["score"].tolist()


def test_frames_and_other_logs_score_as_the_text_does(run, expected, tmp_path, caplog):
    json, records = (
        save(tmp_path / "json", clicks.json_lines(ROWS)),
        save(tmp_path / "tf", clicks.records("tfrecord", TABLE)),
    )
    for logs in (pd.DataFrame(ROWS), pl.DataFrame(ROWS).drop("click"), json, records):
        table = ctrmill.predict(run, logs, keep=["id"])
        assert (table.column_names, table["score"].to_pylist()) == (["id", "score", "reason"], expected)
    assert ctrmill.predict(run, TABLE, keep="id")["id"] == TABLE["id"]
    assert ctrmill.predict(run, TABLE, out=tmp_path / "scores.csv").scored == 300
    assert not caplog.messages


@pytest.mark.parametrize(
    "changed",
    [
        lambda frame: frame[frame["id"] % 3 > 0],
        lambda frame: frame[::-2],
        lambda frame: frame.sample(frac=1, random_state=0).set_index("id", drop=False),
        lambda frame: frame.set_index([frame["id"] % 2, frame["id"].rename("score")]),
    ],
)
def test_scores_go_back_onto_the_right_rows_of_a_pandas_frame(run, expected, changed):
    frame = changed(pd.DataFrame(ROWS))
    frame["predicted"] = ctrmill.predict(run, frame, keep="id").to_pandas()["score"]
    assert frame["predicted"].tolist() == pytest.approx([expected[row] for row in frame["id"]], abs=1e-6)


def test_a_spark_frame_is_scored_where_it_is(run, expected, spark):
    from pyspark.sql import functions

    frame = spark.createDataFrame(ROWS).repartition(1).withColumn("a.b", functions.lit("kept"))
    assert ctrmill.init(frame).labels == ("click",)
    scored = ctrmill.predict(run, frame)
    assert scored.columns == [*frame.columns, "score", "reason"]
    assert "MapInArrow" in scored._jdf.queryExecution().toString()
    assert [row.score for row in sorted(scored.collect(), key=lambda row: row.id)] == pytest.approx(expected, abs=1e-6)
    assert ctrmill.compare(run, run, frame).rows == 300


def test_compare_takes_a_frame_and_refuses_a_versions_parts(run, expected):
    from sklearn.metrics import roc_auc_score

    found = ctrmill.compare(run, run, pl.DataFrame(ROWS))
    assert found.auc.a == pytest.approx(roc_auc_score(TABLE["click"].to_pylist(), expected), abs=1e-3)
    with pytest.raises(ctrmill.UsageError, match="hold ids and not raw values"):
        ctrmill.compare(run, run, f"{run}/../store/*/train")


def test_the_decimal_mark_is_remembered(run, tmp_path):
    log = save(tmp_path / "log", clicks.text(ROWS, **dict.fromkeys(TRANSFORMS, "{:.3f}".format) | {"budget": str}))
    assert (
        ctrmill.predict(run, log)
        == ctrmill.predict(run, log, decimal="comma")
        != ctrmill.predict(run, log, decimal="point")
    )


@pytest.mark.parametrize("factor", [100, 0.01])
def test_numbers_in_other_units_earn_a_warning(run, factor, caplog):
    moved = pd.DataFrame(ROWS).assign(
        **{name: TABLE[name].to_numpy() * factor + (name == "budget") for name in TRANSFORMS}
    )
    ctrmill.predict(run, moved)
    (warning,) = caplog.messages
    assert all(f"{name} " in warning for name in TRANSFORMS)
