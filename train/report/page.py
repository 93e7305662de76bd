"""The page: one HTML file, with no script and nothing to fetch. The template escapes all that it is given."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING

from ctrmill.formats.core import terminal
from ctrmill.formats.core.storage import files
from ctrmill.formats.store.manifest import Manifest
from ctrmill.train.engine.state import Entry
from ctrmill.train.report import charts, tables
from ctrmill.train.report.charts import Chart, Line, chart
from ctrmill.train.report.findings import Evaluation, GeneratedData, Ranking
from ctrmill.train.runs import journal
from ctrmill.train.runs.run import RECORD, Run
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import kind_of, monitored

if TYPE_CHECKING:
    import jinja2

SEGMENTS = 100
STILL_IMPROVING = 0.001  # the last validation's gain, as a share of its metric
LEANING = 0.7  # a field with this share of the loss that all fields save may be a leak

_SPLITS = {
    "random": "Rows were split at random, which flatters a model if the logs change with time.",
    "time": "Rows were split by time.",
    "last-rows": "The last rows of the logs were held out.",
    "last-events": "Each user's last two events were held out, so training saw what other users did later.",
    "last-files": "The last files of the logs were held out.",
}


@cache
def template(name: str, package: str = "ctrmill.train") -> "jinja2.Template":
    """Load a page's template from a package. It may import the macros of report/parts.html."""
    import jinja2

    def source(path: str) -> str:
        return (resources.files(package if path == name else "ctrmill.train") / path).read_text("utf-8")

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"cell": terminal.cell, "size": terminal.size, "setting": _setting}
    return environment.get_template(name, globals={"box": charts})


def draw(run: Run, evaluations: Sequence[Evaluation], ranking: Ranking | None, origin: GeneratedData | None) -> str:
    """Render the page as HTML. The first of the `evaluations` gives the headline."""
    entries = journal.read(run.folder.fetch(journal.NAME).parent)
    return template("report/page.html").render(
        run=run,
        manifest=run.encoding.manifest,
        evaluations=evaluations,
        ranking=ranking,
        origin=origin,
        speeds=sorted(entry["rows_per_second"] for entry in entries if "loss" in entry),
        learning=list(filter(None, _learning(entries, run.best.state.step))),
        curves=list(filter(None, _curves(evaluations[0]))) if evaluations else [],
        verdicts=list(_verdicts(evaluations[0], ranking)) if evaluations else [],
        improving=_improving(entries, run.best.state.step),
        trained=_date(run),
        splitting=_splitting(run.encoding.manifest),
        tables=tables,
        kind_of=kind_of,
        most_segments=SEGMENTS,
    )


def _setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _date(run: Run) -> str | None:
    """Give the day on which the run's record was last written, since a run stores no time of its own."""
    written = files.info(run.at(RECORD)).mtime
    return written and f"{written.astimezone(UTC):%Y-%m-%d}"


def _splitting(manifest: Manifest) -> Iterator[str]:
    """Say in sentences how rows came to be in their splits."""
    settings = manifest.settings
    own = [name for name in ("valid", "test") if any(log.split == name for log in manifest.inputs)]
    if own:
        yield f"The {' and '.join(own)} rows come from logs of their own."
    if not any(split.rows for name, split in manifest.splits.items() if name not in {"train", *own}):
        return
    how = settings.get("split_by", "")
    yield "The others were split at random." if how == "random" and "test" in own else _SPLITS.get(how, "")
    starts = [f"{split.since} ({name})" for name, split in manifest.splits.items() if split.since and split.rows]
    if starts:
        yield f"The splits start at: {', '.join(starts)}."


def _verdicts(evaluation: Evaluation, ranking: Ranking | None) -> Iterator[tuple[str, bool]]:
    """Sentences on how the model compares with a constant guess and on what it leans, each with whether it is bad."""
    for task, constant in evaluation.constant.items():
        if (metric := monitored(constant, "logloss")) and (theirs := constant[metric.key]):
            gain = metric.sign * (evaluation.tasks[task][metric.key] / theirs - 1)
            yield (
                f"{kind_of(constant).baseline} gives {task} a {metric.title} of {terminal.cell(theirs)}. "
                f"This model's is {abs(gain):.1%} {'better' if gain > 0 else 'worse'}.",
                gain <= 0,
            )
    if ranking and (method := ranking.methods.get("permutation")):
        gains = {name: gain for name, gain in method.scores.items() if gain > 0}
        shares = [(name, gain / sum(gains.values())) for name, gain in gains.items()][:3]
        if shares:
            named = ", ".join(f"{name} ({share:.0%})" for name, share in shares)
            alone = shares[0][1] > LEANING and len(method.scores) > 2
            advice = f" Check that {shares[0][0]} is known before the outcome, or it is a leak." * alone
            yield f"By the loss that shuffling each adds, it leans most on: {named}.{advice}", alone


def _improving(entries: Sequence[Entry], kept: int) -> bool:
    """Whether the last validation was the best, and by a margin."""
    validated = {entry["step"]: Figures(entry["valid"]) for entry in entries if "valid" in entry}
    if max(validated, default=None) != kept or not (metric := monitored(last := validated.pop(kept))):
        return False
    gains = [metric.sign * (last[metric.key] - own[metric.key]) for own in validated.values() if own[metric.key]]
    return bool(min(gains, default=0) > STILL_IMPROVING * last[metric.key])


def _learning(entries: Sequence[Entry], kept: int) -> Iterator[Chart | None]:
    """Chart the training loss, the main task's validation metrics, and each other task's first."""
    losses = [(entry["step"], entry["loss"]) for entry in entries if "loss" in entry]
    yield chart("Training loss", "step", "loss", Line("", losses, "main"))
    validated = {entry["step"]: entry["tasks"] for entry in entries if "tasks" in entry}
    tasks: Entry = next(iter(validated.values()), {})
    for index, (task, figures) in enumerate(tasks.items()):
        metrics = [metric for metric in kind_of(Figures(figures)).metrics if metric.sign]
        for metric in metrics[:1] if index else metrics[::-1]:
            found = ((step, each[task][metric.key]) for step, each in validated.items())
            points = [(step, value) for step, value in found if value is not None]
            mark = Line("kept", [point for point in points if point[0] == kept], "mark")
            title = f"Validation {metric.title}" + (f": {task}" if len(tasks) > 1 else "")
            yield chart(title, "step", metric.title, Line("", points, "main"), mark)


def _curves(evaluation: Evaluation) -> Iterator[Chart | None]:
    for task, curves in evaluation.curves.items():
        for own in kind_of(evaluation.tasks[task]).charts(curves):
            lines = Line(own.guide_name, own.guide, "guide"), Line("", own.points, "main")
            yield chart(
                own.title + (f": {task}" if len(evaluation.curves) > 1 else ""), own.x_title, own.y_title, *lines
            )
