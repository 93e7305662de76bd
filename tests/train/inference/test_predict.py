import csv
import gzip
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.formats.logs.opening import lines
from tests.support import shop


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def run(world):
    return world.run(dropout=0.5)


def test_every_row_of_several_unlabelled_files_gets_a_score_or_a_reason_in_order(run, cli, tmp_path):
    rows = shop.table(10, seed=4).drop_columns(["click", "conversion"])
    ctrmill.predict(run, shop.write(tmp_path / "clean.csv", rows), out=tmp_path / "expected.csv")
    (tmp_path / "logs").mkdir()
    shop.write(tmp_path / "logs/day_1.parquet", rows[:3])
    damaged = shop.write(tmp_path / "logs/day_2.csv", rows[3:7])
    damaged.write_bytes(damaged.read_bytes().replace(b'"00004",', b'"00004",0,'))
    (tmp_path / "logs/day_10.csv.gz").write_bytes(gzip.compress(shop.write(tmp_path / "a.csv", rows[7:]).read_bytes()))

    done = cli("predict", run, tmp_path / "logs", "--out", tmp_path / "out.csv", "--keep", "id", "--json")
    assert [done.json[key] for key in ("rows", "scored", "rejected")] == [10, 9, 1]
    assert "1 of 10 rows have no score" in done.err
    found = read(tmp_path / "out.csv")
    assert found.pop(4) == {"id": "", "score": "", "reason": f"{damaged}, line 3: 17 fields, not 16"}
    assert [(row["id"], row["reason"]) for row in found] == [(f"{row:05d}", "") for row in range(10) if row != 4]
    expected = np.delete(shop.scores(tmp_path / "expected.csv"), 4)
    np.testing.assert_allclose([float(row["score"]) for row in found], expected, rtol=0, atol=1e-6)


def test_labels_blocks_and_towers_do_not_change_the_scores(world, run, tmp_path, monkeypatch):
    ctrmill.predict(run, world.log, out=tmp_path / "whole.parquet", keep=["click", "tags"])
    whole = pq.read_table(tmp_path / "whole.parquet")
    assert whole.column_names == ["click", "tags", "score", "reason"]
    assert whole["click"].to_pylist() == list(map(str, world.rows["click"].to_pylist()))

    monkeypatch.setattr("ctrmill.train.inference.log_encoder.BLOCK_BYTES", 1 << 17)
    monkeypatch.setattr(lines, "CHUNK_BYTES", 1 << 16)
    log = shop.write(tmp_path / "unsure.csv", shop.changed(world.rows, click=["?"] * 2000))
    ctrmill.predict(run, log, out=tmp_path / "blocks.parquet", towers=2)
    assert pq.read_metadata(tmp_path / "blocks.parquet").num_row_groups > 3
    np.testing.assert_allclose(shop.scores(tmp_path / "blocks.parquet"), whole["score"], rtol=0, atol=1e-6)


def test_the_file_appears_only_when_whole_and_replaces_nothing_unasked(world, run, cli, tmp_path):
    whole = gzip.compress(world.log.read_bytes())
    cut = shop.write(tmp_path / "cut.parquet", world.rows)
    cut.write_bytes(cut.read_bytes()[:100] + bytes(2000) + cut.read_bytes()[2100:])
    (tmp_path / "cut.csv.gz").write_bytes(whole[:-100])
    out = tmp_path / "out" / "scores.csv"
    for damaged in (cut, tmp_path / "cut.csv.gz"):
        assert cli("predict", run, world.log, damaged, "--out", out, "--keep", "id").code == 3
        assert not list(tmp_path.glob("out/*"))

    out.parent.mkdir(exist_ok=True)
    out.write_text("mine")
    assert "--overwrite" in cli("predict", run, world.log, "--out", out).err
    assert out.read_text() == "mine"
    assert "Wrote 2,000 rows" in cli("predict", run, world.log, "--out", out, "--overwrite").out
    assert "one of the logs" in cli("predict", run, world.log, "--out", world.log, "--overwrite").err
    (tmp_path / "link.csv").symlink_to(mine := shutil.copy(world.log, tmp_path / "mine.csv"))
    assert "one of the logs" in cli("predict", run, tmp_path / "link.csv", "--out", mine, "--overwrite").err
    assert "is a file" in cli("predict", run, world.log, "--out", out / "scores.csv").err
    assert ".csv or .parquet" in cli("predict", run, world.log, "--out", tmp_path / "scores.txt").err


def test_an_absent_column_is_blamed_on_the_flag_or_the_recipe_that_asks_for_it(world, run):
    with pytest.raises(ctrmill.DataError, match=r"^--keep 'idd' .* no column 'idd', though it has 'id'") as typo:
        ctrmill.predict(run, world.log, keep="idd")
    assert "recipe" not in str(typo.value)
    with pytest.raises(ctrmill.DataError, match=r"no column 'item'.* Check that the recipe"):
        ctrmill.predict(run, shop.table(3).drop_columns("item"), keep="item")


def test_formulas_stay_text_in_csv_while_numbers_and_ids_are_unchanged(run, cli, tmp_path):
    risky, plain = ["=1+1", "+A1", "-2+3", "@SUM(1)"], ["-5", "+3.5", "-1e-5", "007", "-Nx3_a", "a=b", 'a,"b"']
    rows = shop.changed(shop.table(11), id=risky + plain).rename_columns({"id": "=id", "click": "score"})
    log = shop.write(tmp_path / "log.csv", rows)
    done = cli("predict", run, log, "--out", tmp_path / "out.csv", "--keep", "=id", "--keep", "score")
    found = read(tmp_path / "out.csv")
    assert list(found[0]) == ["'=id", "log_score", "score", "reason"]
    assert [row["'=id"] for row in found] == [f"'{text}" for text in risky] + plain
    assert "5 cells" in done.err
    ctrmill.predict(run, log, out=tmp_path / "out.parquet", keep="=id")
    assert pq.read_table(tmp_path / "out.parquet")["=id"].to_pylist() == risky + plain


