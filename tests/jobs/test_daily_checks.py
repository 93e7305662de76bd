"""The nightly job's checks, days and health, on states that need no training."""

import os
import time
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pytest

import ctrmill
from ctrmill.formats.store.versions import Version
from ctrmill.jobs.nightly import checks, day_signals
from ctrmill.jobs.nightly.dates import dates_of
from ctrmill.jobs.nightly.days import find_days
from ctrmill.jobs.nightly.job import Checks
from ctrmill.jobs.nightly.state import ROWS, STANDARD_DAYS, JobState, Night
from ctrmill.train.tasks.signals import Signal, of_numbers

WEEKLY = 1, 1, 1, 1, 1, 0.3, 0.3


def failed_days(days, accepted=()):
    """Check each day's signals in turn, as `daily` would."""
    state, failed = JobState(), []
    for number, signals in enumerate(days):
        faults = tuple(dict(checks.of_signals(signals, state, Checks(), 1)))
        failed += [number] * bool(faults)
        status = "failed" if faults and number not in accepted else "served"
        values = {each.name: each.value for each in signals if each.varies}
        state = state.after(
            Night(day=str(number), number=number, stamp="", job="", status=status, signals=values, faults=faults)
        )
    assert sum(bool(night.signals) for night in state.served) <= STANDARD_DAYS + 1
    return failed


def rows(count):
    return [Signal(ROWS, "rows", count)]


def test_weekends_and_a_holiday_pass_from_the_first_week_on():
    sizes = [0.3 if day == 100 else WEEKLY[day % 7] for day in range(200)]
    assert failed_days(rows(10_000 * size * (1 + day / 100)) for day, size in enumerate(sizes)) == []


@pytest.mark.parametrize(
    "signals",
    [
        lambda left: rows(10_000 * left),
        lambda left: [Signal("rate", "rate", 0.2 * left, 10_000)],
        lambda left: [Signal("filled", "share", left, 10_000)],
        lambda left: [Signal("price", "scale", 50 / left**2, error=0.01)],
    ],
)
def test_a_slide_of_a_twentieth_a_day_is_caught_within_three_weeks(signals):
    failed = failed_days(signals(0.95 ** max(day - 70, 0)) for day in range(100))
    assert 70 < failed[0] < 91 and failed == list(range(failed[0], 100))


def test_an_accepted_change_is_the_new_standard_of_its_own_check_alone():
    days = [
        [*rows(10_000 if day < 20 else 1000), Signal("rate", "rate", 0.11 if day == 22 else 0.2, 10_000)]
        for day in range(30)
    ]
    assert failed_days(days, accepted=[20]) == [20, 22]


def test_a_new_lineage_is_not_expected_to_know_as_many_values():
    state = JobState(
        tuple(
            Night(day=str(day), number=day, stamp="", job="", status="served", lineage="old", signals={"seen": 0.9})
            for day in range(7)
        )
    )
    today = [Signal("seen", "known", 0.4, 10_000)]
    assert [bool([*checks.of_signals(today, state, Checks(), 1, name)]) for name in ("old", "new")] == [True, False]


@pytest.mark.parametrize(("usual", "gap", "fails"), [(0.2, 1, True), (0.2, 6, False), (0.99, 6, True)])
def test_values_that_come_and_go_may_all_be_new_after_a_gap(usual, gap, fails):
    state = JobState((Night(day="0", number=1, stamp="", job="", status="served", signals={"seen": usual}),))
    assert bool([*checks.of_signals([Signal("seen", "known", 0, 4000)], state, Checks(), gap)]) == fails


def test_the_sample_does_not_keep_step_with_the_rows_of_a_request(tmp_path, monkeypatch):
    monkeypatch.setattr(day_signals, "SAMPLE_ROWS", 1000)
    (log := tmp_path / "log.csv").write_text("click,item\n" + "1,a\n0,b\n0,c\n0,d\n" * 1000)
    recipe = {"labels": ["click"], "categories": [{"fields": ["item"]}]}
    version = Version.at(ctrmill.prepare(log, recipe=recipe, out=tmp_path / "store").path)
    found = {each.name: each.value for each in day_signals.measure([str(log)], 4000, version, version, ())}
    assert found["rate of 'click'"] == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize(("users", "standard"), [(1, False), (20, True)])
def test_one_large_basket_sets_no_standard_for_the_share_of_known_users(tmp_path, users, standard):
    first = pd.DataFrame({"user": np.arange(200) % users, "click": np.arange(200) % 2})
    recipe = {"labels": ["click"], "categories": [{"fields": ["user"]}]}
    version = Version.at(ctrmill.prepare(first, recipe=recipe, out=tmp_path / "store").path)
    pd.concat([first, *[first.assign(user=100 + np.arange(200))] * 4]).to_csv(log := tmp_path / "log.csv", index=False)
    (known,) = (each for each in day_signals.measure([str(log)], 1000, version, version, ()) if each.rule == "known")
    assert (known.value, known.varies) == (0.2, standard)


