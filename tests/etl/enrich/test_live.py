"""Live features against `enrich` and brute force, with no HTTP and no model."""

import random
import shutil
from contextlib import nullcontext
from datetime import UTC, date, datetime
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli_w

import ctrmill
from ctrmill.etl.enrich.live import shelves, store
from ctrmill.etl.enrich.live.journal import START as FIRST
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.logs.decoding.json_values import LimitError, columns_of
from ctrmill.jobs.server.running import open_store
from tests.support import events
from tests.support.events import START, save, written
from tests.support.processes import free_port
from tests.support.serving import Days, real_redis, same


def opened(days, state=None, start=None):
    return open_store(str(days.spec), state or str(days.state), start and str(start))


def post(live, rows, outcome=None):
    return +live.add(outcome, rows, columns_of(rows)) if rows else {}


def ask(live, rows, names=()):
    found = live.current().values(columns_of(rows), names, store.now(), everything=True)
    return [{name: own[at % len(own)].as_py() for name, own in found.items()} for at in range(len(rows))]


def replay(stores, days, start, stop=2 * START):
    """Send each instant's rows, and compare their features with `enrich`'s. The stores take turns."""
    expected, count = days.expected(), 0
    for at, (rows, clicks) in enumerate(days.instants(start, stop)):
        writer, reader = stores[at % len(stores)], stores[at % len(stores) - 1]
        for batch, outcome in [(rows, None), (clicks, "click")][:: 1 if at % 3 else -1]:
            post(writer, batch, outcome)
        writer.compact()
        for row, served in zip(rows, ask(reader, rows) if rows else (), strict=True):
            same(served, expected[row["id"]])
            count += 1
    assert count > 5


def refresh(live):
    live.refresh(), live.refresh()


def on_disk_early():
    return mock.patch.multiple(shelves, SEALED_ROWS=4, SLICE_ROWS=64, UNSUMMED=2)


@pytest.mark.parametrize(("seed", "first_day", "small"), [(1, 0, False), (2, 15, True), (3, 0, True), (4, 15, False)])
def test_a_replay_gives_the_values_of_enrich(tmp_path, seed, first_day, small):
    days = Days(tmp_path, seed, 150, 25 + first_day)
    if first_day:
        days.night(START + first_day)
    with on_disk_early() if small else nullcontext():
        replay([opened(days)], days, START + first_day)


@pytest.mark.parametrize("seed", range(3))
def test_rows_in_any_order_and_sent_twice_end_as_the_oracle_does(tmp_path, seed):
    days, rng = Days(tmp_path, seed, 200, 30), random.Random(seed)
    tables, batches = days.tables, []
    for name, outcome in (("events", None), ("clicks", "click")):
        rng.shuffle(tables[name])
        batches += [(tables[name][at : at + 12], outcome) for at in range(0, len(tables[name]), 12)]
    rng.shuffle(batches)
    tables["events"] = [row for rows, outcome in batches if not outcome for row in rows]  # ties go by arrival
    tables["clicks"].append({"time": START + 99, "user": "z", "item": "z"})  # which closes all the oracle's windows
    with on_disk_early():
        live = opened(days)
        for rows, outcome in batches:
            post(live, rows, outcome)
            live.compact()
        assert all(post(live, rows, outcome) == {"repeated": len(rows)} for rows, outcome in batches)
        for each in (live, opened(days)):
            for user, now in ((user, START + after) for user in ("big", "a", "new") for after in (31, 37)):
                (served,) = ask(each, [{"user": user, "item": "none", "time": now}])
                wanted = events.features(events._labelled(tables), user, None, now)
                exact = set(wanted) - {"regulars", "best"}  # see "Late rows" in docs/serving.md
                assert {name: served[name] for name in exact} == {name: wanted[name] for name in exact}


