"""For --latest: each key's histories and counts just after the logs end, which a server would look up."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions

from ctrmill.etl.enrich import plan, timeline
from ctrmill.etl.enrich.columns import Column, key_of
from ctrmill.etl.enrich.steps import AggregateGroup, DerivedStep, keyed
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files

Key = frozenset[Column]


def paths(steps: plan.EnrichPlan, folder: str | None) -> dict[Key, str]:
    """A folder for each key that features are grouped by."""
    if folder is None:
        return {}
    found: dict[Key, str] = {}
    for group in (group for round in steps.rounds for group in round):
        name = "-".join(re.sub(r"\W", "_", column.name) for column in group.by) or "all"
        path = files.join(folder, f"by-{name}")
        found.setdefault(frozenset(group.by), f"{path}-{len(found)}" if path in found.values() else path)
    if not found:
        raise UsageError("--latest writes each key's histories and counts, and the spec has none.")
    return found


@dataclass(frozen=True)
class Values:
    """A row for each value of a key. Beside its `columns`, the frame has `latest_key`, to join and to sort by."""

    frame: DataFrame
    columns: list[Column]

    @staticmethod
    def of(
        group: AggregateGroup, events: DataFrame, slices: timeline.Slices, known: int, before: "Values | None"
    ) -> "Values":
        """The features of `group` just after the time `known`, added to those that the same key had `before`."""
        seen = keyed(events.where(f"time <= {known}L"), group.by).where("key is not null")
        values = (functions.min(column.sql).alias(column.sql) for column in group.by)
        order = key_of(sorted(group.by, key=lambda each: each.name))
        rows = seen.groupBy("key").agg(functions.min("row").alias("row"), *values)
        frame = group.compute(
            rows.selectExpr("*", f"{known + 1}L as at", f"{order} as latest_key"), events, slices, known
        )
        made = [feature.column for feature in group.features]
        if before is None:
            return Values(frame, [*group.by, *made])
        joined = before.frame.join(frame.select("latest_key", *(each.sql for each in made)), "latest_key")
        return Values(joined, before.columns + made)

    def with_derived(self, steps: Sequence[DerivedStep]) -> "Values":
        """Adds the derived columns that read only the key and its features, such as a click rate."""
        frame, columns = self.frame, self.columns
        for step in steps:
            inputs = step.expression.inputs.values()
            has_inputs = all(column in columns and use == "itself" for column, use in inputs)
            if inputs and has_inputs and step.column not in columns:
                frame, columns = step.expression.add_to(frame, step.column.sql), [*columns, step.column]
        return Values(frame, columns)
