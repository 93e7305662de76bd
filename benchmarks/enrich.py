"""`enrich` on generated events, spread evenly or with one huge user and item, beside the same job in Polars and DuckDB.

The job is the spec of `ctrmill synth --kind events`: two joins, a label, a history of clicks, two counts over a week
and two derived columns. The peers do less. They hold no rows back, and order a history by the clicks' times.
"""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import SCRATCH, measure, print_table

FOLDER = SCRATCH / "enrich"
DAYS, USERS, ITEMS, START = 20, 100_000, 10_000, 1_704_067_200
COMPARED = "click", "item_views", "item_clicks"

QUERY = """
create table events as
select shown.*, category, price, age, clicked, coalesce(clicked <= shown.time + interval 30 minute, false) as click
from read_csv('{0}/impressions/*.csv') shown
left join read_csv('{0}/items.csv') using (item)
left join read_csv('{0}/users.csv') using (user)
left join (select request, min(time) as clicked from read_csv('{0}/clicks/*.csv') group by request) using (request);

create table hits as
select user, item, time, clicked,
    list(category) over (partition by user order by clicked, time rows 2 preceding) as clicked_categories,
    count(*) over (partition by item order by clicked) as known,
    count(*) over (partition by item order by time) as begun
from events where click;

copy (
    select *, (item_clicks + 1) / (item_views + 5) as item_rate, list_contains(clicked_categories, category) as familiar
    from (
        select shown.* exclude (clicked), own.clicked_categories,
            coalesce(now.known, 0) - coalesce(old.begun, 0) as item_clicks
        from (
            select *, count(*) over (
                partition by item order by time range between interval 7 day preceding and interval 1 second preceding
            ) as item_views from events
        ) shown
        asof left join hits own on own.user = shown.user and own.clicked < shown.time
        asof left join hits now on now.item = shown.item and now.clicked < shown.time
        asof left join hits old on old.item = shown.item and old.time < shown.time - interval 7 day
    )
) to '{1}'
"""


def in_duckdb(folder: str, out: str) -> None:
    import duckdb

    duckdb.connect(config={"temp_directory": f"{out}.scratch"}).execute(QUERY.format(folder, out))


def in_polars(folder: str, out: str) -> None:
    import polars as pl

    def as_of(rows: pl.DataFrame, facts: pl.DataFrame, key: str, at: pl.Expr) -> pl.DataFrame:
        """Add the columns of the key's last fact from strictly before `at`."""
        options = {"allow_exact_matches": False, "check_sortedness": False}
        return rows.with_columns(at=at).join_asof(facts, on="at", by=key, **options).drop("at")

    def running(rows: pl.DataFrame, at: str, name: str) -> pl.DataFrame:
        return rows.select("item", pl.col(at).alias("at"), pl.col(at).cum_count().over("item").alias(name))

    time, now = pl.col("time").str.to_datetime("%Y-%m-%dT%H:%M:%SZ"), pl.col("time")
    clicks = pl.scan_csv(f"{folder}/clicks/*.csv").group_by("request").agg(clicked=time.min())
    rows = pl.scan_csv(f"{folder}/impressions/*.csv").with_columns(time)
    for side, key in ((pl.scan_csv(f"{folder}/items.csv"), "item"), (pl.scan_csv(f"{folder}/users.csv"), "user")):
        rows = rows.join(side, on=key, how="left")
    click = (pl.col("clicked") - now <= pl.duration(minutes=30)).fill_null(False)
    events = rows.join(clicks, on="request", how="left").with_columns(click=click).sort("time").collect()
    hits = events.filter("click")
    known = hits.sort("clicked")
    latest = pl.concat_list(pl.col("category").shift(back).over("user") for back in (2, 1, 0)).list.drop_nulls()
    found = as_of(events, known.select("user", at="clicked", clicked_categories=latest), "user", now)
    for name, entering, leaving in (
        ("item_views", views := running(events, "time", "entered"), views.rename({"entered": "left"})),
        ("item_clicks", running(known, "clicked", "entered"), running(hits, "time", "left")),
    ):
        found = as_of(as_of(found, entering, "item", now), leaving, "item", now - pl.duration(days=7))
        count = pl.col("entered").fill_null(0) - pl.col("left").fill_null(0)
        found = found.with_columns(count.alias(name)).drop("entered", "left")
    found.drop("clicked").with_columns(
        item_rate=(pl.col("item_clicks") + 1) / (pl.col("item_views") + 5),
        familiar=pl.col("clicked_categories").list.contains(pl.col("category")),
    ).write_parquet(out)


PEERS = {"Polars": in_polars, "DuckDB": in_duckdb}