def test_a_night_and_a_restart_keep_the_events_since_and_count_none_twice(tmp_path):
    days = Days(tmp_path, 3, 160, 48)
    days.night(START + 12)
    live = opened(days)
    replay([live], days, START + 12, START + 32)
    entries = len(list(live.journal.after(FIRST)))
    days.night(START + 28)
    before = {path: path.read_bytes() for path in days.state.rglob("*") if path.is_file()}
    refresh(live)
    assert live.features.rules.end > (START + 12) * 10**6 and 0 < len(list(live.journal.after(FIRST))) < entries
    assert post(live, days.between("events", START, START + 32)).keys() == {"too_late", "repeated"}
    replay([live], days, START + 32, START + 40)
    replay([opened(days)], days, START + 40)
    assert before == {path: path.read_bytes() for path in days.state.rglob("*") if path.is_file()}
    with pytest.raises(DataError, match=r"'time' is before .*, where the state ends"):
        ask(live, [{"time": START}])


def test_a_changed_side_table_is_taken_up_and_a_bad_one_or_a_lost_state_is_not(tmp_path):
    days = Days(tmp_path, 4, 80, 24)
    days.night(START + 8)
    live, row = opened(days), {"id": "x", "time": START + 9, "user": "new", "item": "fresh"}
    post(live, [row])
    save(tmp_path, "items", [{"item": "fresh", "shelf": "top"}] * 2)
    with pytest.raises(DataError, match="repeated key"):
        refresh(live)
    assert ask(live, [row])[0]["shelf"] is None
    save(tmp_path, "items", [{"item": "fresh", "shelf": "top"}])
    refresh(live)
    shutil.rmtree(days.state)
    with pytest.raises(UsageError, match="is gone"):
        refresh(live)
    (served,) = ask(live, [row | {"time": START + 10}])
    assert (served["shelf"], served["seen"]) == ("top", ["fresh"])
    with pytest.raises(UsageError, match="--from"):
        opened(days)


def test_a_bad_batch_leaves_no_trace_and_equal_rows_of_a_batch_all_count(tmp_path):
    days = Days(tmp_path)
    save(tmp_path, "prices", [{"item": "dear", "changed": START, "price": "1e17"}])
    live, row = opened(days), {"user": "u", "item": "7"}
    for bad, message in [
        ({"item": "dear"}, "'price' holds 1e"),
        ({"time": "2999-01-01"}, "'time' may be at most 5 minutes in the future"),
        ({"time": "soon"}, "'time' must be a time"),
    ]:
        with pytest.raises(DataError, match=message):
            post(live, [row, row | bad])
    assert not list(live.journal.after(FIRST)) and ask(live, [row])[0]["views"] == 0
    assert [post(live, [row, row]) for _ in range(2)] == [{"accepted": 2}, {"repeated": 2}]
    with mock.patch.object(store, "now", return_value=store.now() + 3600 * 10**6):
        assert post(live, [row]) == {"accepted": 1}
    with mock.patch.object(store, "now", return_value=store.now() + 3601 * 10**6):
        assert ask(opened(days), [row])[0]["views"] == 3


def test_an_outcome_with_a_misspelled_time_is_not_taken_as_now(tmp_path):
    live, row = opened(Days(tmp_path)), {"user": "u", "item": "7"}
    with pytest.raises(DataError, match="A row has no 'time', and 'tme' is no column of the outcome's log"):
        post(live, [row | {"time": START}, row | {"tme": START}], "click")
    assert [post(live, [own], "click") for own in (row, row | {"time": START, "note": 1})] == [{"accepted": 1}] * 2


