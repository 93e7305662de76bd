"""What expressions do unlike Spark: text as numbers and times, any names, and refusals."""

import datetime
import pickle
import subprocess
import sys

import pyarrow as pa
import pytest

from ctrmill.etl.enrich.expressions import formula
from ctrmill.etl.enrich.expressions.formula import names_in
from ctrmill.formats.core.errors import DataError, UsageError
from tests.support.events import bound

ROWS = pa.table(
    {
        "time": ["2024-03-01T10:00:00Z", "2024-03-01 11:10:00+01:00", "1709334000"],
        "price": ["4.5", "$100", "NA"],
        "sale": pa.array([None, "NA", "2"], pa.large_string()),
        "budget": pa.array(["10", "20", "3"]).dictionary_encode(),
        "id": ["007", "9007199254740993", "9007199254740992"],
        "seen": [["9", "10"], [], ["7", None]],
        "ids": [[7], [9007199254740992], [9007199254740992]],
        "user": [{"id": "12"}, {"id": "3"}, None],
        "user_id": pa.array([1, 2, 255], pa.uint8()),
        "naive": [datetime.datetime(2024, 7, 1, 9)] * 3,
    }
)


def parsed(sql, rows=ROWS):
    return bound(sql, rows, "Europe/Paris")[0]


def computed(sql, rows=ROWS, **options):
    found, batch = bound(sql, rows, "Europe/Paris", **options)
    return found.values(batch).to_pylist()


@pytest.mark.parametrize(
    ("sql", "expected", "numeric"),
    [
        ("price > 4", [True, True, None], "price"),
        ("price in (100, 4.50)", [True, True, None], "price"),
        ("price between sale and budget", [None, False, None], "price sale budget"),
        ("coalesce(sale, price) <= budget", [True, False, True], "sale price budget"),
        ("nvl(price, 0)", [4.5, 100, 0], "price"),
        ("nullif(budget, 10)", [None, 20, 3], "budget"),
        ("greatest(price, budget)", [10, 100, 3], "price budget"),
        ("array_max(array(price, budget))", [10, 100, 3], "price budget"),
        ("if(price > 5, concat('$', price), '')", ["", "$$100", ""], "price"),
        ("array_max(seen)", [10, None, 7], ""),
        ("seen[0] < budget", [True, None, False], "budget"),
        ("array_contains(seen, 7.0)", [False, False, True], ""),
        ("split(price, 'x')[0] > 4", [True, True, None], ""),
        ("user.id > budget", [True, False, None], "budget"),
        ("cast(id as bigint) % 2", [1, 1, 0], "id"),
        ("id = 9007199254740993", [False, True, False], "id"),
        ("id in (7, 9007199254740993)", [True, True, False], "id"),
        ("array_contains(ids, id)", [True, False, True], "id"),
        ("coalesce(sale, id)", ["007", "NA", "2"], ""),
        ("id = '7' or id = budget", [False] * 3, ""),
        ("string(price) < string(budget)", [False, True, False], ""),
        ("'${env:HOME}' || '${x}'", ["${env:HOME}${x}"] * 3, ""),
        ("UserId + 1", [2, 3, 256], ""),
        ("hour(time) + hour(naive)", [20, 20, 9], ""),
        ("time >= '2024-03-01 11:05:00'", [False, True, True], ""),
    ],
)
def test_text_is_a_number_or_a_time_where_it_is_used_as_one(sql, expected, numeric):
    assert computed(sql) == expected
    assert [own.name for own in parsed(sql).inputs if own.number_for] == numeric.split()


@pytest.mark.parametrize(
    ("format", "time", "signup"),
    [
        (None, "1709283600", "1707987600"),
        (None, 1709283600000, 1707987600000),
        ("%d/%m/%Y %H", "01/03/2024 10", "15/02/2024 10"),
        ("%y%m%d%H", 24030110, "2024-02-15"),
        ("milliseconds", "1709283600000", "2024-02-15"),
    ],
)
def test_other_columns_of_times_are_read_as_the_time_is(format, time, signup):
    rows = pa.table({"time": [time], "signup": [signup]})
    sql = "array(hour(time), datediff(time, signup), int(time > coalesce(signup, signup)))"
    assert computed(sql, rows, time_format=format) == [[10, 15, 1]]


def test_the_decimal_mark_is_that_of_columns_only():
    assert computed("price + '0.25'", pa.table({"price": ["1.234,5"]}), decimal="comma") == [1234.75]