def generate(rows: int, skewed: bool, days: int = DAYS) -> Path:
    """Write CSV logs in time order, and click an eighth of the rows. If `skewed`, a user and an item have half."""
    import numpy as np
    import polars as pl

    from ctrmill.formats.synthetic.events import CATEGORIES, DEVICES, SPEC

    folder = FOLDER / f"{rows}-in-{days}-{'skewed' if skewed else 'even'}"
    rng, each = np.random.default_rng(0), rows // days
    if (folder / "spec.toml").exists():
        return folder
    users, items = (pl.Series([f"{mark}{n:07x}" for n in range(size)]) for mark, size in (("u", USERS), ("i", ITEMS)))
    for log in ("impressions", "clicks"):
        (folder / log).mkdir(parents=True, exist_ok=True)
    of_day = pl.from_epoch(pl.Series(np.arange(86_400))).dt.strftime("T%H:%M:%SZ")
    for day in range(days):
        today, tomorrow = (str(np.datetime64(START + 86_400 * (day + more), "s"))[:10] for more in (0, 1))
        clock = pl.concat([today + of_day, tomorrow + of_day[:3600]])
        seconds, clicked = np.arange(each) * 86_400 // each, np.flatnonzero(rng.random(each) < 0.125)
        user, item = (rng.integers(size, size=each) * (rng.random(each) >= skewed / 2) for size in (USERS, ITEMS))
        requests = "r" + pl.Series(day * each + np.arange(each)).cast(pl.String)
        columns = {"request": requests, "time": clock[seconds], "user": users[user], "item": items[item]}
        columns |= {"position": rng.integers(1, 11, each), "device": pl.Series(DEVICES)[rng.integers(3, size=each)]}
        pl.DataFrame(columns).write_csv(folder / "impressions" / f"day_{day:03d}.csv")
        later = seconds[clicked] + rng.exponential(400, len(clicked)).astype(int).clip(0, 3599)
        clicks = pl.DataFrame({"request": requests[clicked], "time": clock[later]})
        clicks.write_csv(folder / "clicks" / f"day_{day:03d}.csv")
    pl.DataFrame({"user": users, "age": rng.integers(18, 80, USERS)}).write_csv(folder / "users.csv")
    details = {"category": rng.choice(CATEGORIES, ITEMS), "price": rng.integers(100, 9999, ITEMS) / 100}
    pl.DataFrame({"item": items, **details}).write_csv(folder / "items.csv")
    (folder / "spec.toml").write_text(SPEC)
    return folder


def totals(out: Path, rows: int) -> tuple[int, ...]:
    """Sum some columns over all days but the last, which every program writes whole."""
    import polars as pl

    found = pl.scan_parquet(out / "*.parquet").filter(pl.col("request").str.slice(1).cast(int) < rows - rows // DAYS)
    return found.select(pl.len(), pl.col(COMPARED).cast(int).sum()).collect(engine="streaming").row(0)


def enrich(folder: Path, out: Path) -> list[object]:
    command = [sys.executable, "-m", "ctrmill.jobs.enrich", folder / "impressions"]
    return [*command, "--spec", folder / "spec.toml", "--out", out]


def compare(rows: int, skewed: bool, programs: list[str], limit: int) -> list[tuple[str, ...]]:
    """Time each program on the same events, and check that they agree."""
    folder, out, lines, found = generate(rows, skewed), FOLDER / "out", [], set()
    for program in programs:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        if program in PEERS:
            command = ["timeout", limit, sys.executable, "-m", "benchmarks.enrich"]
            command += ["--peer", program, folder, out / "all.parquet"]
        else:
            command = enrich(folder, out)
        try:
            usage = measure(command)
            figures = f"{usage.seconds:.1f} s", f"{usage.peak_bytes / 1e9:.1f} GB"
            found.add(totals(out, rows))
        except subprocess.CalledProcessError as failed:
            if failed.returncode != 124:
                raise
            figures = f"stopped after {limit} s", ""
        lines.append((program, f"{rows:,}", "half of all" if skewed else "like the others", *figures))
    assert len(found) == 1, f"The programs differ in rows, or in the sums of {COMPARED}: {found}"
    return lines


def nights(each: int, timed: tuple[int, ...] = (10, 100)) -> Iterator[tuple[object, ...]]:
    """Time some nights of a job that is given the same growing folders. The days between them take one run."""
    source, folder = generate(each * timed[-1], False, timed[-1]), FOLDER / "nights"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("day_*"))
    for days in (night - back for night in timed for back in (1, 0)):
        for name in (f"{log}/day_{day:03d}.csv" for log in ("impressions", "clicks") for day in range(days)):
            if not (folder / name).exists():
                (folder / name).hardlink_to(source / name)
        usage = measure([*enrich(folder, folder / f"out-{days}"), "--state", folder / "state"])
        if days in timed:
            size = sum(path.stat().st_size for path in (folder / "state").rglob("*.*"))
            yield days, f"{usage.seconds:.1f} s", f"{usage.peak_bytes / 1e9:.1f} GB", f"{size / 1e6:.1f} MB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=10_000, help="events, to time the start-up")
    parser.add_argument("--rows", type=int, default=10_000_000, help="events, even and skewed, beside the peers")
    parser.add_argument("--large", type=int, default=100_000_000, help="events, at 400 bytes of disk each; 0 for none")
    parser.add_argument("--nightly", type=int, default=100_000, help="events a day, with a state; 0 for none")
    parser.add_argument("--limit", type=int, default=60, help="seconds, after which a peer is stopped")
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    flags, own = parser.parse_args(), ["`ctrmill enrich`"]
    if flags.peer:
        sys.exit(PEERS[flags.peer[0]](*flags.peer[1:]))
    compare(100_000, False, own, flags.limit)  # which compiles the kernels, as only an installation's first run does
    cases = [(flags.small, False, own), *((flags.rows, skewed, [*own, *PEERS]) for skewed in (False, True))]
    print_table(
        f"Joins, a label, a history and two counts, on {DAYS} days of generated CSV; start-up included",
        ("program", "events", "largest user and item", "time", "peak memory"),
        (line for case in [*cases, (flags.large, False, own)] if case[0] for line in compare(*case, flags.limit)),
    )
    if flags.nightly:
        title = f"The same job with `--state`, at {flags.nightly:,} events a day; start-up included"
        print_table(title, ("night", "time", "peak memory", "state"), nights(flags.nightly))
