"""Checks users' Spark SQL expressions, and finds the columns that each reads and the type to give them in.

Text logs have no types, and guessing them from the data would turn 007 into 7, and let a later row change an earlier
one. Spark's own rule is no better: it cuts "4.5" to 4 to compare it with 4. So the expression decides: a text column
is given as a number where Spark's analysis shows that it is used as one.
"""

import io
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Literal

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame, SparkSession, functions, types

from ctrmill.etl.enrich.columns import Column, Columns
from ctrmill.formats.core.errors import UsageError

MAX_CHARACTERS = 20_000

Use = Literal["itself", "number", "exact", "time"]

_TOKEN = re.compile(
    r"""(?sx) '(?:\\.|[^'\\])*' | "(?:\\.|[^"\\])*" | --[^\n]* | /\*.*?\*/ | \.\s*\w+
    | `(?P<quoted>(?:``|[^`])+)` | (?P<word>\w+)(?P<call>\s*\()?"""
)
_UNREPEATABLE = re.compile(
    "rand[n]?|random|randstr|uniform|uuid|shuffle|now|curdate|monotonically_increasing_id|spark_partition_id"
    "|input_file_.*|current_(date|time|timestamp)|localtimestamp|(try_)?reflect|java_method"
)
_OTHER_ROWS = "must give one value from one row. Other rows may lie in the future: use [[counts]] or [[histories]]."
_TYPES: dict[Use, types.DataType] = {
    "number": types.DoubleType(),
    "exact": types.DecimalType(38, 18),  # for ids of 64 bits, which a double would round
    "time": types.TimestampType(),
}


def names_in(sql: str) -> list[str]:
    """The words that may be columns. Keywords are among them."""
    found = (
        token["word"] or (token["quoted"] or "").replace("``", "`")
        for token in _TOKEN.finditer(sql)
        if not token["call"]
    )
    return list({name.lower(): name for name in found if name and not name.isdigit()}.values())


@dataclass(frozen=True)
class Expression:
    sql: str
    inputs: Mapping[str, tuple[Column, Use]]  # by the name that `sql` uses
    type: types.DataType

    @property
    def outcomes(self) -> frozenset[Column]:
        return frozenset().union(*(column.outcomes for column, _ in self.inputs.values()))

    def add_to(self, frame: DataFrame, name: str) -> DataFrame:
        """Add the result to `frame` as the column `name`. The expression sees only its inputs, by the user's names."""
        aside = [f"_ctrmill_aside_{own}" for own in frame.columns]
        renamed = (f"{own} as {other}" for own, other in zip(frame.columns, aside, strict=True))
        given = (f"{_given(*each)} as {_quoted(spelled)}" for spelled, each in self.inputs.items())
        result = functions.expr(self.sql).cast(self.type)
        return frame.selectExpr(*renamed, *given).select(*aside, result).toDF(*frame.columns, name)


def _quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def _given(column: Column, use: Use) -> str:
    if use == "exact":
        number, exact = column.as_number(), _TYPES[use].simpleString()
        return f"if(abs({number}) < 1e15, cast({number} as {exact}), try_cast({column.sql} as {exact}))"
    return {"itself": column.sql, "number": column.as_number(), "time": "timestamp_micros(time)"}[use]


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence logging in the block, as PySpark 4 logs each failed analysis as well as raising it."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


