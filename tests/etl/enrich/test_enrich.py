"""`enrich` as users meet it: the command, frames, expressions on text, and what it refuses."""

import datetime
import json
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.etl.enrich import blocks
from ctrmill.formats.features.recipe import load_recipe
from tests.support.events import written

LOG = """\
request,time,user,item,price,budget,zip
r1,2024-03-01T10:00:00Z,ann,007,4.5,10,02134
r2,2024-03-01 11:10:00+01:00,ann,7,9,10,9007199254740993
r3,2024-03-01T10:30:00Z,ann,7,NA,3,9007199254740992
r4,2024-03-01T12:00:00Z,,7,11,4,1
"""
SIGNUPS = "time,signup\n" + "".join(
    f"2024-03-01T10:00:00Z,{day}\n" for day in ("15/02/2024", "", "NA", "16/02/2024", "2024-02-17")
)
OUTCOME = {"name": "click", "logs": "clicks.csv", "on": ["request"], "within": "30m"}


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(LOG)
    (tmp_path / "clicks.csv").write_text("request,time\nr1,1709288400\nr2,1709290000000\n")  # 10:20, and 10:46:40
    (tmp_path / "items.csv").write_text("item,kind\n007,film\n7,book\n7,game\n")
    return tmp_path


def column(folder, name):
    return [row[name] for row in written(folder)]


def test_the_command_holds_back_open_windows_and_a_later_run_writes_them(logs, cli):
    with (logs / "clicks.csv").open("a") as clicks:
        clicks.write("r0,2024-03-01T12:00:00Z\n")
    (logs / "job").mkdir()
    (logs / "job" / "kinds.txt").write_text("Stock list\n\n Kind ; ITEM \nfilm;007\nbook; 7\n")
    (logs / "job" / "spec.toml").write_text(
        'time = "time"\n[[joins]]\nlogs = "kinds.txt"\non = ["item"]\nprefix = "item_"\n'
        '[[outcomes]]\nname = "click"\nlogs = "../clicks.csv"\non = ["request"]\nwithin = "30m"\n'
        '[[counts]]\nname = "clicks"\nby = ["user"]\nsum = "click"\n'
    )
    first = cli("enrich", "log.csv", "--spec", "job/spec.toml", "--out", "one", "--json").json
    assert (first["rows"], first["held_back"], first["next_since"]) == (3, 1, "2024-03-01T11:30:00.000001Z")
    assert [(row["click"], row["clicks"], row["item_Kind"]) for row in written("one")] == [
        (1, 0, "film"),
        (0, 0, "book"),  # the click on r1 came later than this row
        (0, 1, "book"),
    ]

    (logs / "new.jsonl").write_text(json.dumps({"request": "r5", "time": 1709384400, "user": "ann", "item": 7}) + "\n")
    later = ("--earlier", "log.csv", "--since", first["next_since"], "--until", "2024-03-03")
    second = cli("enrich", "new.jsonl", "--spec", "job/spec.toml", "--out", "two", *later)
    assert "Wrote 2 rows" in second.out and "has no column 'price'" in second.err
    assert [(row["request"], row["clicks"]) for row in written("two")] == [("r4", 0), ("r5", 1)]
    assert "is not empty" in cli("enrich", "log.csv", "--spec", "job/spec.toml", "--out", "two").err


def test_the_earlier_logs_may_be_the_table_that_holds_the_new_partition(logs):
    for day in (1, 2):
        (folder := logs / "shop=a" / "table" / f"day={day}").mkdir(parents=True)
        (folder / "0.csv").write_text(f"time,user\n2024-03-0{day} 10:00,ann\n2024-03-0{day} 11:00,ann\n")
    spec = {"time": "time", "counts": [{"name": "n", "by": ["shop", "user"]}]}
    run = partial(ctrmill.enrich, earlier="shop=a/table", spec=spec, out="out")
    with pytest.raises(ctrmill.UsageError, match="--earlier names only the new logs"):
        run("shop=a/table", where="day = 2")
    done = run(["shop=a/table/day=2", "shop=a/table/day=2/0.csv"], until="2024-04-01")
    assert done.next_since == "2024-03-02T11:00:00.000001Z"
    assert [(row["shop"], row["day"], row["n"]) for row in written("out")] == [("a", "2", 2), ("a", "2", 3)]


