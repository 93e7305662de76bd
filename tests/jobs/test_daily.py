import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import ctrmill
from benchmarks import year
from ctrmill.formats.store.versions import version_ids
from ctrmill.jobs.nightly import night, pruning
from ctrmill.jobs.nightly.days import find_days
from ctrmill.jobs.nightly.state import JobState
from tests.support.pages import run_page
from tests.support.processes import python

JOB = """
logs = "days"
out = "work"
window = 2
prepare = {recipe = "recipe.toml", forget_after = 1}
fit = {model = "lr", epochs = 2, batch_size = 600, set = {learning_rate = 0.1, tensorboard = false}}
keep = {days = 2, runs = 1, exports = 2}
"""
HOLD = "\ngate = {min_gain = 0.4}"  # no model gains so much. A night that is held spends no time on an export
RECIPE = 'labels = ["click"]\nmin_count = 1\ncategories = [{fields = ["item"]}]\n'


def add_day(folder, number, rows=6000, flipped=False, finished=True):
    """Even items are clicked more. Each day has two new ones, and loses two."""
    random, day = np.random.default_rng(number), folder / "days" / f"day={number}"
    items = random.integers(10, size=rows) + 2 * number
    clicks = (random.random(rows) < np.where(items % 2, 0.2, 0.8)) != flipped
    day.mkdir(parents=True, exist_ok=True)
    lines = (f"{int(click)},i{item},s{item % 3}\n" for click, item in zip(clicks, items, strict=True))
    (day / "log.csv").write_text("click,item,site\n" + "".join(lines))
    if finished:
        (day / "_SUCCESS").touch()


def job(folder, days, text=JOB):
    folder.mkdir(exist_ok=True)
    (folder / "job.toml").write_text(text)
    (folder / "recipe.toml").write_text(RECIPE)
    for number in days:
        add_day(folder, number)
    return folder / "job.toml"


def served(folder):
    newest = max((folder / "work/serving").glob("[0-9]*"), key=lambda path: int(path.name))
    model = tf.saved_model.load(str(newest))
    return model.signatures["serving_default"](item=tf.constant([f"i{n}" for n in range(20)]))["score"].numpy().tolist()


def files_left(folder):
    work = folder / "work"
    nights = [vars(each) | dict.fromkeys(["stamp", "job", "arrived"]) for each in JobState.read(str(work)).nights]
    return (
        nights,
        version_ids(str(work / "store")),
        *(sorted(p.name for p in (work / name).iterdir()) for name in ("runs", "serving")),
    )


@pytest.fixture(scope="module")
def two_nights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nights")
    assert [each.status for each in ctrmill.daily(job(folder, [0, 1])).nights] == ["served"] * 2
    return folder


@pytest.fixture
def folder(two_nights, tmp_path):
    return Path(shutil.copytree(two_nights, tmp_path / "copy"))


@pytest.fixture(scope="module")
def unbroken(two_nights, tmp_path_factory):
    folder = Path(shutil.copytree(two_nights, tmp_path_factory.mktemp("unbroken") / "copy"))
    add_day(folder, 2)
    ctrmill.daily(folder / "job.toml")
    return folder