def test_unseen_and_unreadable_values_are_counted(run, cli, tmp_path):
    columns = {"item": ["i1", "", "new", "newer"], "tags": ["x|new", "", "y", "z"], "price": ["1", "", "2", "cheap"]}
    log = shop.write(tmp_path / "log.csv", shop.changed(shop.table(4), **columns))
    done = cli("predict", run, log, "--out", tmp_path / "out.csv", "--json")
    assert [done.json["unseen"][name] for name in ("item", "tags", "Größe")] == [0.5, 0.25, 0]
    assert "session" not in done.json["unseen"]
    assert done.json["unreadable"] == {"price": 1}
    assert "item 50% (0% in training)" in done.err


def test_missing_values_are_not_counted_as_unseen_where_one_id_stands_for_both(tmp_path):
    recipe = {"labels": ["click"], "categories": [{"fields": ["item"]}], "lists": [{"fields": ["tags"]}]}
    data = ctrmill.prepare(shop.table(300), recipe=recipe | {"rare_is_missing": True}, out=tmp_path / "store").path
    run = ctrmill.fit(data, out=tmp_path / "run", model="lr", max_steps=0, tensorboard=False).path
    rows = shop.changed(shop.table(4), item=["i1", "", "", "new"], tags=["x|new", "", "y", "z"])
    assert ctrmill.predict(run, rows, out=tmp_path / "out.csv").unseen == {"item": 0.25, "tags": 0.25}


def test_one_row_that_lacks_what_many_training_rows_lacked_gets_no_warning(run, caplog):
    assert ctrmill.predict(run, shop.changed(shop.table(1), item=[""], tags=[""]))["score"].null_count == 0
    assert "Many values" not in caplog.text


def test_a_run_that_has_changed_since_it_was_scored_is_loaded_again(world, run, tmp_path):
    copy, rows = shutil.copytree(run, tmp_path / "run"), shop.table(3)
    assert ctrmill.predict(copy, rows) == ctrmill.predict(copy, rows) == ctrmill.predict(run, rows)
    for file in copy.glob("checkpoints/*/output.bias.weights.npy"):
        file.write_bytes(b"")
    with pytest.raises(ctrmill.DataError, match="missing or damaged"):
        ctrmill.predict(copy, rows)


def test_a_run_that_is_trained_anew_in_its_folder_scores_with_its_new_weights_and_vocabulary(tmp_path):
    recipe, found = {"labels": ["click"], "min_count": 1, "categories": [{"fields": ["item"]}]}, []
    for items in ("ab", "cd"):  # the files of both runs have equal sizes
        rows = pa.table({"click": [0, 1] * 50, "item": [*items] * 50})
        data = ctrmill.prepare(rows, recipe=recipe, split="1,0,0", out=tmp_path / "store").path
        flags = {"model": "lr", "max_steps": 3, "overwrite": True, "tensorboard": False}
        run = ctrmill.fit(data, out=tmp_path / "run", set={"learning_rate": 0.1 + len(found)}, **flags).path
        copy = shutil.copytree(run, tmp_path / items)
        found.append(ctrmill.predict(run, rows[:2])["score"].to_pylist())
        assert found[-1] == ctrmill.predict(copy, rows[:2])["score"].to_pylist()
    assert found[1][0] < found[0][0] < found[0][1] < found[1][1]


def test_columns_that_arrive_empty_are_warned_of(run, cli, tmp_path):
    rows = shop.table(200)
    assert "missing" not in cli("predict", run, shop.write(tmp_path / "a.csv", rows), "--out", tmp_path / "1.csv").err
    log = shop.write(tmp_path / "b.csv", shop.changed(rows, **dict.fromkeys(("item", "tags", "price"), [""] * 200)))
    warning = cli("predict", run, log, "--out", tmp_path / "2.csv").err.partition("Many values are missing")[2]
    assert all(f"{name} 100%" in warning for name in ("item", "tags", "price"))


def test_a_number_that_overflows_the_model_gives_a_reason(run, tmp_path):
    log = shop.write(tmp_path / "log.csv", shop.changed(shop.table(3), change=[0, 1e38, 1]))
    assert ctrmill.predict(run, log, out=tmp_path / "out.csv").rejected == 1
    assert [(bool(row["score"]), "huge" in row["reason"]) for row in read(tmp_path / "out.csv")] == [
        (True, False),
        (False, True),
        (True, False),
    ]


def test_an_infinite_logit_is_not_a_score_of_one(run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ctrmill.train.inference.scorer.Scorer.logits",
        lambda _, rows: np.float32([[np.inf], [0], [-np.inf]])[: len(rows)],
    )
    assert ctrmill.predict(run, shop.write(tmp_path / "log.csv", shop.table(3)), out=tmp_path / "out.csv").rejected == 2


def test_logs_with_no_rows_give_a_file_with_none(run, tmp_path):
    assert ctrmill.predict(run, shop.write(tmp_path / "log.csv", shop.table(0)), out=tmp_path / "out.csv").rows == 0
    assert (tmp_path / "out.csv").read_text() == '"score","reason"\n'


def test_a_run_with_another_vocabulary_file_is_refused(world, run, cli, tmp_path):
    path = shutil.copytree(run, tmp_path / "run") / "encoding/vocabulary.parquet"
    pq.write_table(pq.read_table(path)[1:], path)
    done = cli("predict", tmp_path / "run", world.log, "--out", tmp_path / "out.csv")
    assert done.code == 3 and "vocabulary.parquet is missing or damaged" in done.err
