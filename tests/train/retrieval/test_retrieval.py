"""The retrieval models, from `run` to `recommend`, against plain Python and scikit-learn."""

import json
import subprocess
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

import ctrmill
from ctrmill.etl.stages import sorting
from ctrmill.formats.core.errors import DataError, GateError, UsageError
from ctrmill.train.retrieval import recommending, search
from tests.support import baskets
from tests.support.processes import python
from tests.support.rows import weights

ROWS = baskets.draw()
TRAIN, VALID, TEST = baskets.last_events(ROWS)
SMALL = {"embedding_dim": 16, "history": 10, "batch_size": 200, "learning_rate": 0.01, "tensorboard": False}
SASREC = SMALL | {"blocks": 1, "negatives": 20, "compile": False, "dropout": 0.1}


def prepared(rows, folder):
    logs = baskets.save(folder / "events.csv", rows)
    return ctrmill.prepare(logs, recipe="sequences", split_by="last-events", out=folder / "store").path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(ROWS, tmp_path_factory.mktemp("events"))


@pytest.fixture(scope="module")
def covisit(data, tmp_path_factory):
    return ctrmill.fit(data, out=tmp_path_factory.mktemp("covisit"), model="covisit").path


@pytest.fixture(scope="module")
def sasrec(data, tmp_path_factory):
    return ctrmill.fit(data, out=tmp_path_factory.mktemp("sasrec"), model="sasrec", set=SASREC, epochs=12).path


def test_covisit_scores_as_its_formula_says(covisit):
    counts, pairs = Counter(row["item"] for row in TRAIN), defaultdict(Counter)
    for own in baskets.by_user(TRAIN).values():
        for (i, a), (j, b) in ((one, other) for one in enumerate(own) for other in enumerate(own)):
            pairs[a["item"]][b["item"]] += 0 if i == j else 1 / (j - i) if j > i else 0.5 / (i - j)
    users = baskets.by_user(ROWS)
    for row in ctrmill.recommend(covisit, pa.Table.from_pylist(ROWS), top=2, include_seen=True).to_pylist():
        history, b = [each["item"] for each in reversed(users[row["user"]])], row["item"]
        terms = (0.7**age * pairs[a][b] / ((counts[a] + 10) * (counts[b] + 10)) ** 0.5 for age, a in enumerate(history))
        assert row["score"] == pytest.approx(sum(terms), 1e-5)


@pytest.mark.parametrize("model", ["covisit", "sasrec"])
def test_the_metrics_are_scikit_learns_of_what_recommend_gives_without_the_held_out_event(model, request):
    run, users = request.getfixturevalue(model), baskets.by_user(ROWS)
    found = baskets.lists(ctrmill.recommend(run, pa.Table.from_pylist(TRAIN + VALID), top=100))
    cases = [row for row in TEST if row["item"] in found[row["user"]]]
    assert not any(row["item"] in found[row["user"]] for row in TRAIN + VALID)
    task = ctrmill.evaluate(run).tasks["next item"]
    items = sorted({row["item"] for row in ROWS})
    popular = sorted(items, key=lambda item: -sum(row["item"] == item for row in TRAIN))
    by_count = {user: [item for item in popular if item in own] for user, own in found.items()}
    for figures, lists in ((task, found), (task["popularity"], by_count)):
        ranks = [{item: at for at, item in enumerate(lists[row["user"]])} for row in cases]
        scores = np.array([[-own.get(item, 1000) for item in items] for own in ranks])
        truths = np.array([[item == row["item"] for item in items] for row in cases])
        assert figures["ndcg@10"] == pytest.approx(metrics.ndcg_score(truths, scores, k=10))
        hits = metrics.top_k_accuracy_score(truths.argmax(1), scores, k=5, labels=range(len(items)))
        assert figures["hr@5"] == pytest.approx(hits)
        assert figures["mrr@100"] == pytest.approx(metrics.label_ranking_average_precision_score(truths, scores))
        assert figures["coverage@1"] == len({lists[row["user"]][0] for row in cases}) / len(items)
    assert task["hr@5"] > 0.8 > 0.3 > task["popularity"]["hr@5"]
    assert (task.rows, task.repeats) == (len(cases), len(TEST) - len(cases)) and task.repeats > 0
    assert task.single_events == sum(len(own) == 1 for own in users.values()) > 0
    assert task.ties == sum(len(own) - len({row["time"] for row in own}) for own in users.values()) > 0
    assert "Recommending the commonest items" in Path(run, "report.html").read_text()


