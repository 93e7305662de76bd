"""Bad lines, bad requests, and tasks and jobs that fail or overlap."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.etl.stages import encode, parse, write
from ctrmill.formats.store import leases
from ctrmill.formats.store.versions import read_tags, version_ids
from tests.support.prepare_rig import RECIPE, digests, line, lines, numbers, prepare, save, summary

pytestmark = pytest.mark.usefixtures("engine")

LINES = [*lines(600), "600\t1\ttoo few\n", *lines(500, 601)]


@pytest.fixture(scope="module")
def log(engine, tmp_path_factory):
    return save(tmp_path_factory.mktemp("log") / "log.tsv", LINES)


@pytest.fixture(scope="module")
def usual(log):
    return prepare(log.parent, log)


@pytest.mark.spark_too
def test_a_bad_line_is_set_aside_with_its_place_and_reason(usual, log):
    (rejected,) = pq.read_table(Path(usual.path, "rejected")).to_pylist()
    assert (rejected["file"], rejected["line"], rejected["text"]) == (str(log), 601, "600\t1\ttoo few")
    assert "fields" in rejected["reason"]
    kept = sum(split.rows for split in usual.manifest.splits.values())
    assert kept + usual.manifest.rejected == usual.manifest.inputs[0].rows == 1101
    assert summary(usual).values == usual.manifest.splits["train"].rows


def test_over_the_budget_nothing_is_published(tmp_path, cli):
    log = save(tmp_path / "log.tsv", [*LINES, line(1101, y=2), line(1102, y=2)])
    flags = "--out", tmp_path / "store", "--recipe", save(tmp_path / "recipe.toml", RECIPE)
    outcome = cli("prepare", log, *flags)
    assert outcome.code == 3
    for words in ("3 of 1,103 rows", "0.1%", f"{log}:601", f"{log}:1102", "--max-rejected"):
        assert words in outcome.err
    assert not version_ids(str(tmp_path / "store"))
    assert not read_tags(str(tmp_path / "store"))
    assert cli("prepare", log, *flags, "--max-rejected", 0.01, "--json").json["rejected"] == 3
    assert cli("prepare", log, *flags).code == 3


@pytest.mark.spark_too
def test_a_slow_twin_that_ends_after_the_commit_leaves_the_version_whole(usual, log, tmp_path, monkeypatch):
    parse_logs, started, committed = parse.parse_logs, threading.Event(), threading.Event()

    def parse_late(*arguments):
        if not started.is_set():
            started.set()
            assert committed.wait(300)
        return parse_logs(*arguments)

    monkeypatch.setattr(parse, "parse_logs", parse_late)
    with ThreadPoolExecutor(1) as pool:
        twin = pool.submit(prepare, tmp_path, save(tmp_path / "a copy.tsv", LINES))
        assert started.wait(300)
        try:
            assert leases.held(str(tmp_path / "store")) == {usual.manifest.id}
            version = prepare(tmp_path, log)
        finally:
            committed.set()
        assert twin.result() == version
    assert digests(version.path).items() >= digests(usual.path).items()
    ctrmill.verify_version(version.path)


@pytest.mark.parametrize("name", ["vocabulary.parquet", "valid/part-00000.tfrecord", "manifest.json"])
def test_a_damaged_version_is_built_again(usual, log, tmp_path, caplog, name):
    for damage in (flip_a_byte, *([] if name == "manifest.json" else [Path.unlink])):
        damage(Path(prepare(tmp_path, log).path, name))
        caplog.clear()
        done = ctrmill.prepare(log, out=tmp_path / "store", recipe=tmp_path / "recipe.toml")
        assert done.built
        assert f"{name} is missing or damaged, so the version is built again" in caplog.text
        assert digests(done.path) == digests(usual.path)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_log_replaced_under_its_name_gives_a_new_version(tmp_path):
    old = prepare(tmp_path, save(tmp_path / "log.tsv", [line(1)]))
    times = os.stat(tmp_path / "log.tsv")
    os.utime(save(tmp_path / "log.tsv", [line(2)]), ns=(times.st_atime_ns, times.st_mtime_ns))
    new = prepare(tmp_path, tmp_path / "log.tsv")
    assert (numbers(old, "train"), numbers(new, "train")) == ([1], [2])
    assert read_tags(str(tmp_path / "store")) == {"latest": new.manifest.id}


@pytest.mark.parametrize("content", [[*map(line, range(5))], [line(2, c="b")]])
@pytest.mark.spark_too
def test_a_log_that_changes_during_the_job_is_a_clear_error(tmp_path, monkeypatch, cli, content):
    log, parse_logs = save(tmp_path / "log.tsv", [line(1)]), parse.parse_logs
    monkeypatch.setattr(parse, "parse_logs", lambda *arguments: save(log, content) and parse_logs(*arguments))
    outcome = cli("prepare", log, "--out", tmp_path / "store", "--recipe", save(tmp_path / "recipe.toml", RECIPE))
    assert outcome.code == 3
    assert outcome.err.startswith(f"error: {log} changed while it was being read.")
    assert not version_ids(str(tmp_path / "store"))


def test_parts_that_the_driver_cannot_see_are_not_published(log, tmp_path, monkeypatch):
    def write_elsewhere(*arguments):
        splits = write.write_splits(*arguments)
        next(tmp_path.glob("store/*/valid/part-*")).unlink()
        return splits

    monkeypatch.setattr(encode, "write_splits", write_elsewhere)
    with pytest.raises(ctrmill.UsageError, match="the driver does not find it"):
        prepare(tmp_path, log)
    assert not version_ids(str(tmp_path / "store"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["nothing-*.tsv"], "nothing-*.tsv"),
        (["--split", "80,10,10"], "add up to 1"),
        (["--split", "0.5,nan,0.5"], "add up to 1"),
        (["--split", "0.8,0.1,0.1", "--valid", "log.tsv"], "its share in --split must be 0"),
        (["--split-by", "last-files"], "needs 3 logs, not 1"),
        (["--parts", "0"], "--parts must be between"),
        (["--negative-rate", "0"], "--negative-rate must be above 0"),
        (["--max-rejected", "5"], "between 0 and 1"),
        (["--unlabelled"], "--vocabulary DATASET"),
        (["--parent", "a", "--vocabulary", "b"], "not both"),
        (["--out", "log.tsv"], "log.tsv"),
    ],
)
def test_a_bad_request_is_refused_before_the_parse(log, tmp_path, monkeypatch, cli, flags, words):
    monkeypatch.setattr(parse, "parse_logs", None)
    monkeypatch.chdir(log.parent)
    outcome = cli("prepare", log, "--out", tmp_path / "store", "--recipe", save(tmp_path / "r.toml", RECIPE), *flags)
    assert outcome.code == 2
    assert words in outcome.err


def test_logs_with_no_rows_are_refused(tmp_path):
    with pytest.raises(ctrmill.DataError, match="no rows"):
        prepare(tmp_path, save(tmp_path / "log.tsv", ["row\ty\tn\tc\ttags\tw\n"]))
