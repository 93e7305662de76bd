"""`ctrmill compare`."""

from dataclasses import dataclass
from typing import Annotated, Unpack

from rich.console import Group

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, GateError
from ctrmill.formats.logs.log import Reading
from ctrmill.jobs import reading
from ctrmill.jobs.flags import Flag, Location, Plugin, Towers
from ctrmill.jobs.starting import start
from ctrmill.train.evaluation.paired import Difference, Task
from ctrmill.train.runs.run import Run


@dataclass(frozen=True)
class Compared:
    rows: int
    rejected: int
    auc: Difference  # this and the next are of the first task that the models share
    logloss: Difference
    tasks: dict[str, Task]
    worse: bool  # whether B is
    seen_by_a: tuple[str, ...]  # the logs that it was trained or validated on
    seen_by_b: tuple[str, ...]

    def __rich__(self) -> Group:
        rows = [
            (name, task.rows, metric, found.a, found.b, *map(_signed, (found.difference, found.low, found.high)))
            for name, task in self.tasks.items()
            for metric, found in task.shown
        ]
        table = terminal.table(("task", "rows", "metric", "A", "B", "B − A", "95% from", "to"), rows)
        return Group(
            table, terminal.plain("B is worse than A." if self.worse else "B is not shown to be worse than A.")
        )


def _signed(change: float | None) -> str | None:
    return None if change is None else f"{change:+.5f}"


def compare(
    run_a: Annotated[Location, Flag("The run to beat, such as the one being served.")],
    run_b: Annotated[Location, Flag("The run that would replace it.")],
    logs: reading.Logs,
    *,
    gate: Annotated[bool, Flag("Exit with 4 if B is worse.")] = False,
    towers: Towers = None,
    plugin: Plugin = (),
    **flags: Unpack[reading.Flags],
) -> Compared:
    """Compare two runs on the same labelled raw logs, each with its own recipe and vocabulary.

    B is worse if, for any task that both predict, the whole 95% interval of the paired difference in AUC is below 0,
    or that in log loss, RMSE or MAE is above 0.
    \f
    In Python, `logs` may be a pandas, Polars, Arrow or Spark frame. Its rows are scored in this process.
    """
    from ctrmill.formats.logs import frames

    runs = Run.open(run_a), Run.open(run_b)
    how, given = Reading(**flags), frames.given(logs)
    start(plugin)
    from ctrmill.train.evaluation import comparison

    found = comparison.compare(*runs, given, how, towers)
    main = next(iter(found.tasks.values()))
    worse = [f"{metric} of '{name}'" for name, task in found.tasks.items() for metric in task.worse]
    result = Compared(found.rows, found.rejected, main.auc, main.logloss, found.tasks, bool(worse), *found.seen)
    if gate and worse:
        raise GateError(f"{run_b} is worse than {run_a} in {' and in '.join(worse)}.", result)
    if gate and main.shown[0][1].low is None:
        raise DataError("The gate cannot judge: the logs need two rows or more of each class. Give it more logs.")
    return result