def test_expressions_take_text_as_numbers_where_they_use_it_so(logs):
    cases = {
        "price > 4": [True, True, None, True],
        "price < budget": [True, True, None, False],
        "price in (9, 4.50)": [True, True, None, False],
        "coalesce(price, 0) > 4": [True, True, False, True],
        "greatest(price, 5) / 2": [2.5, 4.5, 2.5, 5.5],
        "budget / (price - 9)": [10 / -4.5, None, None, 2.0],
        "concat(item, '-', substr(zip, 1, 2))": ["007-02", "7-90", "7-90", "7-1"],
        "item = '7' and User is not null": [False, True, True, False],
        "cast(zip as bigint) % 2": [0, 1, 0, 1],
        "hour(time)": [11, 11, 11, 13],
        "if(price > 9, concat('$', price), '')": ["", "", "", "$11"],
        "split(request, 'r')[1]": ["1", "2", "3", "4"],
    }
    spec = {"time": "time", "zone": "Europe/Paris", "columns": {f"c{at}": sql for at, sql in enumerate(cases)}}
    ctrmill.enrich("log.csv", spec=spec, out="out")
    assert {sql: column("out", f"c{at}") for at, sql in enumerate(cases)} == cases
    assert column("out", "zip")[0] == "02134"


def test_frames_keep_their_types_and_any_names_and_their_order_across_parts(spark, logs, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 4)
    odd, start = "a.b `c`; --", datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    events = spark.range(0, 10, 1, 3).selectExpr(
        "timestamp_seconds(1704067200 + 9 - id) as row",
        "id % 2",
        "array(id, 1) as key",
        "named_struct('x', id) as time",
    )
    spec = {
        "time": "row",
        "joins": [{"logs": "side", "on": [odd]}],
        "histories": [{"name": "it's", "by": [], "of": "next", "max_items": 2}],
        "columns": {"next": "`a.b ``c``; --` + time.x"},
    }
    side = pa.table({odd: [1.0, float("nan")], "at": ["one", "none"]})
    done = ctrmill.enrich(events.toDF("row", odd, "key", "time"), spec=spec, out="out", tables={"side": side})
    assert len(done.files) == 3 and done.unmatched == {"joins.0": 0.5}
    nexts = [n + n % 2 for n in range(10)]
    assert written("out") == [
        {
            "row": start + datetime.timedelta(seconds=9 - n),
            odd: n % 2,
            "key": [n, 1],
            "time": {"x": n},
            "at": "one" if n % 2 else None,
            "it's": nexts[n + 1 : n + 3][::-1],
            "next": nexts[n],
        }
        for n in range(10)
    ]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"count": []}, "unknown key 'count' .did you mean 'counts'"),
        ({"counts": [{"name": "n", "by": ["user"], "over": "7"}]}, "counts.0: 'over' must be a length of time"),
        ({"histories": [{"name": "h", "by": ["user"]}]}, "'histories.0.of' is missing"),
        ({"histories": [{"name": "h", "by": [], "of": "item", "max_items": 0}]}, "histories.0: 'max_items' must be"),
        ({"outcomes": [OUTCOME], "columns": {"Click": "1"}}, "outcomes.0 and columns.Click both have the name"),
        ({"counts": [{"name": "n", "by": [], "sum": "price", "max": "price"}]}, "counts.0: 'sum' and 'max' each need"),
        ({"counts": [{"name": "n", "by": [], "half_life": "1d", "over": "1d"}]}, "counts.0: 'half_life' takes the"),
        ({"joins": [{"logs": "items.csv", "on": ["item"], "delay": "1h"}]}, "joins.0: 'delay' counts from"),
        ({"zone": "Mars"}, "'Mars' is unknown"),
        ({"joins": [{"logs": "items.csv", "on": ["item"], "time_format": "%Q"}]}, "joins.0: time_format has '%Q'"),
        ({"time": "tme"}, "time: there is no column 'tme' in log.csv. Did you mean 'time'"),
        ({"joins": [{"logs": "absent.csv", "on": ["item"]}]}, "joins.0.logs: .*absent.csv matches no file"),
    ],
)
def test_a_bad_spec_is_refused_before_an_engine_starts(logs, spec, message):
    with pytest.raises(ctrmill.UsageError, match=message):
        ctrmill.enrich("log.csv", spec={"time": "time"} | spec, out="out", master="no such master")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"counts": [{"name": "n", "by": ["usr"]}]}, "counts.0.by: there is no column 'usr'"),
        ({"counts": [{"name": "n", "by": [], "where": "price >"}]}, "counts.0.where: .* is not a valid Spark SQL"),
        ({"counts": [{"name": "price", "by": []}]}, "counts.0: there is already a column 'price'"),
        ({"joins": [{"logs": "clicks.csv", "on": ["request"]}]}, "joins.0: there is already a column 'time'.*prefix"),
        ({"joins": [{"logs": "items.csv", "on": ["user"]}]}, "joins.0.on: there is no column 'user' in .*items.csv"),
        ({"columns": {"a": "prise * 2"}}, "columns.a: there is no column 'prise'"),
        ({"columns": {"a": "b + 1", "b": "a + 1"}}, "columns.a, columns.b need each other's"),
        ({"columns": {"a": "avg(price) over (partition by user)"}}, "columns.a: .* give one value from one row"),
        ({"columns": {"a": "max(price)"}}, "one value from one row"),
        ({"columns": {"a": "explode(array(1, 2))"}}, "one value from one row"),
        ({"columns": {"a": "(select 1)"}}, "one value from one row"),
        ({"columns": {"a": "rand() < 0.5"}}, "columns.a: the function rand is not among"),
        (
            {"outcomes": [OUTCOME], "columns": {"skip": "1 - click"}, "counts": [{"name": "n", "by": ["skip"]}]},
            "counts.0.by: 'skip' depends on the row's own outcome",
        ),
    ],
)
def test_a_spec_that_does_not_fit_the_logs_is_refused_before_any_row_is_read(logs, monkeypatch, spec, message):
    monkeypatch.delattr("ctrmill.etl.enrich.reading.LogTable.scan")
    with pytest.raises(ctrmill.UsageError, match=message):
        ctrmill.enrich("log.csv", spec={"time": "time"} | spec, out="out")