@pytest.mark.parametrize("name", ["like", "end", "show", "date", "time", "interval", "order", "values", "left", "if"])
def test_a_column_may_have_a_keyword_as_its_name(name):
    sql = f"{name} - case when not {name} in (1) and {name} like '2' then {name} else 0 end * {name}"
    assert names_in(sql) == [name]
    assert computed(sql, pa.table({name: [1, 2]})) == [1, -2]
    assert computed(name, pa.table({name: [0, 2]}), condition=True) == [False, True]


def test_names_are_listed_as_written_and_inputs_as_stored():
    sql = "User.ID + `a.b ``c``; --` + size(seen) -- price"
    assert names_in(sql) == ["User", "User.ID", "a.b `c`; --", "seen"]
    inputs = parsed(sql, ROWS.append_column("a.b `c`; --", [[1, 2, 3]])).inputs
    assert [column.name for column in inputs] == ["user", "a.b `c`; --", "seen"]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("max(price)", "function max is not among .* add that column to the frame before `enrich`"),
        ("rand() < 0.5", "function rand"),
        ("now()", "function now"),
        ("current_date", "current_date is not among"),
        ("avg(price) over (partition by id)", "a window"),
        ("price in (select 1)", "a subquery"),
        ("price & 1", "price & 1 is not among"),
        ("time + interval 1 month", "MONTH is not among"),
        ("cast(price as binary)", "cast of string to binary"),
        ("lower(price, 1)", "lower with 2 arguments"),
        ("id rlike '(?=a)'", "RE2 cannot run"),
        ("id rlike '[a-z&&[^b]]'", "inside a class"),
        ("split(id, '|')", "can match empty text"),
        ("regexp_extract(id, 'a')", "regexp_extract cannot take"),
        ("id like price", "must be written out"),
        ("date_format(time, 'ww')", "'ww' in a pattern"),
        ("time > '03/01/2024'", "'03/01/2024' is not a time"),
        ("hour(time + 3600)", "Give its unit"),
        ("naive + 1", "is used as a number"),
        ("seen + 1", "cannot take"),
        ("price[0]", "an array is needed"),
        ("prise * 2", "no column 'prise' in the rows. Did you mean 'price'"),
        ("user.age", "no member 'age'"),
        ("price budget", "is not among"),
        *((sql, "not a valid Spark SQL") for sql in ("", "price >", "1) + (2", "1; 2", "'open", "1, 2")),
        pytest.param("1" + " " * 20_000, "over 20,000 characters", id="long"),
        pytest.param("abs(" * 21 + "1" + ")" * 21, "over 20 brackets", id="nested"),
        pytest.param("1" + " + 1" * 101, "over 100 operations", id="chained"),
        pytest.param("not " * 4000 + "true", "not a valid|over 100 operations", id="negated"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(sql, message):
    with pytest.raises(UsageError, match=message):
        parsed(sql)


def test_expressions_at_the_limits_work_in_steps_of_rows(monkeypatch):
    monkeypatch.setattr(formula, "STEP_ROWS", 2)
    assert computed("abs(" * 20 + "1" + " + 1" * 79 + ")" * 20) == [80] * 3
    assert computed(" or ".join(f"user_id = {n}" for n in range(2, 200))) == [False, True, False]
    assert computed(f"user_id in {tuple(range(2, 2000))}") == [False, True, True]


def test_typed_ids_beyond_a_bigint_are_refused_and_not_rounded():
    with pytest.raises(DataError, match="'id' holds numbers beyond a bigint"):
        computed("id % 10", pa.table({"id": pa.array([2**63], pa.decimal128(20))}))


@pytest.mark.slow
def test_tasks_and_their_pickled_expressions_need_none_of_the_drivers_libraries():
    script = (
        "import pickle, sys; sys.modules.update(dict.fromkeys(['pandas', 'psutil', 'pydantic', 'rich', 'sqlglot']))\n"
    )
    script += "from ctrmill.etl.enrich import latest, parsing, state, writing; del sys.modules['pandas']\n"
    script += "found, rows = pickle.load(sys.stdin.buffer); print(found.values(rows).to_pylist())"
    sent = pickle.dumps(bound("hour(time) + price", ROWS, "Europe/Paris"))
    assert subprocess.check_output([sys.executable, "-c", script], input=sent) == b"[15.5, 111.0, None]\n"