class _Analyser:
    """Has Spark analyse one expression on no rows, with its inputs in various types."""

    def __init__(self, spark: SparkSession, sql: str, inputs: Mapping[str, Column]) -> None:
        self.spark, self.sql, self.inputs = spark, sql, inputs

    def frame(self, uses: Mapping[str, Use]) -> DataFrame:
        kinds = {name: _TYPES.get(uses.get(name, "itself"), column.type) for name, column in self.inputs.items()}
        return self.spark.range(0).select(*(functions.lit(None).cast(kind).alias(name) for name, kind in kinds.items()))

    def plan(self, uses: Mapping[str, Use]) -> str | None:
        """The expression with the casts that Spark has added, or None if it does not take these types."""
        try:
            with redirect_stdout(io.StringIO()) as shown:
                self.frame(uses).select(functions.expr(self.sql).alias("result")).explain(True)
        except AnalysisException:
            return None
        return shown.getvalue().partition("== Analyzed Logical Plan ==")[2].partition("\n+- ")[0]

    def uses(self, place: str) -> dict[str, Use]:
        texts = [name for name, column in self.inputs.items() if column.is_text]
        if not texts:
            return {}
        plan = self.plan({})
        if plan is None:  # as with greatest(price, 0)
            trials: list[dict[str, Use]] = [dict.fromkeys(some, "number") for some in (*zip(texts), texts)]
            base = next((trial for trial in trials if self.plan(trial)), None)
            if base is None:
                return {}
            return base | {name: self._use(name, base, place) for name in texts if name not in base}
        return {name: self._use(name, {}, place, plan) for name in texts}

    def _use(self, name: str, base: Mapping[str, Use], place: str, plan: str | None = None) -> Use:
        plan = plan or self.plan(base) or ""
        this = rf"(?<!\w){re.escape(name)}#\d+"
        casts = set(re.findall(rf"cast\({this} as (\w+)", plan))
        if casts & {"timestamp", "date"} and self.inputs[name].is_time:
            return "time"
        numeric = casts & {"tinyint", "smallint", "int", "bigint", "float", "double", "decimal"}
        # Two text columns, as in price < budget, would be compared letter by letter.
        ordered = re.search(rf"\({this} [<>]=? [^#()]+#\d+\)|#\d+ [<>]=? {this}\)|(greatest|least)\([^()]*{this}", plan)
        if not (numeric or ordered or " as string)" in plan):
            return "itself"
        as_number = self.plan({**base, name: "number"})
        gained = 1 if as_number is None else as_number.count(" as string)") - plan.count(" as string)")
        if gained > 0 and numeric - {"double"}:
            raise UsageError(
                f"{place} uses '{name}' both as text and as a number. Write double({name}) for the number."
            )
        if gained > 0 or not (numeric or ordered or gained):
            return "itself"
        return "exact" if "bigint" in numeric else "number"


def _check_words(sql: str, place: str) -> None:
    if len(sql) > MAX_CHARACTERS:
        raise UsageError(f"{place} has over {MAX_CHARACTERS:,} characters, the limit. Split it into several columns.")
    for token in _TOKEN.finditer(sql):
        word = (token["word"] or "").lower()
        if _UNREPEATABLE.fullmatch(word) and (token["call"] or word.startswith("current_")):
            raise UsageError(f"{place}: {word} would give other values in each run. Use the row's own columns.")
        if word == "select":
            raise UsageError(f"{place} {_OTHER_ROWS}")


def parse(spark: SparkSession, sql: str, columns: Columns, place: str, condition: bool = False) -> Expression:
    """Check the expression at `place` in the spec, or raise a `UsageError`. A `condition` is cast to a boolean."""
    _check_words(sql, place)
    inputs = {name: column for name in names_in(sql) if (column := columns.find(name))}
    analyser = _Analyser(spark, sql, inputs)
    with _quietly():
        try:
            uses = analyser.uses(place)
            frame, result = analyser.frame(uses), functions.expr(sql)
            kinds = [each.dataType for each in frame.select(result).schema]
        except (AnalysisException, ParseException) as error:
            if unknown := (error.getMessageParameters() or {}).get("objectName"):  # of UNRESOLVED_COLUMN
                raise UsageError(f"{place}: {columns.lacks(unknown[1:-1])}") from None
            cause = re.split(r" SQLSTATE|; line \d|;?\n", str(error).strip())[0].rstrip(".")
            raise UsageError(f"{place} is not a valid Spark SQL expression: {cause}.") from None
        try:  # Spark allows no aggregate, window or generator in a filter
            frame.where(result.cast("string").isNull()).schema  # noqa: B018
            (kind,) = kinds
        except (AnalysisException, ValueError):
            raise UsageError(f"{place} {_OTHER_ROWS}") from None
    if condition and not isinstance(kind, types.BooleanType | types.NumericType | types.StringType):
        raise UsageError(f"{place} must be true or false, and it gives {kind.simpleString()}.")
    for name, use in uses.items():
        if use in ("number", "exact"):
            inputs[name].take_as_number(place)
    if isinstance(kind, types.DecimalType | types.NullType):  # 0.5 is a decimal to Spark, and a float to its users
        kind = types.DoubleType()
    given = {name: (column, uses.get(name, "itself")) for name, column in inputs.items()}
    return Expression(sql, given, types.BooleanType() if condition else kind)
