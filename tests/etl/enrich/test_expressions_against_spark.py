"""Holds every function of expressions equal to real Spark's, in value and type, on generated rows."""

import datetime
import math
import random
from decimal import Decimal

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema

from ctrmill.etl.enrich.expressions import syntax
from ctrmill.etl.enrich.expressions.formula import FUNCTIONS
from tests.support.events import bound

ZONE, ROWS = "Europe/Paris", 300

# Expressions are parted by " ; " and by lines. The columns are those of `generated`.
LISTED = r"""
i + j ; i - n ; i * j ; n * n ; b + b ; b * 2 ; f + i ; f * 0.5 ; x + i ; x - y ; x * y ; -i ; -x ; +i ; - -3 ; i + null
i / j ; x / y ; i % j ; n % i ; x % y ; mod(i, 3) ; pmod(i, j) ; pmod(x, 3) ; i div j ; n div -1 ; 1 + 2 * i - j % 4 / 2
k * 0.1 ; k * 0.1 = 0.3 ; 0.1 + 0.2 ; k * 0.1 % 0.2 ; m + 0.005 ; m * k ; m > 1.1 ; floor(k * 0.7) ; 1e3 ; 5L + i
.5 * x ; abs(i) ; abs(x) ; negative(n) ; round(x) ; round(x, 2) ; round(x, -1) ; round(k * 17, -1) ; round(m, 1)
round(f, 1) ; floor(x) ; ceil(x) ; ceiling(i) ; floor(n) ; sign(x) ; signum(i) ; sqrt(x) ; cbrt(x) ; exp(x) ; expm1(x)
ln(x) ; log(x) ; log(y, x) ; log2(x) ; log10(i) ; log1p(x) ; pow(x, y) ; power(k, 2) ; atan2(x, y) ; sin(x) ; cos(x)
tan(k) ; asin(x) ; acos(x) ; atan(x) ; tanh(x) ; radians(x) ; degrees(x) ; i = j ; i == k ; x = y ; x != y ; i <> j
x < y ; x <= y ; x > i ; n >= i ; f > 0.1 ; x <=> y ; s <=> t ; p = q ; p < q ; s = t ; s > 'b' ; lower(s) < lower(t)
p = 1 ; d < e ; at >= d ; at < '2024-03-31 02:30:00' ; d = '2024-03-31' ; k between -2 and j ; x not between y and 3
s between 'a' and 'c' ; k between 1 and 3 and p ; k in (1, -2, 3) ; k not in (1, null) ; x in (0, 2.5)
s in ('a', '', 'É') ; k in (j, 2) ; d in (date '2024-03-31') ; p and q ; p or q ; not p ; not p and q or k > 0
not k = 1 ; p is true ; p is not false ; x is null ; a is not null ; x is distinct from y ; s is not distinct from t
isnull(s) ; isnotnull(r) ; isnan(x) ; nanvl(x, y) ; null = null ; if(p, i, x) ; if(p, s, null) ; if(p, 'a', 1)
if(p, a, null) ; if(p, 1, 0.5) ; case when p then 1 when q then n end
case k when 1 then 'one' when j then s else 'other' end ; case when x > 0 then d else at end ; coalesce(i, n, 0)
coalesce(s, t, '-') ; coalesce(a, array(1)) ; nvl(x, 0) ; ifnull(p, false) ; nvl2(s, i, j) ; nullif(k, 1)
nullif(s, '') ; greatest(i, j, 0) ; least(x, y) ; greatest(x, y) ; least(d, e) ; greatest(s, 'b') ; cast(x as int)
cast(x as bigint) ; cast(x as tinyint) ; cast(n as integer) ; cast(p as int) ; cast(x as boolean) ; string(x)
string(f) ; string(n) ; string(p) ; string(d) ; string(at) ; string(m) ; string(k * 0.50) ; k::string ; tinyint(i)
smallint(i) ; int(u) ; bigint(u) ; float(x) ; double(u) ; boolean(u) ; cast(x as decimal(5, 2)) ; try_cast(u as int)
try_cast(x as int) ; try_cast(n as int) ; try_cast(u as double) ; cast(a as array<string>) ; date(at) ; timestamp(d)
timestamp(iso) ; date(iso) ; cast(at as long) ; double(at) ; timestamp(i) ; lower(s) ; upper(s) ; length(s) ; length(i)
trim(s) ; ltrim(s) ; rtrim(s) ; lpad(s, 4, 'é') ; rpad(s, 3) ; lpad(k, 3, '0') ; concat(s, '-', t) ; s || k || x
concat_ws('-', s, t) ; concat_ws(t, w, s, k) ; 'it\'s\t' ; "a\\b\%" ; r'\d' ; '\u00e9' ; substr(s, 2) ; substr(s, k)
substring(s, k, j) ; substr(s, -3, 2) ; substr(s, 0, 2) ; left(s, k) ; right(s, k) ; instr(s, t) ; instr(s, 'b')
contains(s, t) ; contains(s, 'é') ; startswith(s, t) ; startswith(s, '') ; endswith(s, t) ; endswith(s, 'b')
replace(s, 'a', '$1') ; replace(s, 'b') ; replace(s, '', 'x') ; split_part(s, ',', 2) ; split_part(s, 'a', -1)
split(s, ',') ; split(s, '[ ,]+') ; split(s, '^a') ; split(s, '(a|é)')[1] ; s like 'a%' ; s not like '_b%'
s like '%\%%' ; s like '%.%' ; s like '' ; s ilike '%é%' ; s rlike '^[a-c]+' ; s not rlike '\\d' ; s regexp 'b.'
regexp_like(s, r'\p{L}\s') ; regexp_extract(s, '([a-z])(\\d)?') ; regexp_extract(s, '(a)|(b)', 2)
regexp_extract(s, '[^a]+', 0) ; regexp_extract(s, '^(.)') ; regexp_replace(s, '(a)(.)', '$2\\$$1')
regexp_replace(s, '\\s*', '') ; regexp_replace(s, '^.', '\\\\') ; year(at) ; quarter(at) ; month(d) ; day(at)
dayofmonth(iso) ; dayofweek(at) ; weekday(d) ; dayofyear(at) ; weekofyear(at) ; hour(at) ; hour(iso) ; minute(at)
second(at) ; extract(hour from at) ; extract(dow from d) ; date_part('week', at) ; datediff(at, d)
datediff(iso, '2024-01-01') ; date_add(at, k) ; date_sub(d, 40) ; d + k ; d - 1 ; d + interval 2 days
at + interval 1 day ; at - interval '90' minute ; at + interval 25 hours > d ; d - interval 1 hour
timestamp '2024-01-01 10:00:00' ; date_trunc('hour', at) ; date_trunc('DAY', at) ; date_trunc('week', at)
date_trunc('quarter', d) ; date_trunc('year', at) ; date_format(at, 'yyyy-MM-dd HH:mm:ss')
date_format(at, "EEE EEEE MMM MMMM 'at' hh a") ; to_date(at) ; to_timestamp(iso)
to_date(date_format(d, 'dd/MM/yyyy'), 'dd/MM/yyyy') ; to_timestamp(iso, 'yyyy-MM-dd HH:mm:ss') ; to_date(s, 'yyyyMMdd')
unix_timestamp(iso) ; unix_timestamp(d) ; unix_timestamp(at) ; unix_seconds(at) ; unix_millis(at) ; unix_micros(at)
timestamp_seconds(i) ; timestamp_millis(i) ; timestamp_micros(i) ; from_unixtime(i) ; from_unixtime(i, 'yyyyMM')
array(i, n, null) ; array(s, 'a') ; a[0] ; a[k] ; get(w, 1) ; element_at(a, -1) ; element_at(w, 2)
try_element_at(a, 3) ; size(a) ; cardinality(w) ; array_size(a) ; slice(a, 2, 2) ; slice(w, -2, abs(k))
array_contains(a, k) ; array_contains(w, t) ; array_position(a, k) ; array_position(w, 'a') ; array_max(a)
array_min(a) ; array_max(array(x, y)) ; array_min(split(s, ',')) ; array_distinct(a) ; array_distinct(w)
array_compact(a) ; array_join(w, '|') ; r.id + 1 ; R.Name ; r['id'] ; `r`.`name` ; array(r)[0].id ; tags['a'] ; tags.b
element_at(tags, 'a') ; size(tags)
"""
CASES = [sql for line in LISTED.strip().splitlines() for sql in line.split(" ; ")]


