"""Point-in-time lookups: what was known of a key strictly before a time, for many keys and times at once.

The rows that need values, and the facts that give them, are put in one stream for each key, sorted by time. At one
instant the rows come first, so they never see its facts. Running window functions then answer every row in one pass.

A key with many rows would make one task sort them all. So its stream is cut into slices, at points found by sampling.
Each slice is also given a summary of those before it: their totals, and their last few values. The answers do not
depend on where the cuts fall.

    rows:   key, at, row, and any other columns
    facts:  key, at, n (the order within an instant), and a column for each measure, null where it does not apply
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import DataFrame, functions

SLICE_ROWS = 100_000
MAX_CUTS = 1024  # the summaries of a key grow with the square of its slices
CHUNK_FACTS = 256

_SAMPLES = 100  # of each slice
_ROWS_FIRST = 1 << 62  # taken from a row's number, it gives an `n` below that of any fact
_STREAM = "partition by key, slice order by at, n"
_SO_FAR = f"over ({_STREAM} rows unbounded preceding)"


@dataclass(frozen=True)
class Total:
    """The sum of the facts' values, or null if there are none."""

    name: str


@dataclass(frozen=True)
class Recent:
    """The last `items` values as a list, oldest first. Without `items`, the last value alone, or null."""

    name: str
    items: int | None = None


Measure = Total | Recent


def union(frames: Sequence[DataFrame]) -> DataFrame:
    """Stack frames by column name. A column that a frame lacks is null in its rows."""
    return reduce(lambda first, second: first.unionByName(second, allowMissingColumns=True), frames)


