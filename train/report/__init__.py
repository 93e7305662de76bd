"""RUN/report.html, and the findings that it is drawn from. Nothing here needs TensorFlow."""

from dataclasses import replace
from typing import TypeVar

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.formats.store.manifest import SPLITS
from ctrmill.train.report import page, tables
from ctrmill.train.report.findings import LAYOUT, Evaluation, GeneratedData, Ranking, upgrade
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.figures import Figures

PAGE = "report.html"

T = TypeVar("T", Evaluation, Ranking, GeneratedData)


def add(run: Run, *findings: Evaluation | Ranking | GeneratedData) -> str | None:
    """Store each finding in place of the last of its kind, and draw the page. Gives its path, if it was written."""
    try:
        for finding in findings:
            if isinstance(finding, Evaluation):
                documents.write_json(_path(run, finding.split), _shortened(finding), checksum=True)
            else:
                documents.write_json(_path(run, "ranking" if isinstance(finding, Ranking) else "origin"), finding)
        files.write_bytes(run.at(PAGE), _draw(run).encode())
    except (OSError, DataError) as error:
        terminal.log.warning(f"The report of {run.folder} was not written: {error}")
        return None
    return run.at(PAGE)


def ranking(run: Run) -> Ranking | None:
    """Read the stored ranking, if it is of the model that the run now keeps."""
    found = _read(Ranking, run, "ranking")
    return found if found and found.step == run.best.state.step else None


def evaluation(run: Run, split: str) -> Evaluation | None:
    """Read the stored evaluation of a split, if it is of the model that the run now keeps."""
    found = _read(Evaluation, run, split)
    return found if found and found.step == run.best.state.step else None


def _path(run: Run, name: str) -> str:
    return run.at("report", f"{name}.json")


def _shortened(evaluation: Evaluation) -> Evaluation:
    """Keep one segment more of each column than the page shows, so that it can say that there are others."""
    tasks = {
        name: Figures(task, segments=sum((own[: page.SEGMENTS + 1] for own in tables.by_column(task).values()), ()))
        for name, task in evaluation.tasks.items()
    }
    return replace(evaluation, tasks=tasks)


def _read(kind: type[T], run: Run, name: str) -> T | None:
    path = _path(run, name)
    return documents.read_json(kind, path, LAYOUT, upgrade) if files.exists(path) else None


def _draw(run: Run) -> str:
    evaluations = (evaluation(run, split) for split in reversed(SPLITS))
    return page.draw(run, [found for found in evaluations if found], ranking(run), _read(GeneratedData, run, "origin"))