def generated():
    rng = random.Random(27)

    def column(kind, *draws):
        return pa.array([None if rng.random() < 0.12 else rng.choice(draws)() for _ in range(ROWS)], kind)

    def one_of(*values):
        return lambda: rng.choice(values)

    def several(draw):
        return lambda: [None if rng.random() < 0.15 else draw() for _ in range(rng.randrange(5))]

    def small():
        return rng.randint(-4, 4)

    def text(most=7):
        return "".join(rng.choices("aaabbc ,,1.%_éÉß日😀", k=rng.randrange(most)))

    def instant():
        near = rng.choice([1711846800, 1729990800, 1704063600, rng.randrange(10**9 * 2)])  # the clocks change
        seconds = near + rng.randint(-9000, 9000) + rng.choice([0, 0, 0.25])
        return datetime.datetime.fromtimestamp(seconds, datetime.UTC)

    odd = one_of(0.0, -0.0, 1.0, 2.5, -2.5, 2.675, 1.005, 1e7, 1.5e-4, 0.001, 1e12, -3e19, math.nan, math.inf)
    doubles = pa.float64(), odd, lambda: round(rng.uniform(-30, 30), 3)
    dates = pa.date32(), lambda: instant().date()
    return pa.table(
        {
            "i": column(pa.int32(), small, lambda: rng.randint(-(10**9), 10**9), one_of(2**31 - 1, -(2**31))),
            **{name: column(pa.int32(), small) for name in "jk"},
            "n": column(pa.int64(), small, one_of(2**53 + 1, -(2**63), 2**40)),
            "b": column(pa.int8(), small, one_of(127, -128)),
            **{name: column(*doubles) for name in "xy"},
            "f": column(pa.float32(), one_of(0.1, -2.25, 3.0, 1.5e7)),
            "m": column(pa.decimal128(6, 2), lambda: Decimal(rng.randint(-300, 300)) / 100),
            **{name: column(pa.bool_(), one_of(True, False)) for name in "pq"},
            "s": column(pa.string(), text, text, text, one_of("ΟΔΟΣ", "İz", "ab\nc", "20240229")),
            "t": column(pa.string(), lambda: text(3)),
            "u": column(pa.string(), one_of("1", "0", " 12 ", "-4.5", "007", "", "no", "é", "9007199254740993")),
            **{name: column(*dates) for name in "de"},
            "at": column(pa.timestamp("us", "UTC"), instant),
            "iso": column(pa.string(), lambda: f"{instant():%F %T}", one_of("soon", "2024-02-30 00:00:00")),
            "a": column(pa.list_(pa.int32()), several(small)),
            "w": column(pa.list_(pa.string()), several(lambda: text(3))),
            "r": column(pa.struct({"id": pa.int64(), "name": pa.string()}), lambda: {"id": small(), "name": text()}),
            "tags": column(pa.map_(pa.string(), pa.int32()), lambda: [(key, small()) for key in rng.sample("abc", 2)]),
        }
    )