def test_held_out_events_reach_neither_training_nor_their_own_histories(data, tmp_path):
    """With other held-out items, and on other towers, the weights are the same. And such an item cannot be guessed."""
    held, random = {*map(id, VALID + TEST)}, np.random.default_rng(0)
    other = prepared([row | {"item": f"i{random.integers(90)}"} if id(row) in held else row for row in ROWS], tmp_path)
    flags = {"model": "sasrec", "set": SASREC}
    ctrmill.fit(data, out=tmp_path / "a", max_steps=8, **flags)
    ctrmill.fit(other, out=tmp_path / "b", max_steps=3, towers=2, shard_tables=True, **flags)
    ctrmill.fit(other, out=tmp_path / "b", max_steps=8, resume=True)
    first, second = weights(tmp_path / "a"), weights(tmp_path / "b")
    for name in (name for name in first if not name.endswith("projections.bias")):  # a key's bias has no gradient
        np.testing.assert_allclose(first[name], second[name], atol=2e-4, err_msg=name)
    counted = ctrmill.fit(other, out=tmp_path / "c", model="covisit").path
    assert ctrmill.evaluate(counted).tasks["next item"]["hr@5"] < 0.15


def test_new_users_get_lists_from_their_events_or_else_the_commonest_of_the_allowed_items(covisit, cli, tmp_path):
    logs = tmp_path / "new.csv"
    logs.write_text("Time;User;Item\n2;=new;i12\n1;=new;i11\n\n1;lost;unknown\nsoon;lost;i1\n")
    (tmp_path / "allowed.txt").write_text("never, ever\ni13\n i11 \n\ni40\ni50\n")
    done = cli("recommend", covisit, logs, "--items", tmp_path / "allowed.txt", "--out", tmp_path / "r.csv", "--json")
    assert {key: done.json[key] for key in ("users", "popular", "rejected", "rows")} == {
        "users": 2,
        "popular": 1,
        "rejected": 1,
        "rows": 9,
    }
    assert "knows nothing of 1 of the allowed items, such as never" in done.err and "line 6" in done.err
    counts, found = Counter(row["item"] for row in TRAIN), baskets.lists(pa.csv.read_csv(tmp_path / "r.csv"))
    popular = sorted(["i11", "i13", "i40", "i50", "never, ever"], key=lambda item: -counts[item])
    assert found == {"'=new": ["i13", *(item for item in popular if item not in ("i11", "i13"))], "lost": popular}


