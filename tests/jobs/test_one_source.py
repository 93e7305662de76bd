"""Every command accepts the same odd files, and reads from them the values of their clean copies."""

import gzip
import json
import uuid
from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

import ctrmill
from ctrmill.formats.store.versions import open_version
from tests.support.events import written

ROWS = 240  # a day. The source inspects the first 200
RECIPE = {
    "labels": ["click"],
    "time": "time",
    "min_count": 1,
    "categories": [{"fields": ["user.id", "item", "ad", "extra.coupon"]}],
    "lists": [{"fields": ["hist.item"], "shares": "item", "separator": ",", "brackets": True}],
    "times": [{"fields": ["time"], "parts": ["hour"]}],
}
HEADER = "click,time,user.id,item,ad,extra.coupon,hist.item"


def rows_of(day):
    return [
        SimpleNamespace(
            click=int((n + day) % 7 < 1 + n % 5),
            time=1_709_251_200 + 86_400 * day + 300 * n,
            user=n % 5 or None,
            item=n % 7,
            ad=uuid.UUID(int=n % 3 + 2**127),
            coupon="spring" if n > 220 else None,
            hist=[n % 4, (n + day) % 7],
        )
        for n in range(ROWS)
    ]


def clean(path, rows):
    lines = (
        f"{r.click},{datetime.fromtimestamp(r.time, UTC).isoformat()},{r.user or ''},{r.item},{r.ad},"
        f'{r.coupon or ""},"{r.hist}"\n'
        for r in rows
    )
    path.write_text(f"{HEADER}\n{''.join(lines)}")


def from_pandas_and_hive(path, rows):
    null, lines = r"\N", [f"{HEADER},ad text\n"]
    for r in rows:
        user, hist = f"{r.user}.0" if r.user else null, ", ".join(f"np.int64({each})" for each in r.hist)
        lines.append(
            f'{r.click},{r.time * 10**9},{user},{r.item}.0,{r.ad},{r.coupon or null},"[{hist}]","a b\nc d\ne f"\n'
        )
    path.write_bytes(gzip.compress("".join(lines).encode()))


def objects(rows):
    return [
        {"click": r.click, "time": r.time * 1000, "user": {"id": r.user}, "item": r.item, "ad": str(r.ad)}
        | {"hist": [{"item": each, "at": 1} for each in r.hist]}
        | ({"extra": {"coupon": r.coupon}} if r.coupon else {})
        for r in rows
    ]


def nested_json(path, rows):
    path.write_text("".join(json.dumps(each) + "\n" for each in objects(rows)))


def nested_parquet(path, rows):
    table = pa.Table.from_pylist(objects(rows)).drop_columns(["ad", "time"])
    table = table.append_column("time", pa.array([r.time for r in rows], pa.timestamp("s", "Asia/Tokyo")))
    table = table.append_column("ad", pa.array([r.ad.bytes for r in rows], pa.uuid()))
    coupons = [{"coupon": r.coupon} if r.coupon else {} for r in rows]
    pq.write_table(table.append_column("extra", pa.array(coupons, pa.map_(pa.string(), pa.string()))), path)


def nested_orc(path, rows):
    orc.write_table(pa.Table.from_pylist(objects(rows)).append_column("extra.coupon", [[r.coupon for r in rows]]), path)


WRITERS = from_pandas_and_hive, nested_json, nested_parquet, nested_orc


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-source")
    for name, writers in (("odd", WRITERS), ("clean", [clean] * len(WRITERS))):
        (folder / name).mkdir()
        for day, write in enumerate(writers):
            write(folder / name / f"day_{day}", rows_of(day))
    version = ctrmill.prepare(folder / "clean", recipe=RECIPE, out=folder / "store", shuffle=False).path
    return SimpleNamespace(folder=folder, odd=folder / "odd", clean=folder / "clean", version=open_version(version))


def stored(version):
    return version.manifest.encoding, [
        part.digest for split in version.manifest.splits.values() for part in split.parts
    ]


def test_prepare_and_convert(logs, tmp_path):
    for day in logs.odd.iterdir():
        assert ctrmill.convert(day, tmp_path / "converted" / day.name, format="parquet").rows == ROWS
    for given in (logs.odd, tmp_path / "converted"):
        version = open_version(ctrmill.prepare(given, recipe=RECIPE, out=tmp_path / "store", shuffle=False).path)
        assert stored(version) == stored(logs.version)
        assert version.manifest.settings["respelled"] and "respelled" not in logs.version.manifest.settings


def test_init(logs):
    for day in logs.odd.iterdir():
        assert {"user.id", "ad", "hist.item", "time_hour"} <= set(ctrmill.init(day).fields), day.name


@pytest.mark.parametrize("days", [(0, 1, 3), (2,)])  # `extra` is a map on day 2, and a struct on others
def test_enrich(days, logs, tmp_path):
    spec = {"time": "time", "counts": [{"name": "n", "by": ["user.id", "item", "ad"]}]}
    ctrmill.enrich([logs.odd / f"day_{day}" for day in days], spec=spec, out=tmp_path / "out")
    seen, expected = Counter(), []
    for r in (row for day in days for row in rows_of(day)):
        expected.append(seen[r.user, r.item, r.ad])
        seen[r.user, r.item, r.ad] += bool(r.user)
    found = written(tmp_path / "out")
    assert [row["n"] for row in found] == expected
    assert sum("spring" in str(row) for row in found) == 19 * len(days)


@pytest.mark.slow
def test_evaluate_compare_predict_and_daily(logs, tmp_path):
    (tmp_path / "job.toml").write_text(
        f'logs = "{logs.odd}/*_1"\nout = "nightly"\nfit = {{model = "lr", max_steps = 3, tensorboard = false}}\n'
        f"prepare.recipe = {json.dumps(RECIPE, separators=(',', '='))}\n"
    )
    run = ctrmill.fit(logs.version.path, out=tmp_path / "run", model="lr", max_steps=3, tensorboard=False).path
    assert ctrmill.predict(run, logs.odd).equals(ctrmill.predict(run, logs.clean))
    assert ctrmill.evaluate(run, logs.odd).logloss == pytest.approx(ctrmill.evaluate(run, logs.clean).logloss)
    assert ctrmill.compare(run, run, logs.odd).rows == ROWS * len(WRITERS)
    (night,) = ctrmill.daily(tmp_path / "job.toml").nights
    assert (night.rows, night.export) == (ROWS, 1)