@pytest.mark.slow
def test_old_days_runs_and_exports_are_pruned_and_a_second_run_changes_nothing(unbroken):
    nights, versions, runs, exports = before = files_left(unbroken)
    assert set(versions) == {each["version"] for each in nights}  # the older run that is kept trained on the first too
    assert (runs, exports) == ([each["run"] for each in nights[1:]], ["2", "3"])
    assert nights[2]["auc"] > max(0.75, nights[2]["served_auc"])
    assert (unbroken / "work/runs" / runs[-1] / "report.html").exists()
    again = ctrmill.daily(unbroken / "job.toml")
    assert (again.nights, again.serving, files_left(unbroken)) == ((), str(unbroken / "work/serving/3"), before)


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_night_that_is_cut_at_each_stage_or_killed_ends_as_an_unbroken_one(folder, unbroken, caplog):
    def cut_after(owner, name):
        def cut(*arguments, stage=getattr(owner, name), **flags):  # noqa: B008
            stage(*arguments, **flags)
            raise Killed

        with mock.patch.object(owner, name, cut), pytest.raises(Killed):
            ctrmill.daily(folder / "job.toml")

    add_day(folder, 2)
    for stage in ("prepare", "fit"):
        cut_after(night, stage)
    caplog.set_level("INFO", "ctrmill")
    cut_after(night, "compare")
    assert "Resuming from step" in caplog.text
    with subprocess.Popen(python("import ctrmill, sys; ctrmill.daily(sys.argv[1])", folder / "job.toml")) as other:
        while not any((folder / "work/serving").glob(".3.*")):
            with pytest.raises(subprocess.TimeoutExpired):
                other.wait(0.02)
        with pytest.raises(ctrmill.UsageError, match="Another `daily`"):
            ctrmill.daily(folder / "job.toml")
        other.kill()
    cut_after(night, "export")
    cut_after(pruning.Exports, "remove")
    ctrmill.daily(folder / "job.toml")
    assert (files_left(folder), served(folder)) == (files_left(unbroken), served(unbroken))


@pytest.mark.slow
def test_broken_days_leave_the_served_model_and_are_done_once_mended(folder, unbroken, cli):
    add_day(folder, 2, flipped=True), add_day(folder, 3, rows=100), add_day(folder, 4, finished=False)
    done = cli("daily", folder / "job.toml", "--json")
    result = json.loads(done.out)
    assert done.code == 4 and [each["status"] for each in result["nights"]] == ["failed"] * 2
    assert "max_auc_drop" in result["nights"][0]["reason"] and "min_rows" in result["nights"][1]["reason"]
    assert (result["unfinished"], Path(result["serving"]).name) == (["day=4"], "2")
    for command in ("daily", "status"):  # a scheduler's retry
        again = cli(command, folder / "job.toml")
        assert again.code == 4 and "No model was served for day=3" in again.err
    page = (folder / "work/index.html").read_text()
    assert "needs attention" in page and "number of rows" in page and "out of range" in page
    add_day(folder, 2)
    with pytest.raises(ctrmill.GateError, match="day=3") as refused:
        ctrmill.daily(folder / "job.toml")
    assert [(each.day, each.status) for each in refused.value.result.nights] == [("day=2", "served")]
    assert served(folder) == served(unbroken)
    (folder / "days/day=3/log.csv").write_text("click,item,site\n")
    assert ctrmill.daily(folder / "job.toml", accept=True).nights[0].status == "failed"
    assert ctrmill.status(folder / "job.toml").healthy
    add_day(folder, 4, rows=0)  # it was not finished, so nobody has accepted it
    assert [cli("daily", folder / "job.toml").code for _ in range(2)] == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("damaged", ["store/*/vocabulary.parquet", "runs/*/run.json", "runs/*/checkpoints/*/*.npy"])
def test_damage_to_an_earlier_nights_files_is_not_blamed_on_the_day(folder, damaged):
    add_day(folder, 2)
    for path in (folder / "work").glob(damaged):
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ctrmill.DataError, match="damaged"):
        ctrmill.daily(folder / "job.toml")
    assert len(JobState.read(str(folder / "work")).nights) == 2


@pytest.mark.slow
def test_a_model_that_loses_at_the_gate_is_held_until_accepted(folder):
    with pytest.raises(ctrmill.GateError) as refused:
        ctrmill.daily(job(folder, [2], JOB + HOLD))
    assert refused.value.result.nights[0].status == "held" and files_left(folder)[-1] == ["1", "2"]
    assert ctrmill.daily(folder / "job.toml", accept=True).nights[0].export == 3


def trained_rows(folder, night):
    data = json.loads((folder / "work/runs" / night.run / "run.json").read_text())["data"]
    return sum(ctrmill.show_version(each["path"]).rows["train"] for each in data)


