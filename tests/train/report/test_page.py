import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctrmill
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.train import report
from ctrmill.train.report import charts
from ctrmill.train.report.findings import Agreement, GeneratedData, Method, Ranking
from ctrmill.train.runs import journal
from ctrmill.train.runs.run import Run
from tests.support import shop
from tests.support.rows import rows, version

ODD = ("<script>alert(1)</script>", "=1+1", "$x$", '"><img src=x>', "{{ 7 * 7 }}")
SCHEMA = Schema(labels=("<b>click",), dense=ODD[:2], sparse=ODD[2:], keys=("<i>key",))


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.source, self.tags, self.attributes, self.texts = (
            (run.folder.path / report.PAGE).read_text(),
            set(),
            set(),
            [],
        )
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text.strip())


def ranking(run, fields):
    method = Method(meaning="Higher matters more.", scores={name: 1 - index / 2 for index, name in enumerate(fields)})
    methods, agreement = {"one": method, "zeros": replace(method, scores={"a": 0.0})}, Agreement("one", "zeros", None)
    return Ranking(step=run.best.state.step, split="valid", rows=9, methods=methods, agreement=(agreement,))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    test = replace(rows(200, 3, SCHEMA), keys=(pa.array([*ODD, *map(str, range(145)), *ODD * 10]),))
    data = version(folder / "data", [rows(400, 1, SCHEMA)], [rows(200, 2, SCHEMA)], [test], schema=SCHEMA)
    ctrmill.fit(data.path, out=folder / "run", model="lr", batch_size=100, epochs=2, tensorboard=False)
    return folder / "run", ctrmill.evaluate(folder / "run", by=SCHEMA.keys[0], gauc=SCHEMA.keys[0])


@pytest.fixture
def run(trained, tmp_path):
    return Run.open(shutil.copytree(trained[0], tmp_path / "run"))


def test_the_page_shows_the_evaluation_and_its_charts(trained, run):
    page, found = Page(run), trained[1]
    assert found.report == str(trained[0] / "report.html")
    assert {f"{found.auc:.4f}", f"{found.logloss:.4f}", f"{found.calibration:.4f}"} <= set(page.texts)
    assert {"Training loss", "Validation AUC", "ROC", "Calibration", "Coverage", "batch_size"} <= set(page.texts)
    assert "Only the 100 largest segments" in page.source
    assert "These figures are rough" in page.source
    assert "generated" not in page.source
    report.add(run, GeneratedData(best_auc=0.9))
    assert {"This data is generated.", "best attainable 0.9000"} <= set(Page(run).texts)


def test_coverage_says_how_lists_count_only_where_there_are_some(run, tmp_path):
    assert "an empty list" not in Page(run).source
    data = version(tmp_path / "data", [rows(100)])
    ctrmill.fit(data.path, out=tmp_path / "lists", model="lr", max_steps=1, tensorboard=False)
    with_lists = Run.open(tmp_path / "lists")
    report.add(with_lists)
    assert "an empty list counts as one that is missing" in Page(with_lists).source


def test_coverage_is_of_the_test_rows_and_the_change_is_from_the_first_run(world, tmp_path):
    start, rows = world.run(dropout=0.5), shop.table(400, seed=3, items=100)
    test, store = shop.write(tmp_path / "test.csv", rows), world.folder / "store"
    data = ctrmill.prepare(world.later, test=test, out=store, parent=world.data).path
    out = ctrmill.fit(data, out=tmp_path / "run", warm_start=start, epochs=1, tensorboard=False).path
    found, page = ctrmill.evaluate(out), Page(Run.open(out))
    covered = sum(item is not None and int(item[1:]) < 20 for item in rows["item"].to_pylist())
    assert f"{covered / 400:.1%}" in page.texts
    gain = found.auc - ctrmill.evaluate(start, test).auc
    assert {"Since the run that it started from", f"{gain:+.5f}", "2 → 1"} <= set(page.texts)
    assert "The test rows come from logs of their own." in page.source
    assert re.search(r"measured on \d{4}-\d\d-\d\d", page.source)


@pytest.mark.parametrize(("before", "noted"), [(0.6, True), (0.7, False)])
def test_a_note_says_when_training_was_still_improving(run, before, noted):
    step = run.best.state.step
    entries = {"step": step - 1, "valid": {"auc": before}}, {"step": step, "valid": {"auc": 0.7001}}
    (run.folder.path / journal.NAME).write_text("\n".join(map(json.dumps, entries)))
    report.add(run)
    assert ("still improving" in Page(run).source) == noted


def test_users_text_stays_text_and_nothing_is_fetched(run):
    report.add(run, ranking(run, ODD))
    page = Page(run)
    assert all(page.texts.count(text) == 3 for text in ODD)  # as a segment, a ranked field and a covered one
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"url\(|@import|<b>click|<i>key", page.source)


def test_the_page_is_drawn_again_without_tensorflow(run):
    before = Page(run).source.partition("</h1>")[2].partition("·")[2]
    (run.folder.path / report.PAGE).unlink()
    code = (
        "import sys; from ctrmill.train import report; from ctrmill.train.runs import run;"
        "report.add(run.Run.open(sys.argv[1]));"
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, run.folder.path], check=True)
    assert Page(run).source.endswith(before)


def test_findings_of_an_earlier_checkpoint_are_left_out(run):
    report.add(run, ranking(run, ["stale"]))
    run.record = replace(run.record, best=replace(run.best, state=replace(run.best.state, step=99)))
    report.add(run)
    assert not {"stale", "ROC", "test AUC"} & set(Page(run).texts)


def test_test_keeps_the_headline_when_another_split_is_measured(trained, run):
    valid = ctrmill.evaluate(run.folder.path, split="valid")
    texts = Page(run).texts
    assert texts[texts.index("test AUC") + 1] == f"{trained[1].auc:.4f}"
    assert f"≈{valid.auc:.4f}" in texts


def test_long_runs_and_many_fields_stay_small(run):
    entries = ({"step": step, "loss": 1 / step, "rows_per_second": 5} for step in range(1, 20_000))
    (run.folder.path / journal.NAME).write_text("\n".join(map(json.dumps, entries)))
    report.add(run, ranking(run, map(str, range(500))))
    page = Page(run)
    assert "485 more fields" in page.texts
    assert len(page.source) < 150_000


def test_a_report_that_cannot_be_written_is_a_warning(run, caplog):
    (run.folder.path / report.PAGE).unlink()
    (run.folder.path / report.PAGE).mkdir()
    assert report.add(run) is None
    assert "was not written" in caplog.text


@given(st.lists(st.floats(-1e9, 1e9, width=32), min_size=1, max_size=4))
def test_an_axis_holds_its_values_with_a_few_distinct_labels(values):
    axis = charts.Axis.over("", values, 0, 100)
    assert all(0 <= axis.place(value) <= 100 for value in values)
    assert 2 <= len({text for _, text in axis.labels}) == len(axis.ticks) <= 8
