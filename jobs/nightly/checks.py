"""Checks on a day's logs. The gate cannot make them: a model that has learned broken labels wins on those labels."""

from ctrmill.formats.core.errors import DataError
from ctrmill.jobs.nightly.job import Checks
from ctrmill.jobs.nightly.state import Night

_ADVICE = "Mend the logs; or if they are right, run once with --accept"


def check_rows(night: Night, good: Night, limits: Checks) -> None:
    """`good` is the last day whose model was served."""
    rows, usual = night.rows or 0, good.rows or 0
    if rows < limits.min_rows * usual:
        raise DataError(f"It has {rows:,} rows, and {good.day} had {usual:,} (min_rows). {_ADVICE}.")
    now, then = night.click_rate, good.click_rate
    if now is not None and then and not then / limits.max_rate_change <= now <= then * limits.max_rate_change:
        raise DataError(f"Its click rate is {now:.3%}, and {good.day} had {then:.3%} (max_rate_change). {_ADVICE}.")


def check_served_auc(night: Night, good: Night, limits: Checks, interval: tuple[float, float]) -> None:
    """`interval` is that of the night's test AUC. On few rows, chance alone moves an AUC by half its width."""
    most = limits.max_auc_drop + (interval[1] - interval[0]) / 2
    if night.served_auc is not None and good.auc is not None and night.served_auc < good.auc - most:
        raise DataError(
            f"The served model's AUC on it is {night.served_auc:.4f}, and was {good.auc:.4f} on {good.day} "
            f"(max_auc_drop). {_ADVICE}."
        )