@pytest.mark.slow
def test_a_night_trains_on_what_was_held_out_and_held_and_tells_other_programs(folder, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    uri, after = f"sqlite:///{folder}/mlflow.db", python("import sys; print(sys.stdin.read(), file=open('told', 'a'))")
    text = JOB.replace("window = 2", f"window = 1\nafter = {json.dumps(after)}\nmlflow.uri = '{uri}'")
    with pytest.raises(ctrmill.GateError):
        ctrmill.daily(job(folder, [2], text + HOLD))
    (last,) = ctrmill.daily(job(folder, [3], text)).nights
    assert trained_rows(folder, last) == 1200 + 6000 + 4800
    assert ctrmill.evaluate(folder / "work/runs" / last.run, split="valid").rows == 600

    told = [*map(json.loads, (folder / "told").read_text().splitlines())]
    assert [(each["night"]["status"], each["health"]["healthy"]) for each in told] == [
        ("held", False),
        ("served", True),
    ]
    client = MlflowClient(uri)
    runs = {
        run.info.run_name: run for run in client.search_runs(client.get_experiment_by_name("ctrmill").experiment_id)
    }
    assert (runs["day=2"].info.status, runs["day=3"].data.metrics["test/click/auc"]) == ("FAILED", last.auc)
    assert runs["day=3"].data.params["learning_rate"] == "0.1"


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "reason"), [(0, "nothing to learn"), (0.5, "not shown to beat a constant")])
def test_the_first_night_is_checked_too(tmp_path, rate, reason):
    path = job(tmp_path, [0])
    log = pd.read_csv(tmp_path / "days/day=0/log.csv")
    log.assign(click=1 * (np.random.default_rng(1).random(len(log)) < rate)).to_csv(tmp_path / "days/day=0/log.csv")
    with pytest.raises(ctrmill.GateError, match=reason) as refused:
        ctrmill.daily(path)
    assert refused.value.result.serving is None


@pytest.mark.slow
def test_a_first_night_with_no_click_in_its_test_rows_says_what_it_lacks(tmp_path):
    path = job(tmp_path, [0])
    log = pd.read_csv(tmp_path / "days/day=0/log.csv")
    log.assign(click=log.click * (log.index < 100)).to_csv(tmp_path / "days/day=0/log.csv")
    with pytest.raises(ctrmill.GateError, match=r"undefined\. That needs two rows or more of each class"):
        ctrmill.daily(path)


@pytest.mark.slow
@pytest.mark.parametrize(("every", "status"), [(1, "failed"), (40, "held")])
def test_a_day_with_no_click_in_its_test_rows_is_kept_only_if_clicks_are_rare(folder, every, status):
    path = job(folder, [2], JOB + "checks.max_rate_change = 100")
    log = pd.read_csv(folder / "days/day=2/log.csv")
    log.assign(click=log.click * (log.index < 4800) * (log.index % every == 0)).to_csv(folder / "days/day=2/log.csv")
    with pytest.raises(ctrmill.GateError, match="two rows or more of each class") as refused:
        ctrmill.daily(path)
    assert (refused.value.result.nights[0].status, files_left(folder)[-1]) == (status, ["1", "2"])
    assert len(JobState.read(str(folder / "work")).unserved) == (status == "held")


