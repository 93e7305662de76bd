"""The result of `enrich`. `ctrmill --help` imports this file, so it must import nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    path: str
    files: list[str]
    columns: list[str]
    rows: int  # written
    held_back: int  # too recent for an outcome's window to have closed
    next_since: str | None  # the `since` for a later run that has no state, or rebuilds it
    rejected: int  # bad rows, in all the logs
    unmatched: dict[str, float]  # the share of the written rows, for each join
    positives: dict[str, int]  # for each outcome
    labels: list[str]  # the columns that depend on the row's own outcomes, and so must not be features
    latest: list[str]  # a folder for each key
    held_by: str | None  # the log that ends too early for the rows that are held back
    state: str | None  # the folder that a later run goes on from
    state_run: int | None  # the number of the state that this run has made, if it has made one
    events: int | None  # the new rows that were read, written or not. None if the state had read the logs already