def test_two_towers_find_a_new_item_by_its_fields_and_serve_a_new_user_by_theirs(tmp_path):
    def described(item, genre):
        return {"item": item, "tags": f"g{genre}|any", "taste": " ".join(map(str, np.eye(baskets.GENRES)[genre]))}

    genres = [int(row["item"][1:]) // baskets.EACH for row in ROWS]
    rows = [row | described(row["item"], at) | {"likes": f"l{at}"} for row, at in zip(ROWS, genres, strict=True)]
    recipe = {
        "categories": [{"fields": ["item", "likes"]}],
        "lists": [{"fields": ["tags"]}],
        "vectors": [{"fields": ["taste"]}],
        "sequences": {"by": "user", "order": "time", "item": "item", "item_fields": ["tags", "taste"]},
    }
    recipe["sequences"]["user_fields"] = ["likes"]
    flags = {"model": "two-tower", "set": SMALL | {"compile": True}, "epochs": 6}
    done = ctrmill.run(baskets.save(tmp_path / "events.csv", rows), recipe=recipe, out=tmp_path, **flags)
    assert done.evaluate.tasks["next item"]["hr@10"] > 0.9 and done.fit.compiled
    new = pa.Table.from_pylist([described(f"new{genre}", genre) for genre in range(baskets.GENRES)])
    logs = pa.table({"user": ["a", "b"], "item": ["i21", "unknown"], "time": [1, 1], "likes": ["l2", "l4"]})
    assert baskets.lists(ctrmill.recommend(done.fit.path, logs, items=new, top=1)) == {"a": ["new2"], "b": ["new4"]}
    met = pa.Table.from_pylist([described("new4", 4) | {"user": "c", "time": 1, "likes": "l2"}])
    listed = ctrmill.recommend(done.fit.path, met, items=new.select(["item"]), include_seen=True, top=1)
    assert baskets.lists(listed) == {"c": ["new4"]}
    with pytest.raises(DataError, match=r"no others.*Their fields were not read.*tags"):
        ctrmill.recommend(done.fit.path, logs, items=new.select(["item"]))


def test_tune_and_the_gate_work_on_retrieval(data, covisit, sasrec, tmp_path):
    tuned = ctrmill.tune(data, out=tmp_path / "search", model="covisit", trials=3)
    assert len({each.value for each in tuned.trials}) == 3 and tuned.valid["ndcg@10"] >= tuned.trials[0].value
    weak = ctrmill.fit(data, out=tmp_path / "weak", model="covisit", set={"neighbours": 1, "history": 1}).path
    with pytest.raises(GateError, match=r"B is worse than A in .*HR@10") as lost:
        ctrmill.compare(sasrec, weak, data, gate=True)
    change = lost.value.result.tasks["next item"]["hr@10"]
    assert change.b == pytest.approx(ctrmill.evaluate(weak).tasks["next item"]["hr@10"]) and change.high < 0
    with pytest.raises(DataError, match="was trained or validated on it"):
        ctrmill.compare(covisit, weak, Path(data).parents[1] / "events.csv", gate=True)


def test_an_item_that_only_held_out_events_have_is_a_miss_in_however_small_a_catalogue(tmp_path):
    rows = [{"user": user, "item": item, "time": at} for user in "abc" for at, item in enumerate("xyzw")]
    run = ctrmill.fit(prepared(rows, tmp_path), out=tmp_path / "run", model="covisit").path
    task = ctrmill.evaluate(run).tasks["next item"]
    assert (task.new_items, task["hr@100"], task["popularity"]["hr@100"]) == (3, 0, 0)


def test_the_index_is_used_once_enough_users_have_come_out_of_a_sort_on_disk(sasrec, monkeypatch):
    monkeypatch.setattr(sorting, "RUN_BYTES", 20_000)
    monkeypatch.setattr(search, "INDEX_ITEMS", 10)
    monkeypatch.setattr(recommending, "INDEX_USERS", 200)
    monkeypatch.setattr(recommending, "LEAST_SAMPLE", 1)
    with mock.patch.object(search.VectorSearch, "build_index") as built:
        found = ctrmill.recommend(sasrec, pa.Table.from_pylist(ROWS), top=1)
    assert built.call_count == 1 and sorted(found["user"].to_pylist()) == sorted(baskets.by_user(ROWS))


def test_commands_refuse_the_wrong_run_or_data_by_name(data, covisit, sasrec, tmp_path):
    for run, model in ((covisit, "sasrec"), (sasrec, "covisit")):
        with pytest.raises(UsageError, match=f"cannot resume as {model}"):
            ctrmill.fit(data, out=run, model=model, resume=True)
    (tmp_path / "swapped.csv").write_text("item_id,user_id,timestamp\ni1,a,1\ni2,a,2\n")
    with pytest.raises(DataError, match=r"line 1: 'item_id, user_id, timestamp' looks like a header"):
        ctrmill.recommend(covisit, tmp_path / "swapped.csv")
    named = ctrmill.recommend(covisit, tmp_path / "swapped.csv", header="yes", columns="item,user,time", top=1)
    assert baskets.lists(named) == {"a": ["i3"]}
    logs = baskets.save(tmp_path / "events.csv", ROWS)
    with pytest.raises(UsageError, match="Use `ctrmill recommend`"):
        ctrmill.predict(covisit, logs)
    lists = ctrmill.prepare(logs, recipe="sequences", out=tmp_path / "store").path
    for model in ("covisit", "sasrec"):
        with pytest.raises(UsageError, match="--split-by time or --split-by last-events"):
            ctrmill.fit(lists, out=tmp_path / model, model=model)
    table = Path(ctrmill.export(covisit, out=tmp_path / "exports").path, "encoding", "items.parquet")
    table.write_bytes(table.read_bytes()[:60] + b"?" + table.read_bytes()[61:])
    with pytest.raises(DataError, match=r"items\.parquet cannot be read"):
        ctrmill.recommend(table.parents[1], logs)


def test_a_night_ranks_with_the_histories_of_earlier_days(tmp_path):
    (tmp_path / "logs").mkdir()
    rows = sorted(baskets.draw(1200), key=lambda row: row["time"])
    job = 'logs = "logs"\nout = "out"\n[prepare]\nrecipe = "sequences"\n[fit]\nmodel = "covisit"\n'
    (tmp_path / "job.toml").write_text(job)
    nights = []
    for day in range(3):
        baskets.save(tmp_path / "logs" / f"day_{day}.csv", rows[len(rows) * day // 3 : len(rows) * (day + 1) // 3])
        nights.append(ctrmill.daily(tmp_path / "job.toml").nights[-1])
    assert len(ctrmill.runs(tmp_path / "out").runs) == 3
    assert [night.status for night in nights] == ["served"] * 3 and nights[-1].served_tasks["next item"]["hr@10"] > 0.7
    run = tmp_path / "out" / "runs" / nights[-1].run
    task = ctrmill.evaluate(run).tasks["next item"]
    assert task.single_events == sum(len(own) == 1 for own in baskets.by_user(rows).values())
    assert task["hr@10"] == pytest.approx(nights[-1].tasks["next item"]["hr@10"])


@pytest.mark.slow
def test_covisit_needs_no_tensorflow(tmp_path):
    program = """
sys.modules.update(tensorflow=None, keras=None)
import ctrmill, json
done = ctrmill.run("events.csv", recipe="sequences", model="covisit", out="out")
ctrmill.export("out/run", out="exports")
print(json.dumps([done.evaluate.tasks["next item"]["hr@10"], ctrmill.recommend("exports/1", "events.csv").num_rows]))"""
    baskets.save(tmp_path / "events.csv", ROWS)
    hit_rate, rows = json.loads(subprocess.check_output(python(program), cwd=tmp_path))
    assert hit_rate > 0.7 and rows == 10 * len(baskets.by_user(ROWS))


def test_a_log_with_other_names_is_told_its_flags_and_recommend_remembers_them(tmp_path):
    lines = (f"{n},i{n * 7 % 23},2024-01-01 {n // 60:02d}:{n % 60:02d}:00,c{n % 40}\n" for n in range(600))
    (log := tmp_path / "log.csv").write_text("Invoice,Stock,Date,Customer\n" + "".join(lines))
    flags = {"model": "covisit", "out": tmp_path / "out"}
    with pytest.raises(DataError, match=r"starts with 'Invoice', .* which are 'user', 'item', 'time'"):
        ctrmill.run(log, **flags)
    with pytest.raises(DataError, match="--header yes --columns _,item,time,user"):
        ctrmill.run(log, columns="_,item,time,user", **flags)
    ctrmill.run(log, columns="_,item,time,user", header="yes", **flags)
    assert ctrmill.recommend(tmp_path / "out/run", log, top=1).num_rows == 40