@pytest.mark.parametrize(
    ("log", "spec", "message"),
    [
        (LOG, {"joins": [{"logs": "items.csv", "on": ["item"]}]}, "repeated key, in 2 rows with item = '7'"),
        (LOG + "r5,noon,,,,,\nr6\n", {}, "2 of the 6 rows .*'time' is not a time .*log.csv, line 6.*1 fields, not 7"),
        ("time,user\n14102100,a\n14103023,b\n", {}, "runs from 14102100 to 14103023, which may be dates"),
        (LOG.replace("4.5", '"4,5"'), {"columns": {"a": "price > 1"}}, "'price' needs --decimal.*line 2"),
        (LOG, {"columns": {"a": "user > 1"}}, "columns.a takes 'user' as a number, but in 3 rows"),
        (SIGNUPS, {"columns": {"a": "datediff(time, signup)"}}, "columns.a takes 'signup' as a time.* 2 .*'15/02/2024"),
        (SIGNUPS, {"columns": {"a": "time > coalesce(signup, signup)"}}, "'signup' as a time.*to_date"),
        ("time,signup\n1709288400,45352\n1709288401,20240301\n", {"columns": {"a": "year(signup)"}}, "2 rows.*'45352'"),
        (SIGNUPS, {"columns": {"a": "to_date(signup, 'MM/dd/yyyy')"}}, "'signup' as a time, but in 3 rows"),
    ],
)
def test_bad_logs_are_explained_and_nothing_is_written(logs, log, spec, message):
    (logs / "log.csv").write_text(log)
    with pytest.raises(ctrmill.DataError, match=message):
        ctrmill.enrich("log.csv", spec={"time": "time"} | spec, out="out")
    assert sorted(path.name for path in logs.iterdir()) == ["clicks.csv", "items.csv", "log.csv"]


