"""The result of `enrich`. `ctrmill --help` imports this file, so it must import nothing heavy."""

from dataclasses import dataclass, field

from ctrmill.formats.core import terminal


@dataclass(frozen=True, kw_only=True)
class Enriched:
    path: str
    files: list[str] = field(default_factory=list)
    columns: list[str]
    rows: int  # written
    held_back: int  # too recent for an outcome's window to have closed
    next_since: str | None = None  # the `since` for a later run that has no state, or rebuilds it
    rejected: int  # bad rows, in all the logs
    unmatched: dict[str, float]  # the share of the written rows, for each join
    positives: dict[str, int]  # for each outcome
    labels: list[str]  # the columns that depend on the row's own outcomes, and so must not be features
    latest: list[str]  # a folder for each key
    held_by: str | None = None  # the log that ends too early for the rows that are held back
    state: str | None  # the folder that a later run goes on from
    state_run: int | None = None  # the number of the state that this run has made, if it has made one
    events: int | None = None  # the new rows that were read, written or not. None if the state had read them already

    def __rich__(self) -> object:
        lines = [f"Wrote {self.rows:,} rows of {len(self.columns):,} columns; {self.rejected:,} rows rejected."]
        if self.held_back:
            cause = f", which wait for more of {self.held_by}" if self.held_by else ""
            flag = f"--state {self.state}" if self.state else f"--since {self.next_since}"
            lines += [f"Held back {self.held_back:,} recent rows{cause}.", f"A later run gets them with {flag}"]
        lines += [f"{place}: {share:.2%} of the rows have no match." for place, share in self.unmatched.items()]
        lines += [f"{name}: 1 in {ones / max(self.rows, 1):.2%} of the rows." for name, ones in self.positives.items()]
        if derived := [name for name in self.labels if name not in self.positives]:
            lines.append(f"Made from the row's own outcome, so labels and not features: {', '.join(derived)}.")
        return terminal.plain("\n".join([*lines, *(f"Latest values: {path}" for path in self.latest), self.path]))