@pytest.mark.slow
def test_the_default_model_learns_the_evening(tmp_path):
    def day(number, rows=12_000):
        random = np.random.default_rng(number)
        seconds, items = np.sort(random.integers(86_400, size=rows)), random.integers(20, size=rows)
        chance = (0.08 + items / 100) * np.where(seconds >= 20 * 3600, 2.5, 1)
        times = pd.to_datetime(86_400 * (19_723 + number) + seconds, unit="s")
        clicks, likes = 1 * (random.random((2, rows)) < chance)
        return pd.DataFrame({"time": times, "item": items, "click": clicks, "like": likes, "chance": chance})

    (tmp_path / "days").mkdir()
    for number in range(2):
        day(number).to_csv(tmp_path / f"days/day_{number}.csv", index=False)
    fields = 'categories = [{fields = ["item"]}], times = [{fields = ["time"]}]'
    recipe = f'{{labels = ["click", "like"], time = "time", {fields}}}'
    narrow = "fit.set = {embedding_dim = 8, hidden_units = [32]}"
    (tmp_path / "job.toml").write_text(f'logs = "days"\nout = "work"\nprepare.recipe = {recipe}\n{narrow}{HOLD}')
    with pytest.raises(ctrmill.GateError) as held:
        ctrmill.daily(tmp_path / "job.toml")
    nights = held.value.result.nights
    assert [*nights[1].tasks] == [*nights[1].served_tasks] == ["click", "like"]
    first = ctrmill.show_version(tmp_path / "work/store" / nights[0].version)
    assert {field.field: field.ids - 2 for field in first.fields} == {"item": 20, "time_hour": 24, "time_weekday": 7}
    later = day(2)
    later["score"] = ctrmill.predict(tmp_path / "work/runs" / nights[-1].run, later)["score"].to_numpy()
    by_hour = later.groupby(later["time"].dt.hour)[["score", "chance"]].mean()
    assert list(by_hour["score"] / by_hour["chance"]) == pytest.approx([1] * 24, abs=0.2)


@pytest.mark.slow
def test_the_night_after_a_rollback_starts_from_the_restored_model(folder):
    first = tf.saved_model.load(str(folder / "work/serving/1"))
    assert vars(ctrmill.rollback(folder / "work/serving")) == {
        "path": str(folder / "work/serving/3"),
        "restored": 1,
        "withdrawn": 2,
    }
    assert (
        served(folder)
        == first.signatures["serving_default"](item=tf.constant([f"i{n}" for n in range(20)]))["score"].numpy().tolist()
    )
    with pytest.raises(ctrmill.UsageError, match="no earlier export"):
        ctrmill.rollback(folder / "work/serving")
    assert Path(ctrmill.daily(folder / "job.toml").serving).name == "3"

    add_day(folder, 2)
    (folder / "recipe.toml").write_text(RECIPE.replace('"item"', '"item", "site"'))  # a new lineage too
    assert ctrmill.daily(folder / "job.toml").nights[0].status == "served"
    nights = JobState.read(str(folder / "work")).nights
    assert [each.status for each in nights] == ["served", "rolled back", "served"]
    record = json.loads((folder / "work/runs" / nights[2].run / "run.json").read_text())
    assert Path(record["warm_start"]).name == nights[0].run and len(record["data"]) == 1
    assert ctrmill.rollback(folder / "work/serving").restored == 3


@pytest.mark.slow
def test_the_page_runs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = {"model": "lr", "epochs": 2, "batch_size": 200, "set": {"learning_rate": 0.05}}
    # The nights train briefly, as `run_page` has the other commands do. The evening's test has the default model.
    monkeypatch.setattr(night, "fit", lambda data, **flags: ctrmill.fit(data, **flags | short))
    outcomes, _ = run_page("nightly.md", cli, most_rows=4000)
    assert [each["status"] for each in outcomes[1].json["nights"]] == ["served"] * 2
    assert "No value of session" in outcomes[1].json["warnings"][0] and outcomes[1].json["health"]["healthy"]
    assert not any("trained or validated on" in outcome.err for outcome in outcomes)


@pytest.mark.slow
def test_catching_up_with_enrich_takes_each_row_once_though_the_clicks_are_ahead(tmp_path):
    ctrmill.synth(kind="events", rows=2000, days=2, out=tmp_path / "in")
    spec = (tmp_path / "in/spec.toml").read_text()
    (tmp_path / "in/spec.toml").write_text('time = "time"\n' + spec[spec.index("[[outcomes]]") : spec.index("[[hist")])
    text = JOB.replace('"days"', '"in/impressions"') + 'enrich = {spec = "in/spec.toml"}\nchecks = {max_auc_drop = 1}'
    path = job(tmp_path, [], text + HOLD)
    (tmp_path / "recipe.toml").write_text(RECIPE.replace('"item"', '"position"'))
    with pytest.raises(ctrmill.GateError) as held:
        ctrmill.daily(path)
    shown, clicked = (
        pd.to_datetime(pd.concat(map(pd.read_csv, (tmp_path / "in" / log).iterdir()))["time"])
        for log in ("impressions", "clicks")
    )
    closed = shown <= clicked.max() - pd.Timedelta("30min")
    assert [each.rows for each in held.value.result.nights] == [2000, closed.sum() - 2000]