@dataclass(frozen=True)
class Slices:
    """Where the streams of large keys are cut: at sorted points, each a key's hash, an `at` and an `n`."""

    cuts: Sequence[tuple[int, int, int]] = ()

    @staticmethod
    def of(rows: DataFrame, count: int) -> "Slices":
        """Choose the cuts from a sample of `rows`, whose number is about `count`."""
        size = max(SLICE_ROWS, count // MAX_CUTS)
        if count <= size:
            return Slices()
        stride = max(size // _SAMPLES, 1)
        sample = rows.where(f"pmod(xxhash64(row), {stride}) = 0 and key is not null").selectExpr(
            "xxhash64(key) as hash", "at", "row", "row_number() over (partition by key order by at, row) as rank"
        )
        points = sample.where(f"rank > 1 and (rank - 1) % {size // stride} = 0").drop("rank").collect()
        cuts = [(key, at, row - _ROWS_FIRST) for key, at, row in points]
        # Where one instant fills several slices, its facts are as many as its rows, and are cut as well.
        instants = Counter((key, at) for key, at, _ in points)
        return Slices(sorted(cuts + [(key, at, row) for key, at, row in points if instants[key, at] > 1]))

    def assign(self, stream: DataFrame) -> DataFrame:
        """Adds `slice`: the number of cuts at or before each row, by a binary search."""
        if not self.cuts:
            return stream.selectExpr("*", "0 as slice")
        names = stream.columns
        hashes, ats, ns = (f"array({'L, '.join(map(str, part))}L)" for part in zip(*self.cuts, strict=True))
        stream = stream.selectExpr("*", "xxhash64(key) as hash", "0 as slice")
        for step in (1 << bit for bit in reversed(range(len(self.cuts).bit_length()))):
            hash, at, n = (f"{part}[slice + {step - 1}]" for part in (hashes, ats, ns))
            passed = f"if({hash} != hash, {hash} < hash, if({at} != at, {at} < at, {n} <= n))"
            moved = f"if(slice + {step} <= {len(self.cuts)} and {passed}, slice + {step}, slice) as slice"
            stream = stream.selectExpr(*names, "hash", moved)
        return stream.drop("hash")

    def of_large_keys(self, facts: DataFrame) -> DataFrame:
        return facts.where(f"xxhash64(key) in ({'L, '.join({str(key): '' for key, _, _ in self.cuts})}L)")

    def to_later_slices(self, summary: DataFrame) -> DataFrame:
        """A copy of each fact for each later slice of its key."""
        lasts = {key: index for index, (key, _, _) in enumerate(self.cuts, 1)}
        last = f"map({', '.join(f'{key}L, {index}' for key, index in lasts.items())})[xxhash64(key)]"
        others = [name for name in summary.columns if name != "slice"]
        # Spark would push a filter on `slice` through the search in `assign`, and grow it tenfold at each step.
        return summary.selectExpr(*others, f"explode(if(slice < {last}, sequence(slice + 1, {last}), null)) as slice")


def _last_of_each_slice(facts: DataFrame, items: int, time: str = "at") -> DataFrame:
    rank = f"row_number() over (partition by key, slice order by {time} desc, n desc) as rank"
    return facts.selectExpr("*", rank).where(f"rank <= {items}").drop("rank")


def _summaries(facts: DataFrame, measures: Sequence[Measure], slices: Slices) -> list[DataFrame]:
    """Facts that stand, in each slice of a large key, for all those in its earlier slices."""
    if not slices.cuts:
        return []
    large, found = slices.of_large_keys(facts), []
    if totals := [each.name for each in measures if isinstance(each, Total)]:
        sums = large.groupBy("key", "slice").agg({"at": "min"} | dict.fromkeys(totals, "sum"))
        named = (f"`sum({name})` as {name}" for name in totals)
        found.append(sums.selectExpr("key", "slice", "`min(at)` as at", f"{-_ROWS_FIRST - 1}L as n", *named))
    for each in measures:
        if isinstance(each, Recent):
            values = large.where(f"{each.name} is not null").select("key", "slice", "at", "n", each.name)
            found.append(_last_of_each_slice(values, each.items or 1))
    return [slices.to_later_slices(union(found))]


def as_of(rows: DataFrame, facts: DataFrame, measures: Sequence[Measure], slices: Slices) -> DataFrame:
    """`rows`, less `key` and `at`, with each measure of the facts that have the same key and an earlier `at`."""
    others = ", ".join(name for name in rows.columns if name not in ("key", "at"))
    event = rows.selectExpr("key", "at", f"row - {_ROWS_FIRST}L as n", f"struct({others}) as event")
    # Rows with no key meet no fact, so they may go to any slice.
    event = slices.assign(event).selectExpr(
        "key", "at", "n", "event", "if(key is null, int(event.row div 4096), slice) as slice"
    )
    facts = slices.assign(facts.where("key is not null"))
    stream = union([event, facts, *_summaries(facts, measures, slices)])

    running, answers = [], []
    for each in measures:
        name = each.name
        if isinstance(each, Recent) and each.items:
            # A row has the rank of the last fact before it, so this range holds the last facts, whatever lies between.
            running += [name, f"count({name}) {_SO_FAR} as {name}_rank"]
            last = f"partition by key, slice order by {name}_rank range {each.items - 1} preceding"
            answers.append(f"collect_list({name}) over ({last}) as {name}")
        else:
            function = f"sum({name})" if isinstance(each, Total) else f"last({name}, true)"
            running.append(f"{function} {_SO_FAR} as {name}")
            answers.append(name)
    answered = stream.selectExpr("key", "slice", "event", *running).selectExpr("event", *answers)
    return answered.where("event is not null").selectExpr("event.*", *(each.name for each in measures))


def lists_by_event_time(facts: DataFrame, name: str, items: int, slices: Slices) -> DataFrame:
    """For facts that become known out of order: each with the whole list as it then stands, in place of its value.

    `facts` also has `time`. The list holds the values with the latest times among those known so far. It is made from
    the facts of one small chunk, and the list as it stood before that chunk, so the work grows in step with the facts.
    """

    def latest(entries: str) -> str:
        return f"reverse(slice(sort_array({entries}, false), 1, {items}))"

    facts = slices.assign(facts.where(f"key is not null and {name} is not null"))
    stream = facts.selectExpr("*", "true as own")
    if slices.cuts:
        stream = union(
            [stream, slices.to_later_slices(_last_of_each_slice(slices.of_large_keys(facts), items, "time"))]
        )

    chunks = (
        stream.selectExpr("*", f"row_number() over ({_STREAM}) div {CHUNK_FACTS} as chunk")
        .groupBy("key", "slice", "chunk")
        .agg(functions.expr(f"sort_array(collect_list(struct(at, n, own, struct(time, n, {name}) as entry))) as facts"))
    )
    earlier = "partition by key, slice order by chunk rows between unbounded preceding and 1 preceding"
    chunks = chunks.selectExpr("key", "facts", "facts.entry as entries", "slice", "chunk").selectExpr(
        "key", "facts", "entries", latest(f"flatten(collect_list({latest('entries')}) over ({earlier}))") + " as before"
    )
    listed = f"{latest('concat(before, slice(entries, 1, index + 1))')}.{name} as {name}"
    each = f"inline(transform(facts, (fact, index) -> struct(fact.at, fact.n, fact.own, {listed})))"
    return chunks.selectExpr("key", each).toDF("key", "at", "n", "own", name).where("own").drop("own")