def test_carried_rows_are_trained_on_though_their_clocks_are_ahead(tmp_path):
    recipe = {"labels": ["click"], "time": "time", "min_count": 1, "categories": [{"fields": ["item"]}]}
    flags = {"recipe": recipe, "out": tmp_path / "store", "split_by": "time", "keep_held_out": True}
    seconds = 1_704_067_200 + 800 * np.arange(100)
    first = pd.DataFrame({"time": seconds + 10**7 * (np.arange(100) < 5), "item": "a", "click": np.arange(100) % 2})
    parent = ctrmill.prepare(first, **flags).path
    child = ctrmill.prepare(first.assign(time=seconds + 86_400), parent=parent, carry=parent, **flags)
    assert child.rows == {"train": 100, "valid": 10, "test": 10}
    splits = Version.at(child.path).manifest.splits
    assert splits["test"].since == "2024-01-02T20:00:00Z"


def test_chance_fails_no_day_of_a_rare_label_or_of_few_rows():
    random = np.random.default_rng(0)
    days = (
        [
            Signal("rate", "rate", (1 + random.binomial(500, 0.01)) / 500, 500),
            *of_numbers("n", "size", random.lognormal(0, 2, 40)),
        ]
        for _ in range(365)
    )
    assert failed_days(days) == []


def test_a_flag_or_a_number_with_one_value_a_day_sets_no_standard():
    days = (
        [
            *of_numbers("weekend", "scale", np.full(99, float(day % 7 > 4))),
            *of_numbers("day", "scale", np.full(99, day % 31 + 1.0)),
        ]
        for day in range(5, 70)
    )
    assert failed_days(days) == []


@pytest.mark.parametrize(
    "names",
    [
        ("29-02-2024.csv", "01-03-2024.csv"),
        ("02.29.2024", "03.01.2024"),
        ("year=2024/month=2/day=29", "year=2024/month=3/day=1"),
        ("log_29Feb2024.tsv", "log_1Mar2024.tsv"),
        ("29022024", "01032024"),
        ("2024022923", "2024030100"),
    ],
)
def test_days_go_by_their_dates(tmp_path, names):
    assert dates_of(names) == dict(zip(names, (date(2024, 2, 29), date(2024, 3, 1)), strict=True))
    if "/" not in names[0]:
        assert [day.name for day in find_days(str(with_days(tmp_path, names)))] == list(names)


def with_days(folder, names):
    (folder / "days").mkdir(exist_ok=True)
    for name in names:
        (folder / "days" / name).write_text("click,item\n1,a\n")
    return folder / "days"


def test_names_that_can_be_read_two_ways_are_refused_until_the_job_says_which():
    names = ["01-03-2024", "02-01-2024"]
    with pytest.raises(ctrmill.UsageError, match=r'1 March 2024 \(dates = "dmy"\) or 3 January 2024 \(dates = "mdy"\)'):
        dates_of(names)
    assert [*dates_of(names, "mdy").values()] == [date(2024, 1, 3), date(2024, 2, 1)]
    with pytest.raises(ctrmill.UsageError, match="do not spell a date alike"):
        dates_of(["29-02-2024", "02-28-2024"])
    assert dates_of(["day_9", "day_10", "part-00001"]) == {}


def test_a_day_that_is_compressed_in_place_is_the_same_day(tmp_path):
    days = find_days(str(with_days(tmp_path, ["day_0.csv.gz", "day_1.csv", "day_1.csv.gz"])), ["day_0.csv"])
    assert [(day.name, len(day.files), day.was_compressed) for day in days] == [
        ("day_0.csv", 1, True),
        ("day_1.csv", 2, True),
    ]


def job_with(folder, statuses, ages=None):
    """A job whose days ended in these ways, or with None, are not done yet. `ages` are their files', in days."""
    names = [f"day_{number}.csv" for number in range(len(statuses))]
    days = with_days(folder, names)
    for name, age in zip(names, ages or (), strict=False):
        os.utime(days / name, (written := time.time() - 86_400 * age, written))
    blank = Night(day="", number=0, stamp="", job="", reason="Because.")
    nights = (replace(blank, day=name, status=status) for name, status in zip(names, statuses, strict=True) if status)
    (folder / "work").mkdir()
    JobState(tuple(nights)).write(str(folder / "work"))
    (folder / "job.toml").write_text('logs = "days"\nout = "work"\n')
    return folder / "job.toml"


@pytest.mark.parametrize(
    ("statuses", "ages", "problem"),
    [
        (["served", "failed", "served"], None, None),
        (["served", "held", "skipped"], None, "No model was served for day_1.csv. Because."),
        (["served", "skipped", "skipped", None], None, None),
        (["served", "rolled back", "skipped", "skipped", None], None, "4 days of logs old"),
        (["served"] * 3, (6, 5, 4), "No day has come since day_2.csv, 4.0 days ago"),
        (["served"] * 3, (4, 3, 2), None),
        (["served"] * 3, (9, 9, 9), None),  # a backfill
        (["served"] * 3, (20, 13, 6), None),  # weekly logs
    ],
)
def test_status_gives_the_health_and_changes_nothing(tmp_path, cli, statuses, ages, problem):
    job = job_with(tmp_path, statuses, ages)
    before = sorted(tmp_path.rglob("*"))
    done = cli("status", job, "--json")
    assert (done.code, sorted(tmp_path.rglob("*"))) == (4 if problem else 0, before)
    assert problem in " ".join(done.err.split()) if problem else done.json["healthy"]