@pytest.mark.parametrize(
    ("sql", "ages", "warns"),
    [
        ("to_date(signup, 'dd/MM/yyyy')", [15, None, None, 14, None], True),
        ("coalesce(to_date(signup, 'dd/MM/yyyy'), date(signup))", [15, None, None, 14, 13], False),
        ("string(signup)", [None, None, None, None, 13], False),
    ],
)
def test_a_second_time_may_have_any_spelling_that_the_spec_tries(logs, caplog, sql, ages, warns):
    (logs / "log.csv").write_text(SIGNUPS)
    ctrmill.enrich("log.csv", spec={"time": "time", "columns": {"age": f"datediff(time, {sql})"}}, out="out")
    assert column("out", "age") == ages
    assert ("such as '2024-02-17'. There it counts as missing" in caplog.text) == warns


def test_a_task_that_fails_while_writing_leaves_the_earlier_output(logs):
    (logs / "out").mkdir()
    pq.write_table(pa.table({"old": [1]}), logs / "out" / "part-00000.parquet")
    frame = pa.table({"time": [1_700_000_000] * 2, "id": pa.array([1, 10**25], pa.decimal128(30))})
    with pytest.raises(ctrmill.DataError, match=r"columns.a: 'id' holds numbers beyond"):
        ctrmill.enrich(frame, spec={"time": "time", "columns": {"a": "id + 1"}}, out="out", overwrite=True)
    assert written("out") == [{"old": 1}]
    assert sorted(path.name for path in logs.iterdir()) == ["clicks.csv", "items.csv", "log.csv", "out"]


def test_init_takes_the_roles_of_the_columns_from_enrich(tmp_path):
    ctrmill.synth(rows=600, days=2, kind="events", out=tmp_path / "events")
    spec = tmp_path / "events" / "spec.toml"
    spec.write_text(
        spec.read_text()
        .replace('"click"\nlogs', '"hit"\nlogs')
        .replace("item_views", "n")
        .replace('sum = "click"', 'sum = "hit"')
        .replace("click = 1", "hit = 1")
        + 'gain = "(1 - hit) * price"\n'
    )
    ctrmill.enrich(tmp_path / "events" / "impressions", spec=spec, out=tmp_path / "out")
    recipe = load_recipe(ctrmill.init(tmp_path / "out"))
    assert (recipe.labels, recipe.time, recipe.shares) == (("hit",), "time", {"clicked_categories": "category"})
    assert {"n", "item_clicks"} <= {*recipe.schema.dense} and "gain" not in recipe.schema.fields


def test_keys_of_several_columns_stay_apart_and_come_back_in_their_types(tmp_path):
    day, marks = datetime.date(2024, 3, 1), ["a\x1fb", "a", "a\x1e1b", "a\x1fb"]
    columns = {"a": marks, "b": ["c", "b\x1fc", "c", "c"], "n": [7.0] * 4, "day": [day] * 4, "on": [True] * 4}
    spec = {"time": "time", "counts": [{"name": "seen", "by": list(columns)}]}
    frame = pa.table({"time": [1_700_000_000 + n for n in range(4)], **columns})
    done = ctrmill.enrich(frame, spec=spec, out=tmp_path / "out", latest=tmp_path / "latest")
    assert column(done.path, "seen") == [0, 0, 0, 1]
    assert {tuple(row.values()) for row in written(done.latest[0])} == {
        (a, b, 7.0, day, True, seen) for a, b, seen in zip(marks, columns["b"], (2, 1, 1), strict=False)
    }


def test_sums_are_exact_and_a_term_that_is_too_large_is_refused(tmp_path):
    spec = {"time": "time", "counts": [{"name": "n", "by": [], "sum": "x", "over": "2s"}]}
    terms = [1e16, 0.1, 0.2, -1e-300, -5e-13, float("inf"), 0]
    frame = pa.table({"time": [1_700_000_000 + n for n in range(7)], "x": terms})
    ctrmill.enrich(frame, spec=spec, out=tmp_path / "out")
    assert column(tmp_path / "out", "n") == [0, 1e16, 1e16, 0.3, 0.2, -1e-12, -1e-12]
    with pytest.raises(ctrmill.DataError, match=r"counts.0: 'x' holds 1e\+17"):
        ctrmill.enrich(frame.set_column(1, "x", [[1e17] * 7]), spec=spec, out=tmp_path / "other")
