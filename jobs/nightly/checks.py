"""Checks on a day's logs. The gate cannot make them: a model that has learned broken labels wins on those labels."""

from collections.abc import Mapping

from ctrmill.formats.core.errors import DataError
from ctrmill.jobs.nightly.job import Checks
from ctrmill.jobs.nightly.state import Night
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import kind_of

_ADVICE = "Mend the logs; or if they are right, run once with --accept"


def check_rows(night: Night, good: Night, limits: Checks) -> None:
    """Raise `DataError` if the day has far fewer rows or another click rate than `good`, the last served day."""
    rows, usual = night.rows or 0, good.rows or 0
    if rows < limits.min_rows * usual:
        raise DataError(f"It has {rows:,} rows, and {good.day} had {usual:,} (min_rows). {_ADVICE}.")
    now, then = night.click_rate, good.click_rate
    if now is not None and then and not then / limits.max_rate_change <= now <= then * limits.max_rate_change:
        raise DataError(f"Its click rate is {now:.3%}, and {good.day} had {then:.3%} (max_rate_change). {_ADVICE}.")


def check_served_model(night: Night, good: Night, limits: Checks, measured: Mapping[str, Figures]) -> None:
    """Raise `DataError` if the served model does far worse at a task on this day than the `good` day's model did then.

    `measured` has tonight's intervals, which say how far chance alone moves a metric.
    """
    for index, (name, now) in enumerate((night.served_tasks or {}).items()):
        older = Figures(auc=None if index else good.auc)  # 0.2.0 recorded only this
        usual = (good.tasks or {}).get(name, older)
        if fault := kind_of(now).day_fault(
            now, usual, measured.get(name, older), limits.max_auc_drop, limits.max_rate_change
        ):
            raise DataError(f"The served model does far worse at '{name}' than on {good.day}: its {fault}. {_ADVICE}.")
