"""The page: one HTML file, with no script and nothing to fetch. The template escapes all that it is given."""

import json
from collections.abc import Iterator, Sequence
from importlib import resources

from ctrmill.formats.core import terminal
from ctrmill.train.report import charts, tables
from ctrmill.train.report.charts import Chart, Line, chart
from ctrmill.train.report.findings import Evaluation, Origin, Ranking
from ctrmill.train.runs import journal
from ctrmill.train.runs.run import Run

SEGMENTS = 100


def draw(run: Run, evaluations: Sequence[Evaluation], ranking: Ranking | None, origin: Origin | None) -> str:
    """The first of the `evaluations` gives the headline."""
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"cell": terminal.cell, "size": terminal.size, "setting": _setting}
    template = environment.from_string((resources.files("ctrmill.train.report") / "page.html").read_text("utf-8"))
    entries = journal.read(run.folder.fetch(journal.NAME).parent)
    return template.render(
        run=run,
        manifest=run.encoding.manifest,
        evaluations=evaluations,
        ranking=ranking,
        origin=origin,
        speeds=sorted(entry["rows_per_second"] for entry in entries if "loss" in entry),
        learning=list(filter(None, _learning(entries, run.best.state.step))),
        curves=list(filter(None, _curves(evaluations[0]))) if evaluations else [],
        box=charts,
        tables=tables,
        most_segments=SEGMENTS,
    )


def _setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _learning(entries: Sequence[journal.Entry], kept: int) -> Iterator[Chart | None]:
    """Training loss is over all tasks and sampled rows, so it does not share axes with validation."""
    losses = [(entry["step"], entry["loss"]) for entry in entries if "loss" in entry]
    yield chart("Training loss", "step", "loss", Line("", losses, "main"))
    validated = [entry for entry in entries if "tasks" in entry]
    for index, task in enumerate(validated[0]["tasks"] if validated else ()):
        for key, name in (("logloss", "log loss"), ("mae", "MAE"), ("auc", "AUC"), ("rmse", "RMSE"))[2 * bool(index) :]:
            found = ((each["step"], each["tasks"][task].get(key)) for each in validated)
            points = [(step, value) for step, value in found if value is not None]
            mark = Line("kept", [point for point in points if point[0] == kept], "mark")
            suffix = f": {task}" if len(validated[0]["tasks"]) > 1 else ""
            yield chart(f"Validation {name}{suffix}", "step", name, Line("", points, "main"), mark)


def _curves(evaluation: Evaluation) -> Iterator[Chart | None]:
    for task, curves in evaluation.curves.items():
        suffix = f": {task}" if len(evaluation.curves) > 1 else ""
        chance = Line("chance", [(0, 0), (1, 1)], "guide")
        yield chart(f"ROC{suffix}", "false positive rate", "true positive rate", chance, Line("", curves.roc, "main"))
        bins = [(found.score, found.rate) for found in curves.calibration]
        top = max(map(max, bins), default=0)
        perfect = Line("perfect", [(0, 0), (top, top)], "guide")
        yield chart(f"Calibration{suffix}", "mean score, by decile", "observed rate", perfect, Line("", bins, "main"))
