import random
from datetime import UTC, datetime

import pytest

import ctrmill
from ctrmill.etl.stages import scan
from tests.support.prepare_rig import numbers, prepare, save, stored

RECIPE = """
labels = ["y"]
keys = ["row"]
time = "when"
min_count = 1
categories = [{fields = ["c"]}]
times = [{fields = ["when"], format = "seconds", zone = "Asia/Tokyo"}]
"""
START = int(datetime(2024, 1, 1, tzinfo=UTC).timestamp())


def log(folder, moments, name="log.csv", first=0):
    rows = (f"{row},{row % 2},c{row % 7},{moment}\n" for row, moment in enumerate(moments, first))
    return save(folder / name, ["row,y,c,when\n", *rows])


def split(folder, moments, **flags):
    version = prepare(folder, log(folder, moments), recipe=save(folder / "r.toml", RECIPE), **flags)
    return version, [sorted(moments[row] for row in numbers(version, name)) for name in ("train", "valid", "test")]


@pytest.mark.parametrize("shares", [(0.8, 0.1, 0.1), (0.5, 0, 0.5), (0.7, 0.3, 0)])
@pytest.mark.parametrize("instants", [11, 10**8])
def test_cuts_are_the_nearest_that_keep_an_instant_whole(tmp_path, shares, instants):
    dice = random.Random(instants)
    moments = [START + dice.randrange(instants) for _ in range(500)]
    version, found = split(tmp_path, moments, split=shares, split_by="time", parts=3)
    ordered = sorted(moments)
    allowed = [at for at in range(1, 500) if ordered[at - 1] < ordered[at]] + [500]
    first, second = (min(allowed, key=lambda at: abs(at - round(500 * s))) for s in (shares[0], 1 - shares[2]))
    assert found == [ordered[:first], ordered[first:second], ordered[second:]]
    last = "test" if shares[2] else "valid"
    since = datetime.fromisoformat(version.manifest.splits[last].since).timestamp()
    assert ordered[(second if shares[2] else first) - 1] < since <= ordered[second if shares[2] else first]


def test_given_times_are_in_the_recipes_zone_and_shares_apply_before_them(tmp_path):
    moments = [START + 3600 * hour for hour in range(100)]
    _, found = split(tmp_path, moments, valid_from="2024-01-03", test_from=str(START + 3600 * 90))
    assert found == [moments[:39], moments[39:90], moments[90:]]
    _, found = split(tmp_path, moments, test_from=datetime(2024, 1, 4, 8, tzinfo=UTC), split="0.75,0.25,0")
    assert found == [moments[:60], moments[60:80], moments[80:]]


def test_times_in_another_format_are_refused_and_in_another_unit_earn_a_warning(tmp_path, caplog):
    with pytest.raises(ctrmill.DataError, match=r"line 2: 'when' is '31/01/2024', .* not times in seconds"):
        split(tmp_path, ["31/01/2024"] * 20)
    recipe = save(tmp_path / "r.toml", RECIPE.replace("seconds", "milliseconds"))
    prepare(tmp_path, log(tmp_path, range(START * 1000, START * 1000 + 20)), recipe=recipe)
    assert "1970" not in caplog.text
    prepare(tmp_path, log(tmp_path, range(START, START + 20)), recipe=recipe)
    assert f"'when' is '{START}', which as milliseconds is in 1970" in caplog.text


def test_a_row_needs_a_time_only_to_be_split_by_it(tmp_path):
    moments = [*range(START, START + 98), "", "soon"]
    path, recipe = log(tmp_path, moments), save(tmp_path / "r.toml", RECIPE)
    for flags in ({"split_by": "random"}, {"split": "1,0,0"}):
        assert prepare(tmp_path, path, recipe=recipe, **flags).manifest.rejected == 0
    with pytest.raises(ctrmill.DataError, match=r"'when' is not a time in seconds.*log.csv:100"):
        prepare(tmp_path, path, recipe=recipe)
    version = prepare(
        tmp_path, path, recipe=recipe, split_by="time", split="0.5,0.5,0", max_rejected=0.1, shuffle=False
    )
    assert (numbers(version, "train"), numbers(version, "valid")) == ([*range(49)], [*range(49, 98)])
    assert not version.manifest.splits["test"].parts


def test_a_recipe_with_a_time_holds_out_the_latest_rows_by_default(tmp_path):
    moments = random.Random(0).sample(range(START, START + 100), 100)
    version, found = split(tmp_path, moments)
    assert found == [[*range(START + start, START + stop)] for start, stop in ((0, 80), (80, 90), (90, 100))]
    assert split(tmp_path, moments, split_by="time")[0].path == version.path


def test_a_week_of_dates_validates_on_one_day_and_tests_on_the_last(tmp_path):
    days = [START + 86_400 * day for day in range(7)]
    version, found = split(tmp_path, days * 10)
    assert found == [sorted(days[:5] * 10), days[5:6] * 10, days[6:] * 10]
    assert split(tmp_path, days * 10)[0].path == version.path


@pytest.mark.parametrize("split_by", ["time", "random"])
def test_a_child_is_split_by_time_however_its_parent_was(tmp_path, split_by):
    parent, _ = split(tmp_path, [*range(START, START + 100)], split_by=split_by)
    later = log(tmp_path, range(START + 299, START + 199, -1), "later.csv", 100)
    assert sorted(numbers(prepare(tmp_path, later, parent=parent.path), "test")) == [*range(100, 110)]
    drawn = prepare(tmp_path, later, parent=parent.path, split_by="random")
    assert sorted(numbers(drawn, "test")) != [*range(100, 110)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"test_from": "Tuesday"}, "--test-from must be a time"),
        ({"valid_from": "2024-02-01", "test_from": "2024-01-01"}, "must be before"),
        ({"test_from": "2024-01-01", "split_by": "random"}, "leave out --split-by"),
        ({"test_from": "2024-01-01", "split": "0.8,0.1,0.1"}, "must be 0"),
    ],
)
def test_contradictions_are_refused(tmp_path, flags, message):
    with pytest.raises(ctrmill.UsageError, match=message):
        split(tmp_path, [START], **flags)


def test_one_instant_is_split_at_random_unless_a_split_by_time_is_asked_for(tmp_path, caplog):
    version, found = split(tmp_path, [START] * 20)
    assert ([*map(len, found)], version.manifest.settings["split_by"]) == ([16, 2, 2], "random")
    _, found = split(tmp_path, [START] * 20, split_by="time")
    assert [*map(len, found)] == [20, 0, 0]
    assert "too few different times" in caplog.text


@pytest.mark.slow
def test_spark_and_small_pieces_give_the_same_parts(tmp_path, spark, monkeypatch):
    dice = random.Random(0)
    moments = [START + dice.randrange(300) for _ in range(900)]
    whole, _ = split(tmp_path, moments, split_by="time")
    monkeypatch.setattr(scan, "_PIECE_BYTES", (5000, 5000))
    assert stored(split(tmp_path, moments, split_by="time", spark=spark, out=tmp_path / "other")[0]) == stored(whole)