@pytest.mark.slow
def test_a_day_whose_clicks_have_not_come_waits_for_them(tmp_path):
    ctrmill.synth(kind="events", rows=1000, days=2, out=tmp_path / "in")
    for log in ("impressions", "clicks"):
        (tmp_path / "in" / log / "day_001.csv").rename(tmp_path / f"{log}.csv")
    path = job(tmp_path, [], JOB.replace('"days"', '"in/impressions"') + 'enrich = {spec = "in/spec.toml"}' + HOLD)
    (first,) = ctrmill.daily(path).nights
    (tmp_path / "impressions.csv").rename(tmp_path / "in/impressions/day_001.csv")
    (second,) = ctrmill.daily(path).nights
    assert (first.status, second.status, second.next_since) == ("served", "skipped", first.next_since)
    assert ctrmill.daily(path).nights == ()
    (tmp_path / "clicks.csv").rename(tmp_path / "in/clicks/day_001.csv")
    with pytest.raises(ctrmill.GateError) as held:
        ctrmill.daily(path)
    (again,) = held.value.result.nights
    assert (again.day, again.status) == ("day_001.csv", "held") and first.rows + again.rows > 1900


@pytest.mark.slow
def test_a_day_whose_clicks_are_lost_fails_once_and_spoils_no_later_day(tmp_path):
    def add(number, rows=3000, clicked=True):
        seconds = 86_400 * (19_723 + number) + np.arange(rows) * (86_400 // rows)
        shown = pd.DataFrame({"request": seconds, "time": seconds, "item": np.arange(rows) % 2})
        shown.to_csv(tmp_path / f"days/day_{number}.csv", index=False)
        clicks = shown[np.random.default_rng(number).random(rows) < 0.1 + 0.6 * shown["item"]]
        if clicked:
            clicks[["request", "time"]].to_csv(tmp_path / f"clicks/day_{number}.csv", index=False)

    for name in ("days", "clicks"):
        (tmp_path / name).mkdir()
    outcome = '{name = "click", logs = "clicks", on = ["request"], within = "10m"}'
    path = job(
        tmp_path, [], JOB + f'checks.max_rate_change = 1.5\nenrich.spec = {{time = "time", outcomes = [{outcome}]}}'
    )
    add(0), add(1, rows=100, clicked=False)
    with pytest.raises(ctrmill.GateError, match="number of rows"):  # though they all wait
        ctrmill.daily(path)
    add(1, clicked=False)
    assert [each.status for each in ctrmill.daily(path).nights] == ["skipped"]
    add(2)
    with pytest.raises(ctrmill.GateError, match="served for day_1") as refused:
        ctrmill.daily(path)
    lost, good = refused.value.result.nights
    assert (lost.faults[0], good.status, refused.value.result.health.healthy) == ("rate of 'click'", "served", True)
    assert 2950 < good.rows <= 3000
    (tmp_path / "days/day_1.csv").touch()
    assert ctrmill.daily(path).nights == ()


@pytest.mark.slow
def test_broken_days_leave_the_state_and_the_latest_values_as_they_were_and_late_ones_are_counted_in(tmp_path, caplog):
    def run(day, gate=HOLD):
        day.write(tmp_path)
        (tmp_path / "job.toml").write_text(text + gate)
        with suppress(ctrmill.GateError):
            ctrmill.daily(tmp_path / "job.toml")
        return JobState.read(str(tmp_path / "work")).nights[-1]

    def stored():
        paths = (path for name in ("work/state", "latest") for path in (tmp_path / name).rglob("*.*"))
        return {path: path.read_bytes() for path in paths if "lock" not in path.name}

    def counted():
        return pd.read_parquet(tmp_path / "latest/by-all")["seen"].item()

    text = year.JOB.replace('"spec.toml"', '"spec.toml", latest = "latest"') + JOB[JOB.index("fit =") :]
    (tmp_path / "spec.toml").write_text(year.SPEC.replace("counts = [", 'counts = [{name = "seen", by = []}, '))
    (tmp_path / "recipe.toml").write_text(year.RECIPE)
    days = [year.day(number, 3000) for number in range(5)]
    assert run(days[0]).status == "served"
    before = stored()
    for fault, named in (
        ("a dead second label", "rate of 'liked'"),
        ("a target in milliseconds", "typical size of 'seconds'"),
        ("an empty column", "rows with 'device'"),
        ("two columns swapped", "'user' that has been seen before"),
        ("prices in cents", "typical size of 'price'"),
        ("a join that loses 30%", "joins.0 matches"),
        ("no rows", "no rows"),
    ):
        night = run(year.FAULTS[fault](days[1]))
        assert (night.status, stored()) == ("failed", before) and named in " ".join([*night.faults, night.reason])
    assert run(days[2]).status == "held"
    assert counted() == len(days[0].events) + len(days[2].events)
    assert (late := run(days[1], gate="")).late and late.status in ("served", "held")
    run(days[3])
    assert counted() == sum(len(day.events) for day in days[:4])

    shutil.rmtree(tmp_path / "work/state")  # as a job of 0.2.0 has none
    (tmp_path / "days" / f"{days[0].name}.csv").unlink()
    night = run(days[4])
    assert f"built without {days[0].name}.csv" in caplog.text and abs(night.rows - len(days[4].events)) < 100
    assert counted() == sum(len(day.events) for day in days[1:])


def test_days_are_found_in_order_and_told_from_unfinished_ones(tmp_path):
    for name in ("m=1/d=2/a.csv", "m=1/d=10/a.csv", "m=1/d=10/_SUCCESS", "m=2/d=1/a.csv.tmp", "m=2/d=2/a.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    days = find_days(f"{tmp_path}/*/*")
    assert [day.name for day in days] == ["m=1/d=2", "m=1/d=10", "m=2/d=1", "m=2/d=2"]
    for rule, expected in ((None, [0, 1, 0, 0]), ("next-day", [1, 1, 0, 0]), ("always", [1, 1, 0, 1])):
        assert [day.is_finished(rule, day is days[-1]) for day in days] == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gate = {min_gian = 1}", "Did you mean 'min_gain'"),
        ("gate = {calibration = [1.1, 0.9]}", "a lower and an upper bound"),
        ("export = {out = 'x'}", "sets that itself"),
        ("export = {quantize = 8}", "quantize"),
        ("checks = {max_rate_change = 0.5}", "1 or more"),
        ("enrich = {master = 'local'}", "needs a spec"),
        ("max_age = 'soon'", "max_age"),
        ("history = 30", "delete `history`"),
    ],
)
def test_a_bad_job_is_refused_before_any_work(tmp_path, line, message):
    with pytest.raises(ctrmill.UsageError, match=message):
        ctrmill.daily(job(tmp_path, [0], JOB + line))
    assert not (tmp_path / "work").exists()


@pytest.mark.slow
def test_the_partitions_of_a_table_are_days_of_its_live_rows(tmp_path):
    from deltalake import DeltaTable, write_deltalake

    path = job(tmp_path, [0, 1], JOB.replace('"days"', '"table"'))
    days = [pd.read_csv(tmp_path / f"days/day={day}/log.csv").assign(day=day) for day in range(2)]
    write_deltalake(tmp_path / "table", pd.concat(days, ignore_index=True), partition_by="day")
    DeltaTable(tmp_path / "table").delete("item = 'i3'")
    done = ctrmill.daily(path)
    live = [("day=0", "served", (days[0]["item"] != "i3").sum())]
    assert ([(each.day, each.status, each.rows) for each in done.nights], done.unfinished) == (live, ("day=1",))