def test_typed_and_nested_columns_and_dated_outcomes(tmp_path):
    rows = [
        {"at": datetime(2024, 3, 1 + n // 4, 5 * (n % 4)), "who": {"id": n % 2}, "cost": n / 4, "new": n % 3 == 0}
        for n in range(24)
    ]
    orders = [{"who": {"id": day % 2}, "day": date(2024, 3, day)} for day in (1, 2, 3, 5, 6)]
    spec = {
        "time": "at",
        "zone": "Asia/Tokyo",
        "outcomes": [{"name": "bought", "logs": "orders.parquet", "on": ["who.id"], "time": "day", "within": "1d"}],
        "histories": [{"name": "past", "by": ["who.id"], "of": ["cost", "new", "at", "bought"], "max_items": 3}],
        "counts": [{"name": "spent", "by": ["who.id"], "sum": "cost", "where": "bought = 1 and not new"}],
        "columns": {"hour": "hour(at)"},
    }
    (path := tmp_path / "spec.toml").write_text(tomli_w.dumps(spec))
    pq.write_table(pa.Table.from_pylist(orders), tmp_path / "orders.parquet")
    expected = written(
        ctrmill.enrich(pa.Table.from_pylist(rows), spec=path, out=tmp_path / "all", until="2025-01-01").path
    )
    pq.write_table(pa.Table.from_pylist(orders[:3]), tmp_path / "orders.parquet")
    ctrmill.enrich(pa.Table.from_pylist(rows[:12]), spec=path, out=tmp_path / "first", state=tmp_path / "state")
    with on_disk_early():
        live = open_store(str(path), str(tmp_path / "state"), None)
        post(live, [each | {"day": str(each["day"])} for each in orders[3:]], "bought")
        for row, wanted in zip(rows[12:], expected[12:], strict=True):
            (served,) = ask(live, sent := [row | {"at": str(row["at"])}], ["at", "cost"])
            assert len(served) == 8 and served == {name: wanted[name] for name in served}
            post(live, sent), live.compact()
    with pytest.raises(DataError, match="'cost' must fit its type in the logs, double"):
        post(live, [{"cost": "dear"}])
    blanks = ask(live, [{"cost": own} for own in ("", float("nan"), " 2 ")], ["cost"])
    assert [row["cost"] for row in blanks] == [None, None, 2]


@pytest.mark.parametrize(
    ("first", "format", "spelled"),
    [(1_600_000_000_000, None, "1700000000000"), ("13/09/2020 12:26", "%d/%m/%Y %H:%M", "14/11/2023 22:13")],
)
def test_now_is_spelled_as_the_logs_spell_times(tmp_path, first, format, spelled):
    spec = {"time": "time", "columns": {"year": "year(time)"}} | ({"time_format": format} if format else {})
    (path := tmp_path / "spec.toml").write_text(tomli_w.dumps(spec))
    log = save(tmp_path, "log", [{"time": first, "user": "a"}])
    ctrmill.enrich(log, spec=path, out=tmp_path / "out", state=tmp_path / "state")
    with mock.patch.object(store, "now", lambda: START * 10**6):
        served = ask(open_store(str(path), str(tmp_path / "state"), None), [{}], ["time"])
    assert served == [{"time": spelled, "year": datetime.fromtimestamp(START, UTC).year}]


@pytest.mark.parametrize(("format", "seen"), [("%F", [1, 1]), ("%F %H:%M", [1, 2]), ("%F %T", [2, 2])])
def test_an_event_with_no_time_is_seen_when_its_log_would_show_it_and_counts_once(tmp_path, format, seen):
    spec = {"time": "time", "counts": [{"name": "views", "by": ["user"]}]}
    (path := tmp_path / "spec.toml").write_text(tomli_w.dumps(spec))

    def night(second):
        log = save(tmp_path, second, [{"time": datetime.fromtimestamp(second, UTC).strftime(format), "user": "a"}])
        ctrmill.enrich(log, spec=path, out=tmp_path / str(second), state=tmp_path / "state")
        return open_store(str(path), str(tmp_path / "state"), None)

    def views(live, after):
        with mock.patch.object(store, "now", lambda: START * 10**6 + after):
            return ask(live, [{"user": "a"}])[0]["views"]

    live = night(START - 86_400)
    with mock.patch.object(store, "now", lambda: START * 10**6 + 500):
        post(live, [{"user": "a"}])
    assert [views(live, after) for after in (600, 60 * 10**6)] == seen
    assert views(night(START), 86_400 * 10**6) == 2


def test_held_rows_with_an_unreadable_number_or_a_stray_time_count_once(tmp_path):
    rows = [{"time": START + n, "user": "a", "cost": "2" if n < 19 else "free"} for n in range(20)]
    rows.append(stray := {"time": START + 86_400, "user": "a", "cost": "3"})
    save(tmp_path, "clicks", rows[15:16])
    spec = {
        "time": "time",
        "outcomes": [{"name": "click", "logs": "clicks.csv", "on": ["user"], "within": "5s"}],
        "counts": [{"name": "spent", "by": ["user"], "sum": "cost"}],
    }
    (path := tmp_path / "spec.toml").write_text(tomli_w.dumps(spec))
    ctrmill.enrich(save(tmp_path, "log", rows), spec=path, out=tmp_path / "out", state=tmp_path / "state")
    live = open_store(str(path), str(tmp_path / "state"), None)
    assert post(live, [stray]) == {"repeated": 1}
    assert ask(live, [{"user": "a"}]) == [{"spent": 41}]


def test_memory_stays_level_as_users_come_and_go(tmp_path):
    spec = {"time": "time", "histories": [{"name": "seen", "by": ["user"], "of": "item"}]}
    spec["columns"] = {"again": "array_contains(seen, item)"}
    (path := tmp_path / "spec.toml").write_text(tomli_w.dumps(spec))
    live, before, held = open_store(str(path), str(tmp_path / "state"), None), pa.total_allocated_bytes(), []
    for batch in range(40):
        post(live, [{"time": START + batch, "user": f"{batch}-{n}", "item": "i"} for n in range(5000)])
        live.compact()
        held.append(pa.total_allocated_bytes() - before)
    assert max(held) < 4e6  # of the 14 MB that the facts take
    assert [row["seen"] for row in ask(live, [{"user": "0-0"}, {"user": "39-4999"}, {"user": "x"}])] == [
        ["i"],
        ["i"],
        [],
    ]
    post(live, [{"time": START, "user": "x", "item": "i" * 60_000}])
    with pytest.raises(LimitError, match="shared values"):
        live.features.values({"user": pa.array(["x"]), "item": pa.repeat("i", 2000)}, ["again"], store.now())


@pytest.mark.slow
def test_servers_share_a_redis_through_a_night_and_an_outage(tmp_path):
    days, port = Days(tmp_path, 5, 100, 30), free_port()
    days.night(START + 12)
    with real_redis(tmp_path, port) as url:
        stores = [opened(days, url, days.state) for _ in range(2)]
        replay(stores, days, START + 12, START + 22)
        days.night(START + 21)
        refresh(stores[0])
        replay(stores, days, START + 22, START + 26)
        with pytest.raises(UsageError, match="--from"):
            opened(days, url)
    row = {"id": "x", "time": START + 26, "user": "new"}
    with pytest.raises(OSError, match=f"{url} cannot be used"):
        post(stores[0], [row])
    assert ask(stores[1], [row])[0]["views"] == 0
    with mock.patch.object(stores[1].journal, "page") as page:
        assert ask(stores[1], [row]) and not page.called  # so a Redis that hangs holds up one request only
    with pytest.raises(OSError, match="cannot be used"):
        stores[1].refresh()
    with real_redis(tmp_path, port):
        stores[1].refresh()
        replay([*stores, opened(days, url, days.state)], days, START + 26)
        append, row = stores[0].journal.append, row | {"time": START + 60}
        with mock.patch.object(stores[0].journal, "append", lambda own: post(stores[1], [row]) and append(own)):
            post(stores[0], [row])  # the other server takes the same event first
        assert [ask(each, [row | {"time": START + 61}])[0]["views"] for each in stores] == [1, 1]
