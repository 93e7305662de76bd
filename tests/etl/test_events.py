"""`prepare` of users' events for retrieval, on each engine."""

import pyarrow as pa
import pytest

import ctrmill
from ctrmill.etl.stages import sequences, sorting
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.store.datasets import decoded, read_version
from ctrmill.formats.store.versions import open_version
from tests.support import baskets

pytestmark = pytest.mark.usefixtures("engine")

SEQUENCES = {"by": "user", "order": "time", "item": "item"}


def stored(path, split):
    """Each user's (item, time), in stored order."""
    version, found = open_version(path), {}
    for batch in (batch for part in version.manifest.splits[split].parts for batch in version.read(part)):
        for user, item, time in zip(*(key.to_pylist() for key in batch.keys), strict=True):
            found.setdefault(user, []).append((item, int(time)))
    return found


def expected(rows):
    return {user: [(row["item"], row["time"]) for row in own] for user, own in baskets.by_user(rows).items()}


@pytest.mark.spark_too
def test_last_events_holds_out_two_of_each_user_but_never_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "TASK_EVENTS", 800)
    monkeypatch.setattr(sorting, "RUN_BYTES", 20_000)
    logs = baskets.save(tmp_path / "events.csv", rows := baskets.draw())
    done = ctrmill.prepare(logs, recipe="sequences", split_by="last-events", out=tmp_path / "store")
    train, *_ = splits = baskets.last_events(rows)
    assert [stored(done.path, name) for name in done.rows] == [*map(expected, splits)]
    assert done.ids == 2 + len({row["item"] for row in train})


def test_events_of_one_time_are_held_out_in_the_logs_order(tmp_path):
    rows = [row | {"time": baskets.START} for row in baskets.draw()]
    recipe = {"sequences": SEQUENCES, "categories": [{"fields": ["item"]}]}
    done = ctrmill.prepare(baskets.save(tmp_path / "events.csv", rows), recipe=recipe, out=tmp_path / "store")
    assert [stored(done.path, name) for name in done.rows] == [*map(expected, baskets.last_events(rows))]


def test_a_split_by_time_cuts_all_users_at_one_instant_and_every_item_has_an_id(tmp_path):
    rows = [*baskets.draw(), {"user": "u1", "item": "once", "time": baskets.START}]
    logs = baskets.save(tmp_path / "events.csv", rows)
    cuts = {"valid_from": str(baskets.START + 40_000), "test_from": str(baskets.START + 45_000)}
    done = ctrmill.prepare(logs, recipe="sequences", out=tmp_path / "store", **cuts)
    for name, low, high in (("train", 0, 40_000), ("valid", 40_000, 45_000), ("test", 45_000, 10**6)):
        assert stored(done.path, name) == expected([row for row in rows if low <= row["time"] - baskets.START < high])
    assert open_version(done.path).manifest.fields[0].rare == 0


def test_fields_of_every_kind_are_stored_as_they_are_without_sequences(tmp_path):
    rows = {
        "user": ["b", "a", "b"],
        "item": [7, 8, 8],
        "time": ["03012024", "01022024", "02012024"],
        "price": [1.5, None, 3.0],
    }
    rows |= {"tags": [["x|y"], [], ["z", "x|y"]], "taste": [[0.5, 1.0], None, [2.0, 3.0]]}
    recipe = {
        "min_count": 1,
        "categories": [{"fields": ["item"]}],
        "numbers": [{"fields": ["price"]}],
        "lists": [{"fields": ["tags"]}],
        "vectors": [{"fields": ["taste"]}],
        "times": [{"fields": ["time"], "format": "%d%m%Y", "parts": ["day"]}],
    }
    rule = SEQUENCES | {"item_fields": ["price", "tags", "taste"]}
    found = []
    for own in (recipe | {"sequences": rule}, recipe | {"keys": ["user", "item", "time"]}):
        done = ctrmill.prepare(pa.table(rows), recipe=own, split="1,0,0", shuffle=False, out=tmp_path / "store")
        version = open_version(done.path)
        found.append(decoded(read_version(version, "train").read_all(), version).to_pylist())
    assert found[0] == [found[1][at] for at in (1, 2, 0)]


@pytest.mark.parametrize(
    ("rule", "flags", "message"),
    [
        ({}, {}, "'genre' must be in just one of item_fields and user_fields"),
        ({"item_fields": ["genre"], "user_fields": ["genre"]}, {}, "'genre' must be in just one"),
        ({"item_fields": ["genre", "size"]}, {}, "'size', which is no field"),
        ({"item_fields": ["genre"]}, {"split_by": "random"}, "by time or by last-events, and not by random"),
        ({"item_fields": ["genre"]}, {"split_by": "last-events", "split": "1,0,0"}, "Leave out --split"),
        (None, {"split_by": "last-events"}, "is for users' events"),
    ],
)
def test_a_recipe_or_a_split_that_could_leak_is_refused(tmp_path, rule, flags, message):
    recipe = {"categories": [{"fields": ["item", "genre"]}]} | ({} if rule is None else {"sequences": SEQUENCES | rule})
    logs = pa.table({"user": ["a"], "item": ["b"], "time": [1], "genre": ["c"]})
    with pytest.raises(UsageError, match=message):
        ctrmill.prepare(logs, recipe=recipe, out=tmp_path / "store", **flags)