def same(ours, theirs):
    if isinstance(ours, float) and theirs is not None:
        return math.isclose(ours, theirs, rel_tol=1e-14) or (math.isnan(ours) and math.isnan(theirs))
    return ours == theirs


def test_each_expression_gives_the_values_and_the_type_that_spark_does(spark, request):
    settings = {"ansi.enabled": "false", "session.timeZone": ZONE, "codegen.wholeStage": "false"}
    settings |= {"codegen.factoryMode": "NO_CODEGEN"}  # compiling would take longer than computing
    for key, value in settings.items():
        before = spark.conf.get(f"spark.sql.{key}")
        request.addfinalizer(lambda key=key, before=before: spark.conf.set(f"spark.sql.{key}", before))
        spark.conf.set(f"spark.sql.{key}", value)
    rows = generated()
    frame = spark.createDataFrame(rows, from_arrow_schema(rows.schema))
    expected = frame.selectExpr(*(f"{sql} as c{at}" for at, sql in enumerate(CASES))).toArrow()
    wrong = {}
    for sql, theirs in zip(CASES, expected.columns, strict=True):
        expression, batch = bound(sql, rows, ZONE)
        ours = pa.concat_arrays([expression.values(part) for part in (batch[:7], batch[7:7], batch[7:])])
        assert ours.type == expression.type, sql
        if not pa.types.is_decimal(theirs.type) and ours.type != unnamed(theirs.type):
            wrong[sql] = ours.type, theirs.type
        for at, (mine, other) in enumerate(zip(ours.to_pylist(), theirs.to_pylist(), strict=True)):
            if not same(mine, other):
                wrong[sql] = [rows[own.name][at] for own in expression.inputs], mine, other
    assert not wrong, "\n".join(f"{sql}: {found}" for sql, found in wrong.items())


def unnamed(kind):
    """A type with no name or nullability on its items."""
    return pa.list_(kind.value_type) if pa.types.is_list(kind) else kind


def test_every_function_is_compared_with_spark_and_documented(pytestconfig):
    def called(node):
        return {node.function}.union(*map(called, node.arguments)) if isinstance(node, syntax.Call) else set()

    assert set().union(*(called(syntax.tree_of(sql)) for sql in CASES)) == set(FUNCTIONS)
    page = (pytestconfig.rootpath / "docs" / "enrich.md").read_text()
    assert [name for name in filter(str.isidentifier, FUNCTIONS) if f"`{name}`" not in page] == []
